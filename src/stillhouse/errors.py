"""The errors that users are meant to read. Anything else that escapes is a bug and keeps its traceback."""


class StillhouseError(Exception):
    """The run cannot go on. The message names the cause and the remedy; the command exits 1."""


class InputError(StillhouseError):
    """A recipe, file, model or folder is unusable. The message names the place; the command exits 2."""


class Interrupted(StillhouseError):
    """A signal stopped the run after it saved a checkpoint. The command exits 128 plus the signal's number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
