"""Progress on standard error: a bar in a terminal, and plain lines in a log."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

_LOG_SECONDS = 30


def track[Item](items: Sequence[Item], label: str | None) -> Iterator[Item]:
    """Silent without a label, and in all of torchrun's processes but the first."""
    console = Console(stderr=True)
    if not label or not items or os.environ.get("RANK", "0") != "0":
        yield from items
    elif console.is_terminal:
        with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bar:
            yield from bar.track(items, description=label)
    else:
        yield from _logged(items, label)


def _logged[Item](items: Sequence[Item], label: str) -> Iterator[Item]:
    began = time.monotonic()
    last_logged = began
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_logged <= _LOG_SECONDS and done < len(items):
            continue
        spent = now - began
        left = spent * (len(items) - done) / done
        with suppress(OSError):  # a closed or full log is no reason to lose the work
            print(f"{label}: {done}/{len(items)} in {_duration(spent)}, {_duration(left)} left", file=sys.stderr)
        last_logged = now


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
