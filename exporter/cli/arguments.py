"""What every command refuses in its arguments, whatever they mean."""

import math
from copy import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from runtime_cpu.errors import InputError, require


class StrictCommand(TyperCommand):
    """Refuses numbers that nothing can use, and a single-valued option with two values, where Typer keeps the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, list(args))
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        words = _every_value(options, ctx, args)
        for option in options:
            flag = max(option.opts, key=len)
            distinct = list(dict.fromkeys(words.get(option.name, ())))
            if len(distinct) > 1 and not option.multiple:
                raise InputError(f"{flag} takes one value, but was given both {distinct[0]} and {distinct[1]}")
            value = ctx.params.get(option.name)
            for item in value if isinstance(value, list | tuple) else [value]:
                _check_number(flag, item)
        return rest


def _every_value(options: list[TyperOption], context: Any, args: list[str]) -> dict[Any, list[str]]:
    """Each option's values as typed, from parsing again as if all might repeat."""
    repeatable: list[Any] = [copy(option) for option in options]
    for option in repeatable:
        option.multiple = True
    parser = TyperCommand(None, params=repeatable).make_parser(context)
    values, _, _ = parser.parse_args(list(args))
    return values


def _check_number(flag: str, value: object) -> None:
    if isinstance(value, float):
        require(not math.isnan(value), f"{flag} must be a number, not nan")
    if isinstance(value, int):
        require(value.bit_length() <= 64, f"{flag} {value} is out of range")
