"""Plan a block's feed-forward part: down(activation(gate) × up), or without a gate down(ReLU(up))."""

from runtime_cpu.kernels.dsl.compiler import fallible
from runtime_cpu.kernels.dsl.memory import record
from runtime_cpu.kernels.plan.inputs import residual_input, transformed_input
from runtime_cpu.kernels.plan.linear import plan_residual_update, queue_linear, queue_thin_input
from runtime_cpu.kernels.plan.matmuls import flush_matmuls
from runtime_cpu.kernels.plan.memory import Purpose, buffer, stride_of
from runtime_cpu.kernels.plan.names import child
from runtime_cpu.kernels.records import Activation, Engine, Plan


@fallible
def plan_feed_forward(plan: Plan, block: int) -> None:
    engine = record(plan.engine, Engine)
    width = engine.intermediate
    gate_width = 0 if engine.activation == Activation.RELU else width
    gate_up = buffer(plan, Purpose.PROJECTED, gate_width + width)
    stride = stride_of(gate_width + width)

    group = child(block, "mlp")
    x = queue_thin_input(plan, group, residual_input(plan, group))
    if gate_width:
        queue_linear(plan, child(block, "gate"), width, x, gate_up, stride)
    queue_linear(plan, child(block, "up"), width, x, gate_up + 4 * gate_width, stride)
    flush_matmuls(plan)

    group = child(block, "gated")
    activated = transformed_input(plan, group, gate_up, stride, width)
    activated.activation = engine.activation
    plan_residual_update(plan, child(block, "down"), queue_thin_input(plan, group, activated))
