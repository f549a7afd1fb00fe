"""What each kind of task does. A task is one thread's share of a stage."""

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel, routine, switch
from runtime_cpu.kernels.dsl.memory import pointer, prefetch, record
from runtime_cpu.kernels.formats.base import LINE
from runtime_cpu.kernels.ops.activations import add_normed, transform, write_row
from runtime_cpu.kernels.ops.attention import attend_chunk, merge_chunks, window_start
from runtime_cpu.kernels.ops.embedding import embed
from runtime_cpu.kernels.ops.kv_cache import rope_and_cache
from runtime_cpu.kernels.ops.matmul import multiply
from runtime_cpu.kernels.ops.permutation import scatter
from runtime_cpu.kernels.ops.tiles import PREFETCH_BYTES
from runtime_cpu.kernels.records import (
    CHUNK,
    Attention,
    Embedding,
    Input,
    Matmul,
    PostNorm,
    Scatter,
    Step,
    Task,
    TaskKind,
)


@kernel
def _share(task: Task, count: int) -> range:
    """This task's run of the stage's `count` items."""
    return range(count * task.part // task.parts, count * (task.part + 1) // task.parts)


@routine
def _prefetch_start(codes: int) -> None:
    """A product itself fetches only what lies further on."""
    for ahead in range(0, PREFETCH_BYTES, LINE):
        prefetch(pointer(codes, np.uint8), ahead)


def _embed(task: Task, step: Step, scratch: int) -> None:
    for token in _share(task, step.tokens):
        embed(record(task.operands, Embedding), token, step.position + token, scratch + step.private, scratch)


def _prepare(task: Task, step: Step, scratch: int) -> None:
    """Write the tokens' rows for each `Input`. Neighbours with one source share its transform."""
    if step.tokens == 1 and task.upcoming:
        _prefetch_start(task.upcoming)
    for token in _share(task, step.tokens):
        source = values = 0
        for index in range(task.count):
            spec = record(task.operands, Input, index)
            if spec.source != source:
                source = spec.source
                values = transform(spec, token, scratch + step.private, scratch)
            write_row(spec, token, values, spec.rows + token * spec.row_stride, scratch)


def _matmul(task: Task, step: Step, scratch: int) -> None:
    for index in range(task.count):
        matmul = record(task.operands, Matmul, index)
        spec = record(matmul.input, Input)
        multiply(matmul, spec.rows, spec.row_stride, step.tokens, scratch)


def _prepare_and_matvec(task: Task, step: Step, scratch: int) -> None:
    """For one token, each thread prepares its own copy of the input sooner than wait for another to."""
    private = scratch + step.private  # the transformed floats, then the row
    source = values = prepared = 0
    for index in range(task.count):
        matmul = record(task.operands, Matmul, index)
        _prefetch_start(matmul.codes)
        spec = record(matmul.input, Input)
        row = private + 4 * spec.width
        if spec.source != source:
            source = spec.source
            values = transform(spec, 0, private, scratch)
        if matmul.input != prepared:
            prepared = matmul.input
            write_row(spec, 0, values, row, scratch)
        multiply(matmul, row, 0, 1, scratch)


def _rope_and_cache(task: Task, step: Step, scratch: int) -> None:
    for token in _share(task, step.tokens):
        rope_and_cache(record(task.operands, Attention), token, step.position + token, scratch)


def _attend_chunks(task: Task, step: Step, scratch: int) -> None:
    """One token's attention is shared out by chunks of the cache."""
    spec = record(task.operands, Attention)
    length = step.position + 1
    first_chunk = window_start(spec, length) // CHUNK
    chunks = step.position // CHUNK + 1 - first_chunk
    for item in _share(task, spec.cache_heads * chunks):
        attend_chunk(spec, 0, length, item // chunks, first_chunk + item % chunks, spec.partials, scratch)


def _merge_chunks(task: Task, step: Step, _scratch: int) -> None:
    spec = record(task.operands, Attention)
    for head in _share(task, spec.heads):
        merge_chunks(spec, 0, step.position + 1, head, spec.partials)


def _attend_tokens(task: Task, step: Step, scratch: int) -> None:
    """A batch's attention is shared out by tokens, round robin, since later tokens cost more."""
    spec = record(task.operands, Attention)
    partials = scratch + step.private
    group = spec.heads // spec.cache_heads
    for cache_head in range(spec.cache_heads):
        for token in range(task.part, step.tokens, task.parts):
            length = step.position + token + 1
            for chunk in range(window_start(spec, length) // CHUNK, (length + CHUNK - 1) // CHUNK):
                attend_chunk(spec, token, length, cache_head, chunk, partials, scratch)
            for head in range(cache_head * group, (cache_head + 1) * group):
                merge_chunks(spec, token, length, head, partials)


def _add_normed(task: Task, step: Step, _scratch: int) -> None:
    for token in _share(task, step.tokens):
        add_normed(record(task.operands, PostNorm), token)


def _scatter(task: Task, step: Step, scratch: int) -> None:
    for token in _share(task, step.tokens):
        address = task.operands
        while address:
            spec = record(address, Scatter)
            scatter(spec, token, scratch)
            address = spec.following


_TASKS = {
    TaskKind.EMBED: _embed,
    TaskKind.PREPARE: _prepare,
    TaskKind.MATMUL: _matmul,
    TaskKind.PREPARE_AND_MATVEC: _prepare_and_matvec,
    TaskKind.ROPE_AND_CACHE: _rope_and_cache,
    TaskKind.ATTEND_CHUNKS: _attend_chunks,
    TaskKind.MERGE_CHUNKS: _merge_chunks,
    TaskKind.ATTEND_TOKENS: _attend_tokens,
    TaskKind.ADD_NORMED: _add_normed,
    TaskKind.SCATTER: _scatter,
}
perform = switch([_TASKS[kind] for kind in TaskKind])
"""perform(task.kind, task, step, the thread's scratch)"""
