"""A block's feed-forward part as ONNX nodes."""

from runtime_cpu.ir.config import FeedForwardConfig
from runtime_cpu.ir.decoder import FeedForward
from targets.onnx.activations import GroupInput
from targets.onnx.graph import Value
from targets.onnx.linears import linears


def feed_forward(x: GroupInput, config: FeedForwardConfig, weights: FeedForward) -> Value:
    """The input of layer `down`, times its gain: [batch, tokens, width]."""
    graph = x.graph
    gain = graph.floats(weights.down.transform.gain)
    if not config.gated:
        [up] = linears(x, weights.gate_up)
        return graph("Mul", graph("Relu", up), gain)

    # A gated output is linear in `up`, so the gain joins that layer's scales and costs no node.
    gate, up = linears(x, weights.gate_up, last_gain=gain)
    if config.activation == "silu":
        return graph("Mul", graph("QuickGelu", gate, alpha=1.0), up)  # with α = 1, QuickGelu is SiLU
    return graph("Mul", graph("Gelu", gate, approximate="tanh"), up)
