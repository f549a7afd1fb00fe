"""A quantized matrix times one token, as in decoding. Each step is unpacked in registers and used at once."""

from collections.abc import Callable
from functools import cache

import numpy as np

from runtime_cpu.kernels.dsl.compiler import kernel
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, pointer_like, prefetch, registers, store
from runtime_cpu.kernels.formats.base import LINE, PARTS, PLANES, STASH_VECTORS, WIDTH, Unpacker, byte_vector
from runtime_cpu.kernels.isa import isa
from runtime_cpu.kernels.isa.common import DotProduct
from runtime_cpu.kernels.ops.activations import HEADER_BYTES
from runtime_cpu.kernels.ops.epilogue import dequantize_outputs
from runtime_cpu.kernels.ops.floats import smaller
from runtime_cpu.kernels.ops.tiles import PREFETCH_BYTES, int32_vector
from runtime_cpu.kernels.records import Matmul

_CHAINS = 4 if PARTS == 1 else 1  # independent sums for each part, to hide the dot product's latency
_PARTS_AT_ONCE = 2 if PARTS == 2 else 1  # their chains interleave, and share each broadcast of the activations
_LAG = 2  # steps between an unpacker's `begin` and its `finish`
_RING = 4  # steps whose stashes have room: a power of two above the lag


@kernel
def _stash(scratch: int, step: int, part: int) -> Ptr:
    ring = pointer_like(scratch + LINE, byte_vector(0))
    return ring + ((step & _RING - 1) * PARTS + part) * STASH_VECTORS


@cache
def _plane_adder(dot_product: DotProduct, parts: int) -> Callable[[Ptr, Ptr, Ptr], None]:
    begin, add, end, run = dot_product

    @kernel
    def add_planes(sums: Ptr, planes: Ptr, x: Ptr) -> None:
        """Add a step's planes[parts, PLANES] times their activations to sums[parts, _CHAINS]."""
        partials = registers(begin(int32_vector(0)))
        for first_plane in range(0, PLANES, run):
            for i in range(parts * _CHAINS):
                partials[i] = begin(sums[i])
            for later in range(run):
                plane = first_plane + later
                activations = isa.broadcast_word(x, plane)
                for part in range(parts):
                    i = part * _CHAINS + plane % _CHAINS
                    partials[i] = add(partials[i], planes[part * PLANES + plane], activations)
            for i in range(parts * _CHAINS):
                sums[i] = end(sums[i], partials[i])

    return add_planes


def _by_steps(unpacker: Unpacker) -> Callable[..., None]:
    """One pass over the codes."""
    begin_unpacking, finish_unpacking = unpacker.begin, unpacker.finish
    add_planes = _plane_adder(isa.dot_product(unpacker.largest_level), _PARTS_AT_ONCE)
    step_bytes = unpacker.format.step_bytes

    @kernel
    def begin_step(codes: Ptr, step: int, last_step: int, scratch: int) -> None:
        for part in range(PARTS):
            begin_unpacking(codes + smaller(step, last_step) * step_bytes, part, _stash(scratch, step, part))

    def matvec(matmul: Matmul, row: int, scratch: int) -> None:
        x = pointer(row + HEADER_BYTES, np.int32)  # [steps, planes] words of four activations
        codes = pointer(matmul.codes, np.uint8)
        tile_sums = pointer(scratch, np.int32)
        planes = registers(byte_vector(0))
        sums = registers(int32_vector(0))  # [PARTS, _CHAINS]
        steps = matmul.steps
        last_step = matmul.tiles * steps - 1
        done = 0  # steps, over all tiles
        for step in range(_LAG):
            begin_step(codes, step, last_step, scratch)
        for tile in range(matmul.tiles):
            for i in range(PARTS * _CHAINS):
                sums[i] = int32_vector(0)
            for step in range(steps):
                step_codes = codes + done * step_bytes
                for line in range(0, step_bytes, LINE):
                    prefetch(step_codes, PREFETCH_BYTES + line)
                begin_step(codes, done + _LAG, last_step, scratch)
                for first_part in range(0, PARTS, _PARTS_AT_ONCE):
                    for slot in range(_PARTS_AT_ONCE):
                        part = first_part + slot
                        finish_unpacking(step_codes, part, _stash(scratch, done, part), planes + slot * PLANES)
                    add_planes(sums + first_part * _CHAINS, planes, x + step * PLANES)
                done += 1
            for part in range(PARTS):
                total = sums[part * _CHAINS]
                for chain in range(1, _CHAINS):
                    total += sums[part * _CHAINS + chain]
                store(tile_sums + part * WIDTH // 4, total)
            dequantize_outputs(matmul, tile, 0, tile_sums, row)

    return matvec


def _by_parts(unpacker: Unpacker) -> Callable[..., None]:
    """A pass over the tile for each part of its lines, so that only one sum takes a register."""
    unpack = unpacker.at_once()
    add_planes = _plane_adder(isa.dot_product(unpacker.largest_level), parts=1)
    step_bytes = unpacker.format.step_bytes

    def matvec(matmul: Matmul, row: int, scratch: int) -> None:
        x = pointer(row + HEADER_BYTES, np.int32)  # [steps, planes] words of four activations
        tile_sums = pointer(scratch, np.int32)
        planes = registers(byte_vector(0))
        sums = registers(int32_vector(0))
        steps = matmul.steps
        tile_bytes = steps * step_bytes
        for tile in range(matmul.tiles):
            codes = pointer(matmul.codes + tile * tile_bytes, np.uint8)
            for part in range(PARTS):
                sums[0] = int32_vector(0)
                for step in range(steps):
                    step_codes = codes + step * step_bytes
                    prefetch(step_codes, tile_bytes + part * LINE % step_bytes)  # each pass takes another line
                    unpack(step_codes, part, planes)
                    add_planes(sums, planes, x + step * PLANES)
                store(tile_sums + part * WIDTH // 4, sums[0])
            dequantize_outputs(matmul, tile, 0, tile_sums, row)

    return matvec


def quantized_matvec(unpacker: Unpacker) -> Callable[..., None]:
    """A routine of (matmul, the token's row, scratch)."""
    matvec = _by_parts(unpacker) if unpacker.fills_registers and PARTS > 1 else _by_steps(unpacker)
    # benchmarks/loops.py finds the loop by this name.
    matvec.__qualname__ = f"matvec_{unpacker.format.name.replace('.', '_')}_loop"
    return matvec
