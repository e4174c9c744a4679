"""What ends a call early, with the result so far."""

import functools
from collections.abc import Callable
from typing import Any

from jaxdescent.core.errors import Halted

_WHERE = "the result so far is this exception's `partial`; at a prompt, sys.last_value.partial"


class Interrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt` whose `partial` is the result so far."""

    def __init__(self, partial: Any, reason: KeyboardInterrupt | None = None):
        super().__init__(_WHERE)
        self.partial = partial
        self.reason: KeyboardInterrupt | None = getattr(reason, "reason", reason)


def keeping_its_work[**P, R](call: Callable[P, R]) -> Callable[P, R]:
    """A halt travels up as Ctrl-C does. Here it becomes the result, or the error behind it."""

    @functools.wraps(call)
    def keeping(*args: P.args, **named: P.kwargs) -> R:
        try:
            return call(*args, **named)
        except Interrupted as stop:
            if not isinstance(stop.reason, Halted):
                raise
            error, partial = stop.reason.error, stop.partial
        if error is None:
            return partial
        vars(error)["partial"] = partial
        error.add_note(f"{_WHERE.capitalize()}.")
        raise error

    return keeping
