import importlib

import numpy as np

from tests.common import distance, library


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
