"""The threads that run a model's steps."""

import threading
import weakref
from functools import partial

from runtime_cpu.native.forks import after_fork
from runtime_cpu.native.library import Kernels


class _Worker(threading.Thread):
    """Takes tasks from the scheduler for as long as steps follow each other closely, then sleeps until woken."""

    def __init__(self, kernels: Kernels, scheduler: int, index: int) -> None:
        super().__init__(daemon=True)
        self._assist = partial(kernels.assist, scheduler, index)
        self.wakeup = threading.Event()
        self.is_closed = False

    def run(self) -> None:
        while self.wakeup.wait():
            self.wakeup.clear()
            if self.is_closed:
                return
            self._assist()


def _close(workers: list[_Worker], _memory: object) -> None:
    for worker in workers:
        worker.is_closed = True
        worker.wakeup.set()
        if worker is not threading.current_thread():  # the garbage collector can run on any thread
            worker.join()


class ThreadPool:
    """Workers that share a step with the calling thread, which is thread 0. They start when first needed."""

    def __init__(self, kernels: Kernels, scheduler: int, threads: int, memory: object) -> None:
        """`scheduler` is the address of their shared state. `memory` owns what they read, and outlives them."""
        self._new_worker = partial(_Worker, kernels, scheduler)
        self._threads = threads
        self._workers: list[_Worker] = []
        weakref.finalize(self, _close, self._workers, memory)
        after_fork(self, lambda pool: pool._workers.clear())

    def wake(self) -> None:
        while len(self._workers) + 1 < self._threads:
            worker = self._new_worker(len(self._workers) + 1)
            worker.start()
            self._workers.append(worker)
        for worker in self._workers:
            if not worker.wakeup.is_set():
                worker.wakeup.set()
