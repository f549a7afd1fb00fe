"""The one error type that means "the input cannot be used", which the commands print as a single line."""


class InputError(ValueError):
    """A model, file, option or prompt is unusable. The message names the cause, on one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join("".join(char if char.isprintable() else " " for char in message).split()))


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
