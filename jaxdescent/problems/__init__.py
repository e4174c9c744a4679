"""Problems for the command line: ready-made ones, and the user's own.

A problem is a dict of arguments for `jd.sweep`.
"""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxdescent.problems import ready

READY = {"digits": ready.digits, "digits-mlp": ready.digits_mlp, "rosenbrock": ready.rosenbrock}


def find(name: str) -> dict[str, Any]:
    """The problem with this name, or the one that `file.py:name` defines."""
    if name in READY:
        return READY[name]()
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(
            f"PROBLEM is {name!r}; give one of {', '.join(READY)}, "
            "or file.py:name for a file that exists"
        )
    sys.path.insert(
        0, str(path.resolve().parent)
    )  # as when the file is run, it finds its neighbours
    defined = runpy.run_path(str(path))
    if attribute not in defined:
        raise ValueError(f"PROBLEM is {name!r}, but {file} defines no {attribute!r}")
    problem = defined[attribute]() if callable(defined[attribute]) else defined[attribute]
    if isinstance(problem, tuple):
        problem = dict(zip(("loss", "params", "data"), problem, strict=False))
    if not isinstance(problem, Mapping) or not {"loss", "params"} <= problem.keys():
        raise ValueError(
            f"PROBLEM {name!r} gives a {type(problem).__name__}; give a dict with 'loss', 'params' "
            "and any other arguments of jd.sweep, or a function that returns one"
        )
    return dict(problem)
