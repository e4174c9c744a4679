"""What an engine raises when a job must go to another."""


class UnsupportedError(ValueError):
    """The engine cannot run this program. The message names what is in the way."""
