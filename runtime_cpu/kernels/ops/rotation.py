"""The rotation Hartley(odd) ⊗ Hadamard(2ᵏ) of `quant.formats.rotation`, for a width of odd × 2ᵏ with k ≥ 5."""

import numpy as np
from numba import types

from runtime_cpu.kernels.dsl.compiler import kernel, routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, store
from runtime_cpu.kernels.dsl.vector import Vec, constant, multiply_add
from runtime_cpu.kernels.ops.float_matmul import Shape, Strides, matmul_float32
from runtime_cpu.kernels.ops.floats import LANES, load, swap1, swap2, swap4, swap8

_sign1, _sign2, _sign4, _sign8 = (
    constant(types.float32, [-1 if index & distance else 1 for index in range(LANES)]) for distance in (1, 2, 4, 8)
)


@kernel
def _hadamard16(v: Vec) -> Vec:
    v = multiply_add(v, _sign1(), swap1(v))
    v = multiply_add(v, _sign2(), swap2(v))
    v = multiply_add(v, _sign4(), swap4(v))
    return multiply_add(v, _sign8(), swap8(v))


@routine
def rotate(x: Ptr, out: Ptr, width: int, hartley: int) -> None:
    """Overwrites x. `hartley` is float32 [odd, odd], and includes the normalization of the Hadamard transform."""
    power = width & -width
    for i in range(0, width, 2 * LANES):
        a = _hadamard16(load(x + i))
        b = _hadamard16(load(x + (i + LANES)))
        store(x + i, a + b)
        store(x + (i + LANES), a - b)
    span = 2 * LANES
    while span < power:
        for butterfly in range(0, width >> 1, LANES):
            i = butterfly + (butterfly & -span)
            a = load(x + i)
            b = load(x + (i + span))
            store(x + i, a + b)
            store(x + (i + span), a - b)
        span *= 2
    odd = width // power
    shape = Shape(rows=odd, depth=odd, vectors=power // LANES)
    strides = Strides(a_row=odd, b_depth=power, b_vector=LANES, out_row=power)
    matmul_float32(pointer(hartley, np.float32), x, out, shape, strides, 0)
