"""Vectors in kernels: the type, its operators, and the primitives that every instruction set shares.

Operators work lane by lane, and a scalar operand is repeated across the lanes. Integer arithmetic wraps.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from runtime_cpu.kernels.dsl.compiler import define

type Vec = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()


class Vector(types.Type):
    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(f"{element}x{lanes}")

    def as_(self, element: types.Type) -> Vector:
        """The same bits, as another element type."""
        return Vector(element, self.lanes * self.element.bitwidth // element.bitwidth)


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), kind.lanes))


def typed_primitive(result_of: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(context, builder, signature, *values)` callable from kernels."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> Any:
            result = emit(context, builder, signature, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

        define(emit, result_of, lower)
        return emit

    return register


def primitive(result: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from kernels. Its result type is by default its first argument's."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        return typed_primitive(lambda *args: result or args[0])(
            lambda _context, builder, _signature, *values: emit(builder, *values)
        )

    return register


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def intrinsic(name: str, result: Vector) -> Callable[..., Any]:
    """An LLVM intrinsic that takes its arguments as they are."""
    return typed_primitive(lambda *_: result)(
        lambda context, builder, _signature, *values: call(builder, name, context.get_value_type(result), *values)
    )


def _shuffled(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))


def _broadcast(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, wanted: Vector) -> ir.Value:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, wanted.element)
    one = builder.insert_element(context.get_value_type(wanted)(None), scalar, I32(0))
    return _shuffled(builder, one, one, [0] * wanted.lanes)


def _vector_type(*args: types.Type) -> Vector | None:
    """The one type of vector among these, if there is just one."""
    vectors = {arg for arg in args if isinstance(arg, Vector)}
    return vectors.pop() if len(vectors) == 1 else None


def _operands(context: Any, builder: ir.IRBuilder, kinds: Sequence[types.Type], values: Sequence) -> list[ir.Value]:
    wanted = _vector_type(*kinds)
    assert wanted is not None
    return [_broadcast(context, builder, value, kind, wanted) for value, kind in zip(values, kinds, strict=True)]


def _operator(function: Any, signed: str, unsigned: str, floating: str, relation: str = "") -> None:
    """Define an operator by the builder's method for each type of element. A comparison also names its relation."""

    def result_of(*args: types.Type) -> Vector | None:
        kind = _vector_type(*args)
        return Vector(types.boolean, kind.lanes) if kind and relation else kind

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        element = next(arg.element for arg in signature.args if isinstance(arg, Vector))
        if isinstance(element, types.Float):
            emit = getattr(builder, floating)
        else:
            emit = getattr(builder, signed if element.signed else unsigned)
        operands = _operands(context, builder, signature.args, values)
        return emit(relation, *operands) if relation else emit(*operands)

    define(function, result_of, lower, Vector, types.Any)
    define(function, result_of, lower, types.Number, Vector)


for _name, *_instructions in (
    ("add", "add", "add", "fadd"),
    ("sub", "sub", "sub", "fsub"),
    ("mul", "mul", "mul", "fmul"),
    ("truediv", "", "", "fdiv"),
    ("and", "and_", "and_", ""),
    ("or", "or_", "or_", ""),
    ("xor", "xor", "xor", ""),
    ("lshift", "shl", "shl", ""),
    ("rshift", "ashr", "lshr", ""),
):
    _operator(getattr(operator, f"__{_name}__"), *_instructions)
    _operator(getattr(operator, f"__i{_name}__"), *_instructions)
_operator(operator.lt, "icmp_signed", "icmp_unsigned", "fcmp_ordered", "<")
_operator(operator.gt, "icmp_signed", "icmp_unsigned", "fcmp_ordered", ">")


def constant(element: types.Type, lanes: Collection[Any]) -> Callable[[], Vec]:
    """A primitive that gives this vector."""
    kind = Vector(element, len(lanes))
    cast = float if isinstance(element, types.Float) else int
    return typed_primitive(lambda: kind)(
        lambda context, _builder, _signature: context.get_value_type(kind)([cast(lane) for lane in lanes])
    )


def splat(kind: Vector) -> Callable[[Any], Vec]:
    """A primitive that repeats a scalar."""
    return typed_primitive(lambda _: kind)(
        lambda context, builder, signature, value: _broadcast(context, builder, value, signature.args[0], kind)
    )


def shuffle(order: Sequence[int]) -> Callable[..., Vec]:
    """A primitive that picks lanes from a vector, or from two laid end to end."""
    return typed_primitive(lambda kind, *_: Vector(kind.element, len(order)))(
        lambda _context, builder, _signature, *values: _shuffled(builder, values[0], values[-1], order)
    )


@typed_primitive(lambda kind, element: kind.as_(element.instance_type))
def view(context: Any, builder: ir.IRBuilder, signature: Any, value: ir.Value, _element: Any) -> ir.Value:
    """The same bits as another element type."""
    return builder.bitcast(value, context.get_value_type(signature.return_type))


@typed_primitive(lambda kind, element: Vector(element.instance_type, kind.lanes))
def convert(context: Any, builder: ir.IRBuilder, signature: Any, value: ir.Value, _element: Any) -> ir.Value:
    """Integers as wider or narrower integers, or as floats."""
    source = signature.args[0].element
    target = signature.return_type.element
    if isinstance(target, types.Float):
        change = builder.sitofp
    elif target.bitwidth < source.bitwidth:
        change = builder.trunc
    else:
        change = builder.sext if source.signed else builder.zext
    return change(value, context.get_value_type(signature.return_type))


@typed_primitive(lambda _mask, *choices: _vector_type(*choices))
def where(context: Any, builder: ir.IRBuilder, signature: Any, mask: ir.Value, *choices: ir.Value) -> ir.Value:
    return builder.select(mask, *_operands(context, builder, signature.args[1:], choices))


@typed_primitive(_vector_type)
def multiply_add(context: Any, builder: ir.IRBuilder, signature: Any, *values: ir.Value) -> ir.Value:
    """a × b + c, rounded once on every processor that can."""
    operands = _operands(context, builder, signature.args, values)
    return call(builder, f"llvm.fmuladd.v{signature.return_type.lanes}f32", operands[0].type, *operands)


@primitive()
def square_root(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return call(builder, f"llvm.sqrt.v{value.type.count}f32", value.type, value)


@typed_primitive(lambda kind, _: kind.element)
def lane(_context: Any, builder: ir.IRBuilder, _signature: Any, value: ir.Value, index: ir.Value) -> ir.Value:
    return builder.extract_element(value, index)
