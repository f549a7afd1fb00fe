"""The one error type that means "the input cannot be used", which the commands print as a single line."""


def one_line(message: str) -> str:
    """Without line breaks or control characters, which a file's name or contents may have brought in."""
    visible = "".join(char if char.isprintable() else " " for char in message)
    return " ".join(visible.split())


class InputError(ValueError):
    """A model, file, option or prompt is unusable. The message names the cause, on one line."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
