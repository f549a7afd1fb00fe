"""Run a decoder on our own kernels."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.backends.engine import Engine
from runtime_cpu.errors import require
from runtime_cpu.io.gguf_schema import decoder_metadata, decoder_tensors
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.kernels.records import ENGINE, ENTRY, Status, key_of
from runtime_cpu.memory import address, pages
from runtime_cpu.native.library import kernels
from runtime_cpu.native.threads import ThreadPool

_Allocator = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _as_stored(value: Any) -> NDArray:
    return np.frombuffer(value.encode(), np.uint8) if isinstance(value, str) else np.array(value)


def _check(status: int) -> None:
    if status == Status.MEMORY:
        raise MemoryError
    require(status == Status.OK, f"the kernels refuse this model or request with status {status}")


class KernelEngine(Engine):
    """Runs a validated decoder on the vector kernels."""

    def __init__(self, decoder: Decoder, threads: int, context: int, isa: str | None = None) -> None:
        self._kernels = kernels(isa)
        self.name = f"runtime_cpu ({self._kernels.isa})"
        self.threads = threads
        self.vocab = decoder.config.vocab
        self.context = context

        # The kernels find weights and settings by name in a sorted directory, as they do in the C library.
        arrays = {key: _as_stored(value) for key, value in decoder_metadata(decoder).items()}
        arrays |= decoder_tensors(decoder)
        entries = sorted((key_of(name.encode()), address(array), array.nbytes, 0) for name, array in arrays.items())
        directory = np.array(entries, ENTRY)
        engine = np.zeros(1, ENGINE)
        memory = [directory, engine, *arrays.values()]

        @_Allocator
        def allocate(_owner: int, size: int) -> int:
            try:
                memory.append(pages(size))
            except OSError:
                return 0
            return address(memory[-1])

        self._address = address(engine)
        self._fields = engine[0]
        self._fields["directory"] = address(directory)
        self._fields["entries"] = len(directory)
        self._fields["threads"] = threads
        self._fields["context"] = context
        self._fields["allocate"] = ctypes.cast(allocate, ctypes.c_void_p).value
        _check(self._kernels.load(self._address))
        self.kv_bytes_per_token = int(self._fields["kv_bytes_per_token"])
        self._pool = ThreadPool(self._kernels, int(self._fields["team"]), threads, memory)

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        tokens = (ctypes.c_int32 * len(ids))(*ids)
        logits = np.empty((keep, self.vocab), np.float32)
        _check(self._kernels.begin(self._address, ctypes.addressof(tokens), len(ids), position, keep, address(logits)))
        while self._fields["pending"]:
            self._pool.wake()
            self._kernels.advance(self._address)
        return logits
