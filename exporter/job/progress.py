"""Progress on standard error: a bar in a terminal, and plain lines in a log."""

import os
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

Item = TypeVar("Item")
_LOG_SECONDS = 30


def track[Item](items: Sequence[Item], label: str | None) -> Iterator[Item]:
    """Silent without a label, and in all of torchrun's processes but the first."""
    if not label or not items or os.environ.get("RANK", "0") != "0":
        yield from items
        return
    console, began = Console(stderr=True), time.monotonic()
    if console.is_terminal:
        with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bar:
            yield from bar.track(items, description=label)
        return
    logged = began
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - logged > _LOG_SECONDS or done == len(items):
            spent, left = (timedelta(seconds=round((now - began) * share)) for share in (1, len(items) / done - 1))
            console.print(f"{label}: {done}/{len(items)} in {spent}, {left} left", highlight=False)
            logged = now
