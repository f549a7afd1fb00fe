"""Write outputs so that a failure leaves nothing behind."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A place for a draft of `path`, on the same file system. Whatever is still there at the end is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".svdllm-", dir=path.parent) as scratch:
        yield Path(scratch, "draft")


def put_in_place(draft: Path, path: Path) -> None:
    if draft.is_dir() and path.is_dir():  # a folder cannot be renamed over another
        path.rename(draft.with_name("replaced"))
    draft.replace(path)


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded as a shell does: that of an unknown user stays as it is."""
    return Path(os.path.expanduser(given))  # noqa: PTH111
