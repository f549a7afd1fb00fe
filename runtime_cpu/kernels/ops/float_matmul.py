"""The float matrix product behind 16-bit weights, attention and rotations.

    out[row, vector] = Σₖ a[row, k] × b[k, vector]

Each b[k, vector] and out[row, vector] is 16 floats. Sums run in the order of k.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from runtime_cpu.kernels.dsl.compiler import kernel, routine, switch
from runtime_cpu.kernels.dsl.memory import Ptr, prefetch, registers, store
from runtime_cpu.kernels.dsl.vector import Vec, multiply_add
from runtime_cpu.kernels.formats.float16 import load_halves
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.ops.floats import LANES, floats, load, smaller

_MAX_SUMS = isa.FLOAT_SUMS
_MAX_ROWS = min(6, _MAX_SUMS)
_MAX_VECTORS = 4


class Shape(NamedTuple):
    rows: int
    depth: int
    vectors: int


class Strides(NamedTuple):
    """In elements."""

    a_row: int
    b_depth: int
    b_vector: int
    out_row: int


@cache
def _block(load_b: Callable[[Ptr], Vec], rows: int, vectors: int) -> Callable[..., None]:
    """The product for a block of `out` that fits in registers."""

    def block(a: Ptr, b: Ptr, out: Ptr, depth: int, strides: Strides, prefetch_bytes: int) -> None:
        sums = registers(floats(0))  # [rows, vectors]
        b_k = registers(floats(0))  # [vectors]
        for i in range(rows * vectors):
            sums[i] = floats(0)
        for k in range(depth):
            for vector in range(vectors):
                source = b + (k * strides.b_depth + vector * strides.b_vector)
                prefetch(source, prefetch_bytes)
                b_k[vector] = load_b(source)
            for row in range(rows):
                for vector in range(vectors):
                    i = row * vectors + vector
                    sums[i] = multiply_add(b_k[vector], a[row * strides.a_row + k], sums[i])
        for row in range(rows):
            for vector in range(vectors):
                store(out + (row * strides.out_row + vector * LANES), sums[row * vectors + vector])

    return block


@kernel
def _even_share(count: int, most: int) -> int:
    """The size of the first of the fewest equal parts no larger than `most`."""
    parts = (count + most - 1) // most
    return (count + parts - 1) // parts


@cache
def float_matmul(load_b: Callable[[Ptr], Vec]) -> Callable[..., None]:
    """The product for a b that this kernel loads."""
    run_block = switch(
        [
            _block(load_b, rows, vectors) if rows * vectors <= _MAX_SUMS else None
            for rows in range(1, _MAX_ROWS + 1)
            for vectors in range(1, _MAX_VECTORS + 1)
        ]
    )

    @routine
    def matmul(a: Ptr, b: Ptr, out: Ptr, shape: Shape, strides: Strides, prefetch_bytes: int) -> None:
        """Prefetches what lies `prefetch_bytes` past each vector of b."""
        block_rows = _even_share(shape.rows, _MAX_ROWS)
        block_vectors = _even_share(shape.vectors, smaller(_MAX_VECTORS, _MAX_SUMS // block_rows))
        for vector in range(0, shape.vectors, block_vectors):
            vectors = smaller(block_vectors, shape.vectors - vector)
            for row in range(0, shape.rows, block_rows):
                rows = smaller(block_rows, shape.rows - row)
                case = (rows - 1) * _MAX_VECTORS + vectors - 1
                a_block = a + row * strides.a_row
                b_block = b + vector * strides.b_vector
                out_block = out + (row * strides.out_row + vector * LANES)
                run_block(case, a_block, b_block, out_block, shape.depth, strides, prefetch_bytes)

    return matmul


matmul_float32 = float_matmul(load)
matmul_float16 = float_matmul(load_halves)
