"""The threads that run a model's steps, and the memory they share."""

import mmap
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quant.matrix import round_up
from runtime_cpu.native import Kernels
from runtime_cpu.records import STEP, STEP_AT, TEAM_BYTES


def pages(count: int, dtype: DTypeLike = np.uint8) -> NDArray:
    """Aligned zeros that take RAM only where they are written."""
    return np.frombuffer(mmap.mmap(-1, max(1, count) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def address(array: NDArray | None) -> int:
    return 0 if array is None else array.ctypes.data


def _help(kernels: Kernels, shared: NDArray, thread: int, bell: threading.Event, closed: threading.Event) -> None:
    while bell.wait():
        bell.clear()
        if closed.is_set():
            return
        kernels.assist(address(shared), thread)


def _dismiss(helpers: list[threading.Thread], bells: list[threading.Event], closed: threading.Event) -> None:
    closed.set()
    for helper, bell in zip(helpers, bells, strict=True):
        bell.set()
        if helper is not threading.current_thread():
            helper.join()


class Team:
    """The calling thread and its helpers, which spin between steps for a moment and then sleep."""

    def __init__(self, kernels: Kernels, threads: int, work_bytes: int = 64, private_bytes: int = 0) -> None:
        self.kernels, self.threads = kernels, threads
        private = round_up(work_bytes, mmap.PAGESIZE)
        scratch_bytes = private + round_up(private_bytes, mmap.PAGESIZE)
        self._scratch, self._shared = pages(threads * scratch_bytes), pages(TEAM_BYTES)
        self._address, self._fixed = address(self._shared), (address(self._scratch), scratch_bytes, private)
        self._step = self._shared[STEP_AT : STEP_AT + STEP.itemsize].view(STEP)
        self._bells, closed = [threading.Event() for _ in range(1, threads)], threading.Event()
        helpers = [
            threading.Thread(target=_help, args=(kernels, self._shared, thread, bell, closed), daemon=True)
            for thread, bell in enumerate(self._bells, 1)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, helpers, self._bells, closed)

    def run(self, tasks: NDArray, tokens: int = 1, position: int = 0) -> None:
        self._step[0] = (address(tasks), len(tasks), tokens, position, *self._fixed)
        for bell in self._bells:
            if not bell.is_set():
                bell.set()
        self.kernels.run(self._address)
