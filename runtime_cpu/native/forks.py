"""Recover in a forked process, which inherits the parent's locks and half-done work but none of its threads."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

_handlers: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def after_fork[T](owner: T, handler: Callable[[T], None]) -> None:
    """Call `handler(owner)` in every forked child, for as long as `owner` lives."""
    _handlers[owner] = handler


def _run_handlers() -> None:
    for owner, handler in list(_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_run_handlers)
