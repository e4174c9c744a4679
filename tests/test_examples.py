import importlib

import jax
import numpy as np

from tests.common import ROOT, distance, library


def main_of(name):
    return importlib.import_module(f"examples.{name}").main()


def test_nnx_digits():
    library("flax.nnx")
    assert main_of("nnx_digits").best.metrics["accuracy"] >= 0.97


def test_physics_informed():
    assert main_of("physics_informed") < 1e-3


def test_equinox_transformer():
    library("equinox")
    assert main_of("equinox_transformer").metrics["accuracy"] > 0.99


def test_million_lanes_on_a_smaller_grid():
    result = importlib.import_module("examples.million_lanes").main(side=64)
    assert result.best.loss < 1e-6 and (result.status[-1] == "diverged").any()


def test_rate_against_width():
    result = importlib.import_module("examples.rate_against_width").main((4, 64), epochs=2)
    narrow, wide = result.best_by("width").values()
    assert wide.validation_loss < narrow.validation_loss and result.verdict.matters["width"]
    assert wide.params["w1"].shape == (64, 64) and wide.test_metrics["accuracy"] > 0.9


def test_five_optimizers():
    example = importlib.import_module("examples.five_optimizers")
    problem = {"loss": distance, "params": 0.0, "data": np.ones(2)}
    table = example.main(lambda: problem, 1, max_rates=8, seeds=1, fresh_seeds=2, engine="xla")
    tuned = {standing.variant: set(standing.settings) for standing in table.standings}
    assert tuned["sgd"] == {"momentum"} and tuned["lion"] == {"b1", "b2", "weight_decay"}
    assert len(tuned) == 5 and {len(sweep) for sweep in table.sweeps.values()} == {8}


def test_optuna_batches():
    library("optuna")
    study = importlib.import_module("examples.optuna_batches").main(2, 8, epochs=2)
    assert len(study.trials) == 16 and study.best_value < 0.5


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    events = library("tensorboard.backend.event_processing.event_accumulator")
    result = importlib.import_module("examples.tensorboard_log").main(tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "rate 0.01"), {"tensors": 0}).Reload()
    entries, run = logged.Tensors("validation_loss"), result[2]
    assert run.status == "interrupted" and run.metrics["accuracy"] > 0.95
    assert [entry.step for entry in entries] == run.history.evaluation_step.tolist()
    values = [entry.tensor_proto.float_val[0] for entry in entries]
    assert values == run.history.validation_loss.tolist()


def test_mnist1d():
    library("mnist1d")
    example = importlib.import_module("examples.mnist1d_table")
    assert 28 < example.main(["logistic"], steps=500)["accuracy"].item() < 35
    published_sizes = [410, 15_210, 5210, 5134]
    for (model, start, _), size in zip(example.MODELS.values(), published_sizes, strict=True):
        params = jax.eval_shape(start, jax.random.key(0))
        assert sum(leaf.size for leaf in jax.tree.leaves(params)) == size
        assert jax.eval_shape(model, params, np.zeros((3, 40))).shape == (3, 10)


def test_the_notebook_shows_a_bar_tables_and_a_plot():
    nbformat, nbclient = library("nbformat"), library("nbclient")
    notebook = nbclient.execute(
        nbformat.read(ROOT / "examples/digits.ipynb", 4), kernel_name="python3"
    )
    swept, best, frame, plot = (cell.outputs for cell in notebook.cells if "outputs" in cell)
    assert {output.name for output in swept[:-1]} == {"stdout"} and "step/s" in swept[0].text
    for outputs, words in (swept, "Best rate"), (best, "test_accuracy"), (frame, "seed"):
        assert "<table" in outputs[-1].data["text/html"] and words in outputs[-1].data["text/html"]
    assert "image/png" in plot[-1].data
