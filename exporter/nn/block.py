"""A block in PyTorch, for fitting, for training, and as the reference for the kernels.

The residual stream is always float32.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporter.job.devices import tensor
from exporter.nn.attention import AttentionNet
from exporter.nn.linear import InputTransformNet, LinearNet, MatrixNet
from runtime_cpu.ir.config import BlockConfig, Config, Group
from runtime_cpu.ir.decoder import Block, Decoder

type RunGroup = Callable[[Group, Tensor, Tensor], list[Tensor]]
"""From a group, its input before the gain, and the residual, to the outputs of its layers."""

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "relu": functional.relu,
}


def _rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def normalize(hidden: Tensor, config: Config) -> Tensor:
    """The norm of the residual, without its weight."""
    if config.layer_norm:
        hidden = hidden - hidden.mean(-1, keepdim=True)
    return _rms_norm(hidden, config.norm_epsilon)


def output_norm(output: Tensor, name: str, weight: Tensor | None, block: BlockConfig, config: Config) -> Tensor:
    """A layer's output after its own norm, if it has a weight for one."""
    if weight is None:
        return output
    epsilon = block.mixer.qk_norm_epsilon if name in block.mixer.output_norms else config.norm_epsilon
    normed = _rms_norm(output.float().unflatten(-1, (-1, len(weight))), epsilon) * weight
    return normed.flatten(-2).to(output.dtype)


def _all_at_once(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*inputs)


class BlockNet(nn.Module):
    def __init__(self, decoder: Decoder, index: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.block: Block = decoder.blocks[index]
        self.config = self.block.config
        self.model_config = decoder.config
        self.dtype = dtype
        self.transforms = {
            name: InputTransformNet(transform, dtype) for name, transform in self.block.transforms.items()
        }
        self.linears = {
            name: LinearNet(layer, dtype, self.transforms[group_name].leaves_rotation)
            for group_name, group in self.block.groups.items()
            for name, layer in group.linears.items()
        }
        self.weights = nn.ModuleDict({**self.transforms, **self.linears})
        self.norms = {name: tensor(weight) for name, weight in self.block.norms.items()}
        self.mixer = AttentionNet(self.config.mixer, self.block.low_rank_cache, dtype)

    def run_group(self, group: Group, x: Tensor, _residual: Tensor) -> list[Tensor]:
        x = self.transforms[group.name](x.to(self.dtype))
        return [self.linears[name](x) for name in group.layers]

    def weight(self, group: Group, name: str) -> Tensor:
        """The one matrix that a layer amounts to, from its group's input before the gain."""
        return self.transforms[group.name].folded_into(self.linears[name].dense())

    def normed(self, name: str, output: Tensor) -> Tensor:
        return output_norm(output, name, self.norms.get(name), self.config, self.model_config)

    def forward(
        self,
        hidden: Tensor,
        run_group: RunGroup | None = None,
        mixer: Callable[..., Tensor] | None = None,
        apply: Callable[..., Tensor] = _all_at_once,
    ) -> Tensor:
        """From the residual [batch, tokens, hidden] to the next one.

        Fitting supplies a `run_group` that builds each layer as its input arrives, and an `apply` that runs the steps
        between the groups on a few windows at a time.
        """
        run_group = run_group or self.run_group
        activation = ACTIVATIONS[self.config.feed_forward.activation]
        parts = (self.config.mixer, mixer or self.mixer), (self.config.feed_forward, activation)
        for part, combine in parts:
            first, last = part.groups
            outputs = run_group(first, apply(partial(normalize, config=self.model_config), hidden), hidden)
            combined = apply(partial(self._combine, combine, first), *outputs)
            del outputs
            hidden = apply(partial(self._add_to_residual, last), hidden, *run_group(last, combined, hidden))
        return hidden

    def _combine(self, combine: Callable[..., Tensor], group: Group, *outputs: Tensor) -> Tensor:
        return combine(*map(self.normed, group.layers, outputs, strict=True))

    def _add_to_residual(self, group: Group, residual: Tensor, output: Tensor) -> Tensor:
        return residual + self.normed(group.layers[0], output)

    def matrices(self) -> list[MatrixNet]:
        return [module for module in self.modules() if isinstance(module, MatrixNet)]

    def release(self) -> None:
        """Free the decoded weights until they are next needed."""
        for matrix in self.matrices():
            matrix.release()

    def describe(self) -> Block:
        transforms = {name: transform.describe() for name, transform in self.transforms.items()}
        linears = {name: layer.describe() for name, layer in self.linears.items()}
        return self.block.with_weights(transforms, linears)
