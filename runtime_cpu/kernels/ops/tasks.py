"""What each kind of task does. A task is one thread's share of a stage."""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, switch
from runtime_cpu.kernels.dsl.memory import Record, pointer, prefetch, record, store
from runtime_cpu.kernels.ops.attention import attend, first_seen, merge, turn
from runtime_cpu.kernels.ops.embed import embed
from runtime_cpu.kernels.ops.floats import LANES, floats, load
from runtime_cpu.kernels.ops.prepare import add_normed, prepare
from runtime_cpu.kernels.ops.product import AHEAD, multiply
from runtime_cpu.kernels.records import ATTENTION, CHUNK, EMBEDDING, INPUT, PRODUCT, Kind

_INPUT_BYTES, _PRODUCT_BYTES = INPUT.itemsize, PRODUCT.itemsize


@kernel
def _share(task: Record, count: int) -> range:
    return range(count * task.part // task.parts, count * (task.part + 1) // task.parts)


def _embed(task: Record, step: Record, scratch: int) -> None:
    for token in _share(task, step.tokens):
        embed(record(task.spec, EMBEDDING), token, step.position + token, scratch)


def _prepare(task: Record, step: Record, scratch: int) -> None:
    for token in _share(task, step.tokens):
        for index in range(task.count):
            spec = record(task.spec + index * _INPUT_BYTES, INPUT)
            prepare(spec, token, spec.rows + token * spec.row_stride, scratch)


def _multiply(task: Record, step: Record, scratch: int) -> None:
    for index in range(task.count):
        product = record(task.spec + index * _PRODUCT_BYTES, PRODUCT)
        spec = record(product.input, INPUT)
        multiply(product.format, product, spec.rows, spec.row_stride, step.tokens, scratch)


def _prepare_and_multiply(task: Record, step: Record, scratch: int) -> None:
    """For one token, each thread prepares its own copy of the input sooner than wait for another to."""
    row, ready = scratch + step.private, 0
    for index in range(task.count):
        product = record(task.spec + index * _PRODUCT_BYTES, PRODUCT)
        for ahead in range(0, AHEAD, 64):  # the product itself fetches only what lies further on
            prefetch(pointer(product.codes, np.uint8), ahead)
        if product.input != ready:
            ready = product.input
            prepare(record(ready, INPUT), 0, row, scratch)
        multiply(product.format, product, row, 0, 1, scratch)


def _turn(task: Record, step: Record, scratch: int) -> None:
    for token in _share(task, step.tokens):
        turn(record(task.spec, ATTENTION), token, step.position + token, scratch)


def _attend_chunks(task: Record, step: Record, scratch: int) -> None:
    """One token's attention is shared out by chunks."""
    spec = record(task.spec, ATTENTION)
    first = first_seen(spec, step.position + 1) // CHUNK
    chunks = step.position // CHUNK + 1 - first
    for item in _share(task, spec.cache_heads * chunks):
        attend(spec, 0, step.position + 1, item // chunks, first + item % chunks, spec.partials, scratch)


def _merge(task: Record, step: Record, _scratch: int) -> None:
    spec = record(task.spec, ATTENTION)
    for head in _share(task, spec.heads):
        merge(spec, 0, step.position + 1, head, spec.partials)


def _attend_tokens(task: Record, step: Record, scratch: int) -> None:
    """A batch's attention is shared out by tokens, in turn, since later tokens cost more."""
    spec, partials = record(task.spec, ATTENTION), scratch + step.private
    group = spec.heads // spec.cache_heads
    for head in range(spec.cache_heads):
        for token in range(task.part, step.tokens, task.parts):
            position = step.position + token
            for chunk in range(first_seen(spec, position + 1) // CHUNK, position // CHUNK + 1):
                attend(spec, token, position + 1, head, chunk, partials, scratch)
            for query in range(head * group, (head + 1) * group):
                merge(spec, token, position + 1, query, partials)


def _add_normed(task: Record, step: Record, _scratch: int) -> None:
    for token in _share(task, step.tokens):
        add_normed(record(task.spec, INPUT), token)


def read(address: int, size: int) -> None:
    """Only read memory, to measure the bandwidth that bounds decoding. Overwrites its first line."""
    total, lines = floats(0), pointer(address, np.float32)
    for i in range(0, size >> 2, LANES):
        prefetch(lines + i, AHEAD)
        total += load(lines + i)
    store(lines, total)


_TASKS = {
    Kind.EMBED: _embed,
    Kind.PREPARE: _prepare,
    Kind.MULTIPLY: _multiply,
    Kind.PREPARE_AND_MULTIPLY: _prepare_and_multiply,
    Kind.TURN: _turn,
    Kind.ATTEND_CHUNKS: _attend_chunks,
    Kind.MERGE: _merge,
    Kind.ATTEND_TOKENS: _attend_tokens,
    Kind.ADD_NORMED: _add_normed,
}
perform = switch([_TASKS[kind] for kind in Kind])
