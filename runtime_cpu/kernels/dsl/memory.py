"""Raw memory in kernels: typed pointers, records, vector loads and stores, and atomic counters."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import typeof_impl

from runtime_cpu.kernels.dsl.compiler import define, routine
from runtime_cpu.kernels.dsl.layout import RecordType
from runtime_cpu.kernels.dsl.vector import I8, I32, I64, Vec, Vector, call, primitive, typed_primitive

type Ptr = Any

define(
    operator.add,
    lambda base, step: base if isinstance(base, types.CPointer) and isinstance(step, types.Integer) else None,
    lambda _context, builder, _signature, values: builder.gep(values[0], [values[1]]),
    types.CPointer,
    types.Integer,
)


def _reinterpret(context: Any, builder: ir.IRBuilder, signature: Any, address: ir.Value, *_: Any) -> ir.Value:
    change = builder.inttoptr if address.type == I64 else builder.bitcast
    return change(address, context.get_value_type(signature.return_type))


pointer = typed_primitive(lambda _, element: types.CPointer(element.instance_type))(lambda *args: _reinterpret(*args))
"""pointer(address, np.float32). Adding to a pointer moves it by whole elements."""

pointer_like = typed_primitive(lambda _, example: types.CPointer(example))(lambda *args: _reinterpret(*args))
"""pointer_like(address, vector) indexes aligned vectors of that type."""

typeof_impl.register(RecordType, lambda layout, _context: types.DType(from_dtype(layout.dtype)))


@typed_primitive(lambda _address, layout, *_index: layout.dtype)
def record(context: Any, builder: ir.IRBuilder, signature: Any, address: ir.Value, _layout: Any, *index: Any) -> Any:
    """record(address, Task) has that class's fields as attributes. record(address, Task, i) is the i-th of an array."""
    return builder.gep(_reinterpret(context, builder, signature, address), index or [I64(0)])


@typed_primitive(lambda _layout: types.int64)
def size_of(_context: Any, _builder: ir.IRBuilder, signature: Any, _layout: Any) -> ir.Value:
    """The bytes of a class of record."""
    return I64(signature.args[0].dtype.size)


@primitive(types.int64)
def address_of(builder: ir.IRBuilder, record_or_pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(record_or_pointer, I64)


@typed_primitive(lambda example: types.CPointer(example))
def registers(_context: Any, builder: ir.IRBuilder, _signature: Any, example: ir.Value) -> ir.Value:
    """Room for 32 vectors like this one. Indexed only in loops of fixed length, they never reach memory."""
    return builder.gep(cgutils.alloca_once(builder, ir.ArrayType(example.type, 32)), [I32(0), I32(0)])


def integer_table(entries: Sequence[int]) -> Callable[[int], int]:
    """A primitive that looks up an index in these constants."""

    @primitive(types.int64)
    def look_up(builder: ir.IRBuilder, index: ir.Value) -> ir.Value:
        table = cgutils.global_constant(builder, "table", ir.ArrayType(I64, len(entries))(list(entries)), "private")
        return builder.load(builder.gep(table, [I32(0), index]))

    return look_up


def loader(lanes: int) -> Callable[[Ptr], Vec]:
    """A primitive that reads this many elements, at any alignment."""
    return typed_primitive(lambda source: Vector(source.dtype, lanes))(
        lambda context, builder, signature, source: builder.load(
            builder.bitcast(source, context.get_value_type(signature.return_type).as_pointer()), align=1
        )
    )


@primitive(types.none)
def store(builder: ir.IRBuilder, target: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(target, value.type.as_pointer()), align=1)


@primitive(types.none)
def prefetch(builder: ir.IRBuilder, source: ir.Value, bytes_ahead: ir.Value) -> None:
    """Only a hint: the address need not exist."""
    address = builder.gep(builder.bitcast(source, I8.as_pointer()), [bytes_ahead])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@primitive(types.none)
def forget_memory(builder: ir.IRBuilder) -> None:
    """No instruction, but LLVM loads again whatever it stored before, and so keeps no copy in a register."""
    builder.fence("seq_cst", "singlethread")


@primitive(types.int64)
def atomic_read(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.none)
def atomic_write(builder: ir.IRBuilder, counter: ir.Value, value: ir.Value) -> None:
    builder.atomic_rmw("xchg", counter, value, "acq_rel")


@primitive(types.int64)
def atomic_add(builder: ir.IRBuilder, counter: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the value before."""
    return builder.atomic_rmw("add", counter, value, "acq_rel")


@primitive(types.none)
def yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@primitive(types.int64)
def call_host(builder: ir.IRBuilder, function: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
    """Call a C function of two 64-bit integers, given its address."""
    return builder.call(builder.inttoptr(function, ir.FunctionType(I64, [I64, I64]).as_pointer()), [first, second])


_load_line = loader(64)


@routine
def copy(target: int, source: int, size: int) -> None:
    """A multiple of four bytes, front to back."""
    for i in range(0, size - 63, 64):
        store(pointer(target + i, np.uint8), _load_line(pointer(source + i, np.uint8)))
    for i in range(size >> 6 << 4, size >> 2):
        pointer(target, np.int32)[i] = pointer(source, np.int32)[i]
