"""The float matrix product behind 16-bit weights, attention and rotations.

out[t, 16v : 16v + 16] = Σₖ a[t, k] × b[k, v], where b[k, v] is a vector of 16, summed in the order of k.
"""

from collections.abc import Callable

from runtime_cpu.kernels.dsl.compiler import kernel, routine, switch
from runtime_cpu.kernels.dsl.memory import Ptr, prefetch, registers, store
from runtime_cpu.kernels.dsl.vector import multiply_add
from runtime_cpu.kernels.isa import chosen
from runtime_cpu.kernels.ops.floats import LANES, floats, load, load_halves, smaller

MAX_ROWS = min(6, chosen.FLOAT_SUMS)
MAX_VECTORS = 4
SUMS = chosen.FLOAT_SUMS


def _block(read: Callable, rows: int, vectors: int) -> Callable[..., None]:
    def block(a: Ptr, b: Ptr, out: Ptr, depth: int, strides: tuple, ahead: int) -> None:
        a_row, b_step, b_vector, out_row = strides
        sums, column = registers(floats(0)), registers(floats(0))
        for i in range(rows * vectors):
            sums[i] = floats(0)
        for k in range(depth):
            for v in range(vectors):
                prefetch(b + (k * b_step + v * b_vector), ahead)
                column[v] = read(b + (k * b_step + v * b_vector))
            for t in range(rows):
                for v in range(vectors):
                    sums[t * vectors + v] = multiply_add(column[v], a[t * a_row + k], sums[t * vectors + v])
        for t in range(rows):
            for v in range(vectors):
                store(out + (t * out_row + v * LANES), sums[t * vectors + v])

    return block


@kernel
def _even_share(count: int, most: int) -> int:
    """The size of the first of the fewest equal parts no larger than `most`."""
    parts = (count + most - 1) // most
    return (count + parts - 1) // parts


def _product(read: Callable) -> Callable[..., None]:
    shapes = [(t, min(v, SUMS // t)) for t in range(1, MAX_ROWS + 1) for v in range(1, MAX_VECTORS + 1)]
    blocks = {shape: _block(read, *shape) for shape in shapes}
    run_block = switch([blocks[shape] for shape in shapes])

    @routine
    def product(a: Ptr, b: Ptr, out: Ptr, shape: tuple, strides: tuple, ahead: int) -> None:
        """`shape` is rows of a, depth, and vectors of b. `strides` are, in elements, from row to row of a, from k to
        k and from vector to vector of b, and from row to row of out. Memory `ahead` bytes past b is fetched early."""
        rows, depth, vectors = shape
        a_row, _, b_vector, out_row = strides
        height = _even_share(rows, MAX_ROWS)
        width = _even_share(vectors, smaller(MAX_VECTORS, SUMS // height))
        for v in range(0, vectors, width):
            for t in range(0, rows, height):
                index = (smaller(height, rows - t) - 1) * MAX_VECTORS + smaller(width, vectors - v) - 1
                run_block(
                    index, a + t * a_row, b + v * b_vector, out + (t * out_row + v * LANES), depth, strides, ahead
                )

    return product


times_floats = _product(load)
times_halves = _product(load_halves)
