import json

import pandas as pd
import pytest

import jaxdescent as jd
from jaxdescent.__main__ import main
from jaxdescent.runtime import wave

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


def test_optax_factories_without_a_name_of_their_own(file, capsys):
    assert main(["compare", f"{file}:pair", "--steps", "1", "--optimizers", "nadam", "--json"]) == 0
    assert strict_json(capsys.readouterr().out)["variants"][0]["variant"] == "nadam"


DATA = (
    "import numpy as np\np = {'loss': lambda w, x: (x @ w).mean(), 'params': np.ones(2), 'steps': 1"
)
DATA += ", 'data': np.ones((4, 2)), "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\nimport os; os.nothing", "line 2: AttributeError"),
        ("def (", "SyntaxError"),
        ("import sys; sys.exit(1)", "SystemExit"),
        ("p = {'loss': lambda w: {}['k'], 'params': 1.0, 'steps': 1}", "line 1: KeyError"),
        (DATA + "'test': np.ones((4, 3))}", "test cannot be scored"),
        (DATA + "'test': np.full((4, 2), np.nan)}", "test holds NaN"),
        (DATA + "'test': (np.ones((4, 2)), np.ones(4))}", "test holds test[0], test[1]"),
    ],
)
def test_a_fault_in_the_problem_is_found_before_training(text, message, file, capsys, monkeypatch):
    monkeypatch.setattr(wave.Waves, "_advance", None)
    file.write_text(text)
    assert main(["sweep", f"{file}:p"]) == 2 and message in capsys.readouterr().err


def test_grid_space_and_cv(file, tmp_path, capsys):
    file.write_text(DATA + "'validation': np.ones((1, 2)), 'optimizer': 'momentum'}")
    command = ["sweep", f"{file}:p", "--count", "2", "--seeds", "1", "--cv", "2"]
    grid = ["--grid", "steps=1,2", "nesterov=false, True", "--grid", "batch_size=all"]
    assert main([*command, *grid, "--save", str(tmp_path / "out.csv")]) == 0
    table = pd.read_csv(tmp_path / "out.csv")
    assert len(table) == 16 and table.fold.max() == 1 and table.nesterov.sum() == 8
    assert table.steps.tolist()[3:5] == [1, 2]
    capsys.readouterr()
    space = ["--space", "momentum=uniform:0.5:0.6", "--max-rates", "8", "--json"]
    assert main(["tune", f"{file}:p", *space]) == 0
    assert all(0.5 <= x <= 0.6 for x in strict_json(capsys.readouterr().out)["trials"]["momentum"])
    with pytest.raises(SystemExit):
        main(["tune", f"{file}:p", "--space", "momentum=0.5:0.6"])
    assert "NAME=KIND:LOW:HIGH" in capsys.readouterr().err


def test_saving_as_csv_keeps_text_as_text_and_spares_other_files(file, tmp_path, capsys):
    file.write_text(PROBLEM + "bowl['metrics'] = {'=1+1': lambda w: -w[0] ** 2}")
    command = ["sweep", f"{file}:bowl", "--rates", "0.25", "0.5", "--count", "2", "--seeds", "1"]
    assert [main([*command, "--save", str(tmp_path / "out.csv")]) for _ in range(2)] == [0, 0]
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.loss.tolist() == [2.5, 0] and table["'=1+1"].tolist() == [-0.25, 0]
    (tmp_path / "mine.csv").write_text("x,y")
    capsys.readouterr()
    assert main([*command, "--save", str(tmp_path / "mine.csv")]) == 2
    assert (tmp_path / "mine.csv").read_text() == "x,y" and not capsys.readouterr().out
