"""A command as a process: its streams, its signals, and the line and status with which it fails."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from typing import NoReturn

from exporter import GateError
from runtime_cpu.errors import InputError, one_line

_ALLOCATION_FAILURES = ("can't allocate memory", "out of memory")
"""PyTorch raises a RuntimeError that says one of these, where Python would raise MemoryError."""


@contextmanager
def as_program() -> Iterator[None]:
    _prepare_streams()
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # unwinding removes drafts
    try:
        yield
    except InputError as error:
        _fail(2, error)
    except (GateError, OSError) as error:
        _fail(1, error)
    except MemoryError:
        _fail(1, "out of memory")
    except RuntimeError as error:
        if not any(words in str(error) for words in _ALLOCATION_FAILURES):
            raise
        _fail(1, f"out of memory: {error}")
    finally:
        _flush_streams()


def _fail(status: int, cause: object) -> NoReturn:
    with suppress(OSError):
        print(f"error: {one_line(str(cause))}", file=sys.stderr)
    sys.exit(status)


def _prepare_streams() -> None:
    """Neither a closed stream nor a character outside the terminal's encoding stops a command."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="replace")


def _flush_streams() -> None:
    """Drop what a closed pipe or a full disk did not take, or Python would try again at exit and print a trace."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
