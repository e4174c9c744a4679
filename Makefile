PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/has-demo
	$(BIN)/jaxdescent sweep digits --plot demo.png

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It installs nothing: run it where JAX already sees a GPU.
gpu-check:
	$(PYTHON) -m benchmarks.gpu --json gpu-report.json

# ALSO adds to what is installed, as in: make test ALSO=jax==0.11.2
$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(ALSO)
	touch $@
