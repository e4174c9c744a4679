"""What Ctrl-C raises."""

from typing import Any


class Interrupted(KeyboardInterrupt):
    """A `KeyboardInterrupt` whose `partial` is the result so far."""

    def __init__(self, partial: Any):
        super().__init__(
            "the result so far is this exception's `partial`; at a prompt, sys.last_value.partial"
        )
        self.partial = partial
