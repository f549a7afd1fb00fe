"""The flat records through which Python tells the kernels what to do. Addresses are integers, and 0 means none."""

from enum import IntEnum

import numpy as np

CHUNK = 64
"""Positions in a chunk of the cache."""
HEADER_BYTES = 64
"""Before each row of prepared activations."""
SPARE_ROWS = 8
"""Prepared rows past the last token that a product may read."""
SUMS_BYTES = 8192
"""Scratch for a product's sums and half-decoded steps. Its unpacked panel, of at most PANEL_ROWS rows, comes after."""
PANEL_ROWS = 64


class Kind(IntEnum):
    EMBED = 0
    PREPARE = 1
    MULTIPLY = 2
    PREPARE_AND_MULTIPLY = 3
    TURN = 4
    ATTEND_CHUNKS = 5
    MERGE = 6
    ATTEND_TOKENS = 7
    READ = 8


def _record(integers: str, floats: str = "") -> np.dtype:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


# Strides of float buffers count floats; strides of prepared rows and of the cache count bytes.
INPUT = _record("source stride width gain normed gated hartley floats rows row_stride", "epsilon")
PRODUCT = _record("input format codes scales bias tiles steps twice_zero out out_stride accumulate")
EMBEDDING = _record("ids bands width gain hartley out stride")
ATTENTION = _record(
    "source stride heads kv_heads cache_heads head_dim width pairs mix turns queries queries_stride "
    "cache chunk_stride item_bytes partials out out_stride out_width"
)
TASK = _record("kind spec count part parts upcoming")
"""Part `part` of a stage's `parts`, over `count` records at `spec`. `upcoming` is memory worth fetching after it."""
STEP = _record("tasks count tokens position scratch scratch_bytes private")
"""Each thread has `scratch_bytes`. Kernels use the start; from `private` on, it lasts for a whole task."""

# A team's shared memory: the scheduler's counters, then the step.
STEP_AT, TEAM_BYTES = 128, 256
