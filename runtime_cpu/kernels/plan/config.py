"""Read a file's metadata into the engine."""

from collections import namedtuple
from typing import Any

import numpy as np

from quant.formats import STEP_COLUMNS, TILE_ROWS
from runtime_cpu.io.gguf_schema import BLOCKS_KEY, CACHE_HEADS_KEY, CONFIG_KEYS, FORMAT_VERSION, VERSION_KEY
from runtime_cpu.ir.config import ACTIVATIONS
from runtime_cpu.ir.validation import MAX_BLOCKS, MAX_CONSTANT, MAX_CONTEXT, MAX_HEAD_DIM, MAX_VOCAB, MAX_WIDTH
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import pointer
from runtime_cpu.kernels.plan.directory import find, integer_at, optional, required
from runtime_cpu.kernels.plan.names import extend
from runtime_cpu.kernels.records import KEY_BASE, Activation, Engine, Status, key_of

_NAMES = {**CONFIG_KEYS, "version": VERSION_KEY, "blocks": BLOCKS_KEY, "cache_heads": CACHE_HEADS_KEY}
_KEYS: Any = namedtuple("_KEYS", _NAMES)._make(key_of(name.encode()) for name in _NAMES.values())  # type: ignore[attr-defined]
_ACTIVATIONS = tuple((key_of(name.encode()), Activation[name.upper()].value) for name in ACTIVATIONS)
_REQUIRED = -1.0  # in place of a default


@fallible
def _count(engine: Engine, key: int, unit: int, limit: int) -> int:
    """A positive multiple of `unit`, up to `limit`."""
    value = integer_at(required(engine, key, 8), 0)
    ensure(0 < value <= limit and value % unit == 0, Status.DAMAGED)
    return value


@fallible
def _flag(engine: Engine, key: int) -> bool:
    address = optional(engine, key, 1)
    return address != 0 and pointer(address, np.uint8)[0] != 0


@fallible
def _reals(engine: Engine, key: int, count: int) -> int:
    address = optional(engine, key, 8 * count)
    for index in range(count if address else 0):
        ensure(0 <= pointer(address, np.float64)[index] <= MAX_CONSTANT, Status.DAMAGED)
    return address


@fallible
def _real(engine: Engine, key: int, default: float) -> float:
    address = _reals(engine, key, 1)
    ensure(address != 0 or default != _REQUIRED, Status.DAMAGED)
    return pointer(address, np.float64)[0] if address else default


@fallible
def _activation(engine: Engine) -> int:
    address, size = find(engine, _KEYS.activation)
    if not address:
        return Activation.SILU.value
    key = 0
    for index in range(size):
        key = extend(key, KEY_BASE, np.int64(pointer(address, np.uint8)[index]))
    activation = Activation.NONE.value
    for known_key, known in _ACTIVATIONS:
        if key == known_key:
            activation = known
    ensure(activation != Activation.NONE, Status.DAMAGED)
    return activation


@fallible
def read_config(engine: Engine) -> None:
    ensure(0 < integer_at(required(engine, _KEYS.version, 8), 0) <= FORMAT_VERSION, Status.VERSION)
    engine.blocks = _count(engine, _KEYS.blocks, 1, MAX_BLOCKS)
    engine.hidden = _count(engine, _KEYS.hidden, STEP_COLUMNS, MAX_WIDTH)
    engine.intermediate = _count(engine, _KEYS.intermediate, STEP_COLUMNS, MAX_WIDTH)
    engine.head_dim = _count(engine, _KEYS.head_dim, TILE_ROWS, MAX_HEAD_DIM)
    engine.kv_heads = _count(engine, _KEYS.kv_heads, 1, MAX_WIDTH)
    engine.heads = _count(engine, _KEYS.heads, engine.kv_heads, MAX_WIDTH // engine.head_dim)
    engine.vocab = _count(engine, _KEYS.vocab, 1, MAX_VOCAB)
    engine.max_positions = _count(engine, _KEYS.max_positions, 1, MAX_CONTEXT)
    engine.activation = _activation(engine)
    engine.centred = _flag(engine, _KEYS.centred)
    engine.head_norms = _flag(engine, _KEYS.head_norms)
    engine.post_norms = _flag(engine, _KEYS.post_norms)
    engine.learned_positions = _flag(engine, _KEYS.learned_positions)
    engine.norm_epsilon = _real(engine, _KEYS.norm_epsilon, _REQUIRED)
    engine.attention_scale = _real(engine, _KEYS.attention_scale, _REQUIRED)
    engine.amplitude = _real(engine, _KEYS.amplitude, 1.0)
    engine.head_norm_epsilon = _real(engine, _KEYS.head_norm_epsilon, 0.0)
    engine.windows = optional(engine, _KEYS.windows, 8 * engine.blocks)
    engine.cache_heads = required(engine, _KEYS.cache_heads, 8 * engine.blocks)
    engine.frequencies = _reals(engine, _KEYS.frequencies, engine.head_dim >> 1)
    engine.local_frequencies = _reals(engine, _KEYS.local_frequencies, engine.head_dim >> 1)
    engine.long_frequencies = _reals(engine, _KEYS.long_frequencies, engine.head_dim >> 1)
    threshold = optional(engine, _KEYS.long_threshold, 8)
    engine.long_threshold = integer_at(threshold, 0) if threshold else 0
    ensure(engine.frequencies != 0 and (engine.long_threshold == 0 or engine.long_frequencies != 0), Status.DAMAGED)
