"""Run an exported folder on stock ONNX Runtime."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import InputError
from runtime_cpu.io.onnx_folder import EARLIER_COUNT, EARLIER_LOGITS, GRAPH_FILE, PAST, PRESENT
from runtime_cpu.native.threads import pages

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library is imported

import onnxruntime

BATCH = 512


class OnnxEngine:
    """Past and present are bound to the same buffers, so the cache updates in place."""

    def __init__(self, folder: Path, figures: dict[str, Any], threads: int, context: int) -> None:
        self._threshold, self._history = figures.get("long_threshold") or context, list[int]()
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        try:
            self._session = onnxruntime.InferenceSession(folder / GRAPH_FILE, options, ["CPUExecutionProvider"])
        except Exception as error:  # the library's errors share no narrower base
            raise InputError(f"cannot open {folder}: {error}") from error
        shapes = {value.name: value.shape for value in (*self._session.get_inputs(), *self._session.get_outputs())}
        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        self.threads, self.vocab, self.context = threads, shapes["logits"][-1], context
        self._binding, self._buffers = self._session.io_binding(), []
        for place in ((index, kind) for index in range(figures["blocks"]) for kind in ("key", "value")):
            _, heads, _, width = shapes[PAST % place]
            self._buffers.append(pages(heads * context * width, np.float32).reshape(1, heads, context, width))
            shared = onnxruntime.OrtValue.ortvalue_from_numpy(self._buffers[-1])
            self._binding.bind_ortvalue_input(PAST % place, shared)
            self._binding.bind_ortvalue_output(PRESENT % place, shared)
        self.kv_bytes_per_token = sum(buffer.nbytes for buffer in self._buffers) // context

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        logits = np.empty((keep + 1, self.vocab), np.float32)  # the spare first row takes unwanted logits
        was_long, self._history[position:] = len(self._history) > self._threshold, ids
        if was_long != (long := len(self._history) > self._threshold):  # the cached keys turned at other frequencies
            ids, position = self._history, 0
        # The graph chooses its frequencies by the length so far, so the first batch must pass the threshold.
        first = max(BATCH, self._threshold + 1 - position if long else 0)
        for start, stop in pairwise([0, *range(first, len(ids), BATCH), len(ids)]):
            end = max(stop - len(ids) + keep, 0) + 1
            self._run(ids[start:stop], position + start, logits[max(end - (stop - start), min(1, end - 1)) : end])
        return logits[1:]

    def _run(self, ids: Sequence[int], position: int, out: NDArray[np.float32]) -> None:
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
