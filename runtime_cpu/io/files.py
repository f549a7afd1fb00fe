"""Paths that users type, and outputs that arrive whole or not at all."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runtime_cpu.errors import InputError, require


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded as a shell does: that of an unknown user stays as it is."""
    text = os.fspath(given)
    try:
        require(b"\0" not in os.fsencode(text), f"the path {text!r} holds a NUL character")
    except UnicodeEncodeError:
        raise InputError(f"the path {text!r} holds a character that no file name can") from None
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A place for a draft of `path`, on the same file system. Whatever is still there at the end is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".svdllm-", dir=path.parent) as scratch:
        yield Path(scratch, "draft")


def put_in_place(draft: Path, path: Path) -> None:
    put_together({draft: path})


def put_together(destinations: Mapping[Path, Path]) -> None:
    """Move every draft to its destination, or leave all as they were.

    What a draft replaces is left beside where the draft was, to go when the caller removes that scratch folder.
    """
    with _signals_deferred(), ExitStack() as undo:
        for draft, path in destinations.items():
            backup = draft.with_name(f"{draft.name}.replaced")
            undo.callback(_undo_move, draft, path, backup)
            if os.path.lexists(path):
                _back_up(path, backup)
            draft.replace(path)
        undo.pop_all()


def _back_up(path: Path, backup: Path) -> None:
    try:
        backup.hardlink_to(path)  # so that a reader never finds the name missing
    except OSError:  # a folder, or a file system without links
        path.rename(backup)


def _undo_move(draft: Path, path: Path, backup: Path) -> None:
    """Goes by what is on disk, since the move may have stopped at any step."""
    if not os.path.lexists(draft):
        path.rename(draft)
    if os.path.lexists(backup):
        backup.replace(path)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect at the end. Masking them would not do, since another thread would get them."""
    received: list[int] = []
    try:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)  # None if a program that embeds Python installed it
                if handler is not None and threading.current_thread() is threading.main_thread():
                    restore.callback(signal.signal, number, handler)
                    signal.signal(number, lambda caught, _frame: received.append(caught))
            yield
    finally:
        for caught in received:
            signal.raise_signal(caught)
