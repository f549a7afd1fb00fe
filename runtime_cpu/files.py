"""Write outputs so that a failure leaves nothing behind."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` if the block ends well."""
    with tempfile.TemporaryDirectory(prefix=".svdllm-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        if draft.is_dir() and path.is_dir():  # a folder cannot be renamed over another
            path.rename(Path(scratch, f"{path.name}.old"))
        draft.replace(path)
