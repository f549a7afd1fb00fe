"""Turn the many ways in which a library fails to read something into one error that names the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime_cpu.errors import InputError, require

MAX_BYTES = 1 << 30


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {what}: {str(error)[:300]}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(str(path)):
        return dict(json.loads(path.read_bytes()))


def read_text(path: Path, most: int = -1) -> str:
    """All of a file, or its first characters."""
    try:
        require(most > 0 or path.stat().st_size <= MAX_BYTES, f"{path} is over the limit of 1 GiB; give a sample of it")
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    require(text.strip(), f"{path} is empty")
    require("\0" not in text, f"{path} is not UTF-8 text (it has zero bytes); save it as UTF-8")
    return text
