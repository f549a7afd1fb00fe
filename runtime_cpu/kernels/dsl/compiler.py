"""Turn Python functions into machine code. This is the one file that uses Numba's compiler internals.

Numba types and lowers each kernel on its own. The pieces are then linked and optimized once, for a named processor,
so the result does not depend on the machine that compiles it.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import compiler, registry
from numba.core.typing import templates
from numba.extending import lower_builtin

_STACK_ALIGNMENT = 64  # x86 promises only 16 bytes, and a vector that spills across a boundary is several times slower
_FLAG_MUST_AGREE = 1  # how LLVM merges a module's flag with another's

_modules: list[binding.ModuleRef] = []


def define(function: Any, result_of: Callable[..., Any], lower: Callable[..., Any], *pattern: Any) -> None:
    """Teach Numba a function or operator: its result type for given argument types (None for no match), its code."""

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, args: tuple, _keywords: dict) -> Any:
            # A string exists only while compiling. Other literals would each get a compiled copy of the function.
            args = tuple(arg if isinstance(arg, types.StringLiteral) else types.unliteral(arg) for arg in args)
            result = result_of(*args)
            return None if result is None else result(*args)

    templates.infer_global(function, types.Function(Template))
    lower_builtin(function, *(pattern or [types.VarArg(types.Any)]))(lower)


@cache
def _compile(function: Callable[..., Any], args: tuple, inline: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    flags.error_model = "numpy"
    target = registry.cpu_target
    result = compiler.compile_extra(target.typing_context, target.target_context, function, args, None, flags, {})
    module = binding.parse_assembly(result.library.get_llvm_str())
    module.get_function(result.fndesc.mangled_name).add_function_attribute("alwaysinline" if inline else "noinline")
    _modules.append(module)
    return result


def _callable_from_kernels[Function: Callable[..., Any]](
    function: Function, inline: bool, may_fail: bool = False
) -> Function:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> Any:
        callee = _compile(function, signature.args, inline)
        status, result = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values)
        if may_fail:
            with builder.if_then(status.is_error, likely=False):
                builder.ret(status.code)
        return result

    define(function, lambda *args: _compile(function, args, inline).signature.return_type, lower)
    return function


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call this function. It is inlined."""
    return _callable_from_kernels(function, inline=True)


def routine[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, for a long function that is compiled once and called."""
    return _callable_from_kernels(function, inline=False)


def fallible[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `routine`, for a function that may `ensure`. Only entry points and other such functions may call it."""
    return _callable_from_kernels(function, inline=False, may_fail=True)


def ensure(_condition: Any, _status: int) -> None:
    """Unless the condition holds, leave every function up to the entry point, which returns the status."""


def _lower_ensure(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> Any:
    with builder.if_then(builder.not_(context.is_true(builder, signature.args[0], values[0])), likely=False):
        builder.ret(builder.trunc(values[1], ir.IntType(32)))
    return context.get_dummy_value()


define(ensure, lambda *_args: types.none, _lower_ensure)


def switch(cases: Sequence[Callable[..., None] | None]) -> Callable[..., None]:
    """A kernel whose first argument picks the routine that gets the others. A case of None does nothing."""

    def dispatch(*_args: Any) -> None: ...

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> Any:
        end = builder.append_basic_block()
        jump = builder.switch(values[0], end)
        for index, case in enumerate(cases):
            if case is None:
                continue
            callee = _compile(case, signature.args[1:], False)
            branch = builder.append_basic_block()
            jump.add_case(index, branch)
            builder.position_at_end(branch)
            context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values[1:])
            builder.branch(end)
        builder.position_at_end(end)
        return context.get_dummy_value()

    define(dispatch, lambda *_args: types.none, lower)
    return dispatch


def _entry_points(functions: Sequence[Callable[..., None]], prefix: str) -> binding.ModuleRef:
    """Give each function of 64-bit integers the C calling convention and its name after the prefix. They align
    the stack, and all other functions keep it aligned."""
    context = registry.cpu_target.target_context
    module = ir.Module()
    i32 = ir.IntType(32)
    alignment_flag = [i32(_FLAG_MUST_AGREE), "override-stack-alignment", i32(_STACK_ALIGNMENT)]
    module.add_named_metadata("llvm.module.flags", alignment_flag)
    for function in functions:
        arity = function.__code__.co_argcount
        callee = _compile(function, (types.int64,) * arity, True)
        kind = ir.FunctionType(i32, [ir.IntType(64)] * arity)
        entry = ir.Function(module, kind, prefix + function.__name__)
        entry.attributes.add("nounwind")  # llvmlite writes the alignment only beside another attribute
        entry.attributes.alignstack = _STACK_ALIGNMENT
        builder = ir.IRBuilder(entry.append_basic_block())
        status, _ = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, entry.args)
        builder.ret(builder.select(status.is_error, status.code, status.code.type(0)))
    return binding.parse_assembly(str(module))


def emit(functions: Sequence[Callable[..., None]], prefix: str, triple: str, cpu: str, features: str) -> bytes:
    """An object file that exports the functions."""
    module = _entry_points(functions, prefix)
    module.triple = _modules[0].triple
    module.data_layout = _modules[0].data_layout
    for part in _modules:
        module.link_in(part, preserve=True)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(prefix):
            symbol.linkage = "internal"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # Loops of fixed length must vanish, so that arrays of vectors become registers. The others are tuned by hand.
    for option in ("-unroll-threshold=8000", "-unroll-runtime=false", "-unroll-allow-partial=false"):
        binding.set_option("", option)
    machine = binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = False
    options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    missing = [each.name for each in module.functions if each.is_declaration and "numba" in each.name]
    assert not missing, f"a kernel uses a builtin that needs Numba's own library: {missing}"
    return machine.emit_object(module)
