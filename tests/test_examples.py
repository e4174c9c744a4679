import importlib

from tests.common import library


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
