"""Jinja as transformers sets it up for chat templates, with a budget and with the origin of every character.

Each operator, call, filter, loop and output passes through this module. Nothing is computed while compiling, since
Jinja folds no filter or test that takes the context.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from functools import cache, lru_cache, partial
from operator import length_hint
from types import GeneratorType
from typing import Any, NoReturn, override

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from runtime_cpu.errors import InputError, require
from runtime_cpu.text.limits import ITEM_SIZE, MAX_SOURCE, Budget, total_width
from runtime_cpu.text.provenance import as_text, concatenate, plain, trace, trusted

_MAX_FORMAT = 1000
"""Characters in a date's format, or in JSON's indent."""
_SELECTING_FILTERS = {"attr", "d", "default", "first", "last", "max", "min", "random"}
"""They return a value that exists already."""

_budget: ContextVar[Budget] = ContextVar("budget")


def compile_template(source: str) -> Template:
    require(len(source) <= MAX_SOURCE, f"it is longer than {MAX_SOURCE:,} characters")
    # `generation` tags only mark the assistant's text for training.
    source = re.sub(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})", r"\1with\2", source)
    sandbox = _sandbox()
    tree = _Instrumenter().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


def render_template(template: Template, variables: Mapping[str, Any]) -> str:
    """The result carries its origins: see `runtime_cpu.text.provenance`."""
    with _budget.set(Budget(variables)):
        return template.render(variables)


class _Instrumenter(NodeTransformer):
    """Passes what Jinja's sandbox has no hook for through one of `_HOOKS`."""

    @override
    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.TemplateData() | nodes.Const(value=str()):
                return _hook("_literal", node)
            case nodes.Concat():
                return _hook("_concatenate", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _hook("_charge", node)
            case nodes.Compare():
                return _hook("_check_time", node)
            case nodes.Output():
                node.nodes = [_hook("_print", child) for child in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_hook("_check_time", nodes.Const(None)), lineno=node.lineno))
        return node


def _hook(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=getattr(node, "lineno", None))


def _concatenate(values: Iterable[object]) -> str:
    budget = _budget.get()
    parts = []
    size = 0
    for value in values:
        parts.append(as_text(value))
        size += len(parts[-1])
        budget.check_size(size + len(parts))
    budget.spend(size)
    return concatenate(parts)


def _print(value: object) -> str:
    text = as_text(value)
    _budget.get().spend(len(text) + ITEM_SIZE)
    return text


def _check_time[T](value: T) -> T:
    _budget.get().check_time()
    return value


_HOOKS: dict[str, Callable[[Any], Any]] = {
    "_literal": lru_cache(maxsize=1024, typed=True)(trusted),
    "_check_time": _check_time,
    "_charge": lambda value: _budget.get().charge(value),
    "_concatenate": _concatenate,
    "_print": _print,
}


def _at_run_time(hook: Callable[[Any], Any]) -> Callable[..., Any]:
    return pass_context(lambda _context, value: hook(value))


def _bind(function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """A filter or test, given the first argument that its `pass_…` decorator asks for."""
    wanted = getattr(function, "jinja_pass_arg", None)
    if wanted is None:
        return function
    offered = {"context": context, "eval_context": context.eval_ctx, "environment": context.environment}
    return partial(function, offered[wanted.name])


def _timed(function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def timed(context: Context, /, *arguments: Any, **options: Any) -> Any:
        _budget.get().check_time()
        return _bind(function, context)(*arguments, **options)

    return timed


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def guarded(context: Context, subject: Any, /, *arguments: Any, **options: Any) -> Any:
        if name in {"join", "sum"} and not isinstance(subject, str):
            subject = list(subject)
        if name == "replace":
            arguments += tuple(options.pop(key) for key in ("old", "new", "count") if key in options)
        named = [options] if name == "format" else options.values()
        _budget.get().check_call(name, subject, [*arguments, *named])
        return _apply(name, _bind(function, context), [subject, *arguments], options)

    return guarded


def _apply(name: str, operation: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    budget = _budget.get()
    result = trace(name, operation, arguments, options)
    if isinstance(arguments[0], str) and isinstance(result, list | tuple):  # its items are new strings
        budget.spend(budget.size_of(result))
    return budget.charge(result)


class _FormatCheck(SandboxedFormatter):
    """A trial run of `str.format` that stops before a field grows too wide."""

    size = 0

    @override
    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = _budget.get()
        self.size += total_width(format_spec) + budget.size_of(value)
        budget.check_size(self.size)
        return super().format_field(value, format_spec)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change, so the size of its contents is not known


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concatenate)

    @override
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        makes_bytes = attr in {"encode", "to_bytes"}  # a prompt has no use for them, and the budget does not cover them
        return not makes_bytes and super().is_safe_attribute(obj, attr, value)

    @override
    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        budget.check_operator(operator, left, right)
        are_text = isinstance(left, str) and isinstance(right, str)
        if operator == "+" and are_text and not hasattr(left, "__html__") and not hasattr(right, "__html__"):
            return _concatenate([left, right])
        return _apply(operator, self.binop_table[operator], [left, right], {})

    @override
    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        budget = _budget.get()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        text = getattr(function, "__self__", getattr(method, "__self__", None))
        if not isinstance(text, str):
            # Macros keep their arguments, and `dict` and `namespace` copy a collection that they are given.
            copied = arguments[0] if isinstance(function, type) and arguments else ()
            budget.spend(ITEM_SIZE * (len(arguments) + len(options) + length_hint(copied)))
            result = super().call(context, function, *arguments, **options)
            return result if isinstance(result, str) else budget.charge(result)  # such text was charged when made

        name = function.__name__
        options = {key: value for key, value in options.items() if key not in {"_loop_vars", "_block_vars"}}
        arguments = tuple(list(value) if isinstance(value, GeneratorType) else value for value in arguments)
        if name == "format":
            _FormatCheck(self).vformat(text, arguments, options)
        elif name == "format_map":
            _FormatCheck(self).vformat(text, (), *arguments)
        elif name == "join":
            budget.check_call(name, arguments[0], [text])
        else:
            budget.check_call(name, text, [*arguments, *options.values()])

        def call_method(subject: str, /, *arguments: Any, **options: Any) -> Any:
            return self.getattr(subject, name)(*arguments, **options)

        return _apply(name, call_method, [text, *arguments], options)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own `tojson` escapes HTML."""
    width = len(indent) if isinstance(indent, str) else indent or 0
    require(width <= _MAX_FORMAT, f"it indents JSON by more than {_MAX_FORMAT} characters")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return _concatenate(map(plain, encoder.iterencode(value)))


def _raise_exception(message: object) -> NoReturn:
    raise InputError(str(message)[:_MAX_FORMAT])


def _strftime_now(format: str) -> str:
    require(len(format) <= _MAX_FORMAT, f"its date format is longer than {_MAX_FORMAT} characters")
    return _budget.get().charge(datetime.now().strftime(format))


@cache
def _sandbox() -> _Sandbox:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
    filters = sandbox.filters | {"tojson": _to_json}
    for name, function in filters.items():
        sandbox.filters[name] = _timed(function) if name in _SELECTING_FILTERS else _guarded(name, function)
    sandbox.filters |= {name: _at_run_time(function) for name, function in _HOOKS.items()}
    tests: dict[str, Any] = sandbox.tests
    sandbox.tests = {name: _timed(function) for name, function in tests.items()}
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now, namespace=_Namespace)
    del sandbox.globals["lipsum"]  # random filler text, of any length
    return sandbox
