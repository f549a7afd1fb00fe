"""The names of a file's entries. Compiled code has no strings, so a name is its key, which is built part by part."""

from typing import Any

from llvmlite import ir
from numba import types

from runtime_cpu.kernels.dsl.compiler import routine
from runtime_cpu.kernels.dsl.vector import I64, primitive, typed_primitive
from runtime_cpu.kernels.records import KEY_BASE, key_of

_DOT = ord(".")
_ZERO = ord("0")


def suffix(text: str) -> tuple[int, int]:
    """The multiplier and the addend with which `extend` appends a dot and this text."""
    appended = f".{text}".encode()
    return key_of(b"\1" + bytes(len(appended))), key_of(appended)


@primitive()
def extend(builder: ir.IRBuilder, key: ir.Value, multiplier: ir.Value, addend: ir.Value) -> ir.Value:
    """Wraps, which Numba's own arithmetic need not."""
    return builder.add(builder.mul(key, multiplier), addend)


def _key_from_literal(*args: types.Type) -> types.Type | None:
    return types.int64 if isinstance(args[-1], types.StringLiteral) else None


@typed_primitive(_key_from_literal)
def named(_context: Any, _builder: ir.IRBuilder, signature: Any, _text: Any) -> ir.Value:
    """named("blk") is the key of that literal text."""
    return I64(key_of(signature.args[0].literal_value.encode()))


@typed_primitive(_key_from_literal)
def child(_context: Any, builder: ir.IRBuilder, signature: Any, parent: ir.Value, _text: Any) -> ir.Value:
    """child(parent, "bias") appends a dot and that literal text."""
    multiplier, addend = suffix(signature.args[1].literal_value)
    return builder.add(builder.mul(parent, I64(multiplier)), I64(addend))


@routine
def numbered(parent: int, number: int) -> int:
    """Append a dot and the number."""
    key = extend(parent, KEY_BASE, _DOT)
    place = 1
    while place * 10 <= number:
        place *= 10
    while place:
        key = extend(key, KEY_BASE, _ZERO + number // place % 10)
        place //= 10
    return key
