"""Turn whatever goes wrong in reading an export into one message that names it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from runtime_cpu.errors import InputError

_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, RecursionError, zlib.error, SafetensorError)


@contextmanager
def opening(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_about_path = error.filename == str(path)
        raise InputError(f"cannot open {path}: {error.strerror if is_about_path else error}") from error
    except _MALFORMED as error:
        raise InputError(f"cannot open {path}: {error}") from error
