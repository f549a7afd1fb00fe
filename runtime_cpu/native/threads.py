"""The threads that run a model's steps, and the memory they share."""

import mmap
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from runtime_cpu.native.library import Kernels


def pages(count: int, dtype: DTypeLike = np.uint8) -> NDArray:
    """Aligned zeros that take RAM only where they are written."""
    return np.frombuffer(mmap.mmap(-1, max(1, count) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def address(array: NDArray | None) -> int:
    return 0 if array is None else array.ctypes.data


def _help(kernels: Kernels, team: int, thread: int, bell: threading.Event, closed: threading.Event) -> None:
    while bell.wait():
        bell.clear()
        if closed.is_set():
            return
        kernels.assist(team, thread)


def _dismiss(
    helpers: list[threading.Thread], bells: list[threading.Event], closed: threading.Event, _kept: object
) -> None:
    closed.set()
    for helper, bell in zip(helpers, bells, strict=True):
        bell.set()
        if helper is not threading.current_thread():
            helper.join()


class ThreadPool:
    """Helpers for the calling thread, which spin between steps for a moment and then sleep."""

    def __init__(self, kernels: Kernels, team: int, threads: int, memory: object) -> None:
        """`memory` owns what they read, and lives until they have ended."""
        self._bells, closed = [threading.Event() for _ in range(1, threads)], threading.Event()
        helpers = [
            threading.Thread(target=_help, args=(kernels, team, thread, bell, closed), daemon=True)
            for thread, bell in enumerate(self._bells, 1)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, helpers, self._bells, closed, memory)

    def wake(self) -> None:
        for bell in self._bells:
            if not bell.is_set():
                bell.set()
