"""Plan the linear layers that read one inlet."""

from runtime_cpu.ir.decoder import INPUT_OF
from runtime_cpu.ir.validation import MAX_SEGMENTS
from runtime_cpu.kernels.dsl.compiler import ensure, fallible
from runtime_cpu.kernels.dsl.memory import Record, record
from runtime_cpu.kernels.ops.floats import greater
from runtime_cpu.kernels.plan.arena import LATENTS, PROJECTED, UPDATE, buffer, odd_rotation, stride_of
from runtime_cpu.kernels.plan.directory import DAMAGED, FLOAT_FORMAT, named, numbered, optional, part, required, rows_of
from runtime_cpu.kernels.plan.stages import flush, over_tokens, queue, source
from runtime_cpu.kernels.records import ENGINE, INPUT, Kind

Q, K, V, OUT, GATE, UP, DOWN = range(7)
LAYERS = tuple(part(f".{name}") for name in INPUT_OF)
BIAS, NORM = part(".bias"), part(".norm")
_GAIN, _ROTATED_GAIN = part(".gain"), part(".rotated_gain")
_ADD_NORMED = int(Kind.ADD_NORMED)


@fallible
def read_gain(engine: Record, name: int, width: int) -> tuple[int, int]:
    """An inlet's gain, and its rotation's table or 0."""
    rotated = optional(engine, named(name, _ROTATED_GAIN), 2 * width)
    if rotated:
        return rotated, odd_rotation(engine, width)
    return required(engine, named(name, _GAIN), 2 * width), 0


@fallible
def inlet(plan: Record, name: int, values: int, stride: int, width: int) -> int:
    address = source(plan, values, stride, width)
    spec = record(address, INPUT)
    spec.gain, spec.hartley = read_gain(record(plan.engine, ENGINE), name, width)
    return address


@fallible
def normed_residual(plan: Record, name: int) -> int:
    engine = record(plan.engine, ENGINE)
    address = inlet(plan, name, plan.hidden, stride_of(engine.hidden), engine.hidden)
    spec = record(address, INPUT)
    spec.normed, spec.centred, spec.epsilon = 1, engine.centred, engine.norm_epsilon
    return address


@fallible
def _linears(plan: Record, block: int, first: int, widths: tuple, spec: int, out: int, accumulate: int) -> None:
    """Layers from `first` on, with their outputs side by side. All their first factors make one stage."""
    engine, ranks, stride = record(plan.engine, ENGINE), 0, stride_of(widths[0] + widths[1] + widths[2])
    count = 3 if widths[2] else 2 if widths[1] else 1
    for layer in range(first, first + count):
        for index in range(MAX_SEGMENTS):
            segment = numbered(named(block, LAYERS[layer]), index)
            ranks += rows_of(engine, numbered(segment, 0)) if rows_of(engine, numbered(segment, 1)) else 0
    latent = buffer(plan, LATENTS, ranks)
    for layer in range(first, first + count):
        name, rows, turn = named(block, LAYERS[layer]), widths[layer - first], -1
        for index in range(MAX_SEGMENTS):  # segments add to the same output, so they take turns
            last, last_input = numbered(numbered(name, index), 0), spec
            if not rows_of(engine, last):
                ensure(index, DAMAGED)
                break
            turn += 1
            if rows_of(engine, numbered(numbered(name, index), 1)):
                rank, turn = rows_of(engine, last), greater(turn, 1)
                engine.quantized |= queue(plan, last, rank, spec, latent, stride_of(ranks)).format != FLOAT_FORMAT
                last, last_input = numbered(numbered(name, index), 1), source(plan, latent, stride_of(ranks), rank)
                latent += 4 * rank
            product = queue(plan, last, rows, last_input, out, stride)
            product.bias = 0 if index else optional(engine, named(name, BIAS), 2 * rows)
            product.accumulate, product.turn = accumulate != 0 or index > 0, turn
            engine.quantized |= product.format != FLOAT_FORMAT
        out += 4 * rows
    flush(plan)


@fallible
def from_residual(plan: Record, block: int, inlet_name: int, first: int, widths: tuple) -> int:
    """Up to three layers that read the normalized residual. Returns the buffer of their outputs."""
    out = buffer(plan, PROJECTED, widths[0] + widths[1] + widths[2])
    _linears(plan, block, first, widths, normed_residual(plan, inlet_name), out, 0)
    return out


@fallible
def onto_residual(plan: Record, block: int, layer: int, spec: int) -> None:
    engine = record(plan.engine, ENGINE)
    out = buffer(plan, UPDATE, engine.hidden) if engine.post_norms else plan.hidden
    _linears(plan, block, layer, (engine.hidden, 0, 0), spec, out, 1 - engine.post_norms)
    if engine.post_norms:
        address = source(plan, out, stride_of(engine.hidden), engine.hidden)
        update = record(address, INPUT)
        update.gain = required(engine, named(named(block, LAYERS[layer]), NORM), 2 * engine.hidden)
        update.rows, update.epsilon = plan.hidden, engine.norm_epsilon
        over_tokens(plan, _ADD_NORMED, address, 1)
