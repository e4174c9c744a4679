import json

import pytest

import jaxdescent as jd
from jaxdescent.__main__ import main

PROBLEM = """
import jax.numpy as jnp
bowl = {"loss": lambda w: jnp.sum(w**2), "params": [1, 3], "steps": 1, "optimizer": "sgd"}
def pair():
    return bowl["loss"], bowl["params"]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my problem.py").write_text(PROBLEM)
    return tmp_path / "my problem.py"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_the_demo_reaches_96_percent_held_out(tmp_path, capsys):
    assert main(["sweep", "digits", "--json", "--plot", str(tmp_path / "demo.png")]) == 0
    report = strict_json(capsys.readouterr().out)
    assert len(report["learning_rates"]) == 256 and report["test"]["accuracy"] >= 0.96
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_tune_on_the_users_own_problem(file, tmp_path, capsys):
    assert main(["tune", f"{file}:bowl", "--json", "--save", str(tmp_path / "out")]) == 0
    best = strict_json(capsys.readouterr().out)["best_rate"]
    assert (
        best == pytest.approx(0.5, rel=0.1) and jd.load(tmp_path / "out").best.learning_rate == best
    )


def test_compare_takes_optax_names(file, capsys):
    assert (
        main(
            [
                "compare",
                f"{file}:pair",
                "--steps",
                "1",
                "--optimizers",
                "lion",
                "sgd",
                "--seeds",
                "1",
            ]
        )
        == 0
    )
    assert "Best: sgd." in capsys.readouterr().out


def test_failures_are_a_line_and_an_exit_status(file, capsys):
    assert main(["sweep", f"{file}:bowl", "--rates", "100", "1000", "--count", "2"]) == 1
    for arguments, message in [
        (["sweep", "digitz"], "one of digits"),
        (["sweep", f"{file}:nothing"], "defines no 'nothing'"),
        (["tune", f"{file}:bowl", "--epochs", "3"], "no data"),
        (["tune", "digits", "--plot", "picture.doc"], "--plot is 'picture.doc'"),
    ]:
        assert main(arguments) == 2 and message in capsys.readouterr().err
