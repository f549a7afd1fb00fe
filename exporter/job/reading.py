"""Turn the many ways in which a library fails to read something into one error that names the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime_cpu.errors import InputError


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and str(error.filename) == what else str(error)
        raise InputError(f"cannot read {what}: {(cause or type(error).__name__)[:300]}") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(str(path)):
        return dict(json.loads(path.read_bytes()))
