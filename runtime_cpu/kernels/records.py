"""The flat records that the kernels share with Python and C. Addresses are integers, and 0 means none."""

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
BATCH = 192
"""Tokens in a step of prefill."""
DEFAULT_CONTEXT = 8192
RECENT = 64
"""Drawn tokens that the repeat penalty remembers."""
KEY_BASE = 0x100000001B3


class Kind(IntEnum):
    EMBED = 0
    PREPARE = 1
    MULTIPLY = 2
    PREPARE_AND_MULTIPLY = 3
    TURN = 4
    ATTEND_CHUNKS = 5
    MERGE = 6
    ATTEND_TOKENS = 7
    ADD_NORMED = 8


class Status(IntEnum):
    """What an entry point returns. The C API has the same codes."""

    OK = 0
    ARGUMENT = 1
    IO = 2
    DAMAGED = 3
    VERSION = 4
    MEMORY = 5
    CONTEXT_FULL = 6
    NOT_FINITE = 7


def _record(integers: str, floats: str = "") -> np.dtype:
    return np.dtype([(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()])


# Strides of float buffers count floats; strides of prepared rows and of the cache count bytes.
INPUT = _record("source stride width gain normed centred activation hartley floats rows row_stride", "epsilon")
"""`activation` counts from 1 through ACTIVATIONS. A gate's `source` is followed in each row by what it multiplies."""
PRODUCT = _record("input format codes scales bias tiles steps tile_bytes twice_zero out out_stride accumulate turn")
EMBEDDING = _record("ids bands positions width gain hartley out stride engine turns")
ATTENTION = _record(
    "source stride heads kv_heads cache_heads head_dim width pairs mix blend query_norm key_norm window turns "
    "queries queries_stride cache chunk_stride item_bytes partials out out_stride out_width",
    "epsilon",
)
TASK = _record("kind spec count part parts upcoming")
"""Part `part` of a stage's `parts`, over `count` records at `spec`. `upcoming` is memory worth fetching after it."""
STEP = _record("tasks count tokens position scratch scratch_bytes private")
"""Each thread has `scratch_bytes`. Kernels use the start; from `private` on, it lasts for a whole task."""

# A team's shared memory: the scheduler's counters, then the step.
STEP_AT, TEAM_BYTES = 128, 256

ENTRY = _record("key address size unread")
"""A file's tensor or metadata value, in a directory sorted by key. A tensor that nothing reads makes a file damaged."""
ENGINE = _record(
    # The host fills these. allocate(owner, bytes) gives zeroed pages that last as long as the engine, or 0.
    "directory entries allocate owner threads context "
    # These are for the host to read.
    "vocab max_positions kv_bytes_per_token team logits pending "
    "hidden intermediate heads kv_heads head_dim blocks activation centred learned_positions head_norms post_norms "
    "windows cache_heads frequencies long_frequencies local_frequencies long_threshold "
    "arena arena_left rotations quantized work_bytes private_bytes single batch history stop wanted out is_long",
    "norm_epsilon attention_scale amplitude head_norm_epsilon",
)
PLAN = _record(
    "engine tokens tasks count capacity body products product_count buffers attention ids hidden logits logits_stride"
)
"""Tasks for steps of at most `tokens`. The first `body` take `ids` to `hidden`, and the rest take that to `logits`."""
SAMPLER = _record("top_k vocab memory drawn token", "temperature top_p repeat_penalty uniform")
"""`memory` is SAMPLER_BYTES × (vocab + RECENT) zeros at first, and `uniform` is a fresh random number below 1."""
SAMPLER_BYTES = 12


def key_of(name: bytes) -> int:
    """A polynomial hash, so that the key of a name follows from the keys of its parts. It wraps as an int64."""
    key = 0
    for byte in name:
        key = (key * KEY_BASE + byte) & (1 << 64) - 1
    return key - (key >> 63 << 64)
