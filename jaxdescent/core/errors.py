"""What the layers raise to one another."""


class UnsupportedError(ValueError):
    """The engine cannot run this program. The message names what is in the way."""


class UnevenLoopError(UnsupportedError):
    """Lanes that share a vector would need different numbers of turns."""


class Halted(KeyboardInterrupt):
    """Ends a call as Ctrl-C does, with its work kept: for an `error`, or else as it asked."""

    def __init__(self, error: Exception | None = None):
        super().__init__()
        self.error = error
