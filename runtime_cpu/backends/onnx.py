"""Run an exported folder on stock ONNX Runtime."""

import ctypes
import os
from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.backends.engine import Engine
from runtime_cpu.errors import InputError
from runtime_cpu.io.figures import Figures
from runtime_cpu.io.onnx_folder import EARLIER_COUNT, EARLIER_LOGITS, GRAPH_FILE, PAST, PRESENT
from runtime_cpu.memory import pages
from runtime_cpu.native.forks import after_fork

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library is imported

import onnxruntime

BATCH = 512


class OnnxEngine(Engine):
    """Past and present are bound to the same buffers, so the cache updates in place."""

    def __init__(self, folder: Path, figures: Figures, threads: int, context: int) -> None:
        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        self.threads = threads
        self.context = context
        self._folder = folder.absolute()
        self._blocks = figures["blocks"]
        self._long_threshold = figures.get("long_threshold") or context
        self._history: list[int] = []
        self._open_session()
        after_fork(self, OnnxEngine._abandon_session)

    def _open_session(self) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # fatal errors only
        try:
            self._session = onnxruntime.InferenceSession(self._folder / GRAPH_FILE, options, ["CPUExecutionProvider"])
        except Exception as error:  # the library's errors share no narrower base
            raise InputError(f"cannot open {self._folder}: {error}") from error
        shapes = {value.name: value.shape for value in (*self._session.get_inputs(), *self._session.get_outputs())}
        self.vocab = shapes["logits"][-1]
        self._binding = self._session.io_binding()
        self._buffers = []
        for place in product(range(self._blocks), ("key", "value")):
            _, heads, _, width = shapes[PAST % place]
            buffer = pages(heads * self.context * width, np.float32).reshape(1, heads, self.context, width)
            self._buffers.append(buffer)
            shared = onnxruntime.OrtValue.ortvalue_from_numpy(buffer)
            self._binding.bind_ortvalue_input(PAST % place, shared)
            self._binding.bind_ortvalue_output(PRESENT % place, shared)
        self.kv_bytes_per_token = sum(buffer.nbytes for buffer in self._buffers) // self.context
        self._is_open = True

    def _abandon_session(self) -> None:
        """A forked child lacks the session's threads, and would wait for them if it ran or freed the session."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._session, self._binding)))
        self._is_open = False

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        if not self._is_open:
            self._open_session()
        was_long = len(self._history) > self._long_threshold
        self._history[position:] = ids
        is_long = len(self._history) > self._long_threshold
        if is_long != was_long:  # LongRoPE rotated the cached keys at its other frequencies
            ids = self._history
            position = 0
        # The graph chooses its frequencies by the length so far, so the first batch must pass the threshold.
        first_batch = max(BATCH, self._long_threshold + 1 - position) if is_long else BATCH

        logits = np.empty((keep, self.vocab), np.float32)
        first_kept = len(ids) - keep
        for start, stop in pairwise([0, *range(first_batch, len(ids), BATCH), len(ids)]):
            if stop > first_kept:
                out = logits[max(start - first_kept, 0) : stop - first_kept]
            else:  # the graph always gives the last token's logits
                out = np.empty((1, self.vocab), np.float32)
            self._run(ids[start:stop], position + start, out)
        return logits

    def _run(self, ids: Sequence[int], position: int, out: NDArray[np.float32]) -> None:
        """Run one batch, and write the logits of its last tokens to `out` [tokens, vocab]."""
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, position + len(ids)), np.int64),
            "position_ids": np.arange(position, position + len(ids), dtype=np.int64)[None],
            EARLIER_COUNT: np.array([len(out) - 1], np.int64),
        }
        for name, array in inputs.items():
            self._binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
        for name, rows in ((EARLIER_LOGITS, out[:-1]), ("logits", out[-1:])):
            self._binding.bind_output(name, "cpu", 0, np.float32, [1, *rows.shape], rows.ctypes.data)
        self._session.run_with_iobinding(self._binding)
