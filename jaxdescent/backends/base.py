"""The interface between the driver and an engine."""

from collections.abc import Callable
from typing import Any, Protocol

from jaxdescent.core.scan import Lift

# (lift, lanes, inputs that all lanes share) -> (lanes, log); see `core.scan`.
Work = Callable[[Lift, Any, Any], tuple[Any, Any]]
# (tile, inputs) -> (tile, log). It may use up the tile it is given.
Kernel = Callable[[Any, Any], tuple[Any, Any]]


class Engine(Protocol):
    """Executes work on tiles of `width` lanes, which it lays out as it likes."""

    @property
    def name(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def lane_seconds(self) -> float:
        """A rough cost of one step of one lane, from shapes alone."""

    def compile(self, work: Work, lane: Any, inputs: Any) -> Kernel:
        """A kernel for the shapes of one `lane` and of `inputs`."""

    def share(self, inputs: Any) -> Any:
        """Put inputs where kernels read them."""

    def load(self, lanes: Any) -> Any:
        """A tile, from NumPy arrays with a leading axis of `width` lanes."""

    def unload(self, tile: Any) -> Any:
        """Any part of a tile or a log, as NumPy arrays with a leading axis of lanes."""
