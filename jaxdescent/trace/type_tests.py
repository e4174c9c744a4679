"""Whether the caller's code could tell a traced number from a plain one.

A branch on a traced value raises. So code can take another path for some plain value only if it
first tests the type, catches that error, or makes text of the value.
"""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

_TRUSTED = {"jax", "jaxlib", "jaxdescent", "optax", "chex", "numpy", *sys.stdlib_module_names}
_NAMES = {"isinstance", "issubclass", "type", "__class__", "hasattr", "getattr", "dir", "vars"}
_NAMES |= {"callable", "isscalar", "is_concrete", "str", "repr", "format", "eval", "exec"}
_INSTRUCTIONS = ("PUSH_EXC_INFO", "MATCH_", "FORMAT_")


@contextmanager
def callers_code() -> Iterator[set[CodeType | None]]:
    """Gathers the code that runs outside the libraries. None stands for code that was not seen."""
    found: set[CodeType | None] = set()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            found.update(() if package in _TRUSTED else [frame.f_code])

    if sys.getprofile() is not None:  # a profiler could not be put back
        yield {None}
        return
    sys.setprofile(note)
    try:
        yield found
    finally:
        sys.setprofile(None)


def may_test_a_type(code: CodeType | None) -> bool:
    if code is None or not _NAMES.isdisjoint(code.co_names):
        return True
    return any(step.opname.startswith(_INSTRUCTIONS) for step in dis.get_instructions(code))
