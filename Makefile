PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Without bytecode on disk, each process that a test starts would compile JAX from source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint gpu-check h100

demo: $(VENV)/has-demo
	$(BIN)/jaxdescent sweep digits --plot demo.png

test: $(VENV)/has-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It installs nothing: run it where JAX already sees a GPU.
gpu-check:
	$(PYTHON) -m benchmarks.gpu --json gpu-report.json

# JAX's CUDA plugin stays apart, since it would complain at every start that there is no card.
h100: $(VENV)/has-dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/h100 nvidia-cuda-nvcc nvidia-nvvm \
		$$($(BIN)/python -c "from jax import __version__ as v; print(f'jax-cuda13-plugin=={v} jax-cuda13-pjrt=={v}')")
	PYTHONPATH=$(VENV)/h100 $(BIN)/python -m benchmarks.gpu --compile-only $(if $(ONLY),--only $(ONLY))

# ALSO adds to what is installed, as in: make test ALSO=jax==0.11.2
$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(ALSO)
	touch $@
