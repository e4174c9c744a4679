"""What the caller's functions ask for by name."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any


def keywords(function: Callable[..., Any], positional: int) -> set[str]:
    """The parameters that can be passed by name, after the first `positional` ones."""
    parameters = list(inspect.signature(function).parameters.values())
    return {
        p.name
        for place, p in enumerate(parameters)
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and place >= positional)
    }


def settings_named_by(function: Any) -> set[str]:
    """Of a schedule, a projection, or a function from a key to params."""
    try:
        return keywords(function, 1)
    except (TypeError, ValueError):  # it is no function, or one that is built in
        return set()


def given_its_settings(function: Any, values: Mapping[str, Any]) -> Any:
    named = {name: values[name] for name in sorted(settings_named_by(function) & values.keys())}
    return functools.partial(function, **named) if named else function


def requests(function: Callable[..., Any], arguments: int) -> set[str]:
    """What a loss or metric names after the params and so many other arguments.

    A `partial` that has fixed `key` or `training` keeps its own.
    """
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    return keywords(function, 1 + arguments) - ({"key", "training"} & set(fixed))


def needs(function: Callable[..., Any], name: str) -> bool:
    return inspect.signature(function).parameters[name].default is inspect.Parameter.empty


def asks_for_step(function: Callable[..., Any], arguments: int, name: str) -> bool:
    """A `step` that is fixed, or has a default such as 0.01, is the function's own."""
    if "step" not in requests(function, arguments) - set(getattr(function, "keywords", ())):
        return False
    default = inspect.signature(function).parameters["step"].default
    if isinstance(default, numbers.Integral) and default:
        raise TypeError(
            f"{name} has step={default}, which may or may not be meant as the count of steps; drop "
            f"the default to get that count, or keep it with functools.partial(..., step={default})"
        )
    is_zero = isinstance(default, numbers.Real) and not default
    return needs(function, "step") or default is None or is_zero
