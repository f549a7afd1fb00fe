"""Compress a decoder one block at a time, with the original's activations running beside the compressed ones."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from exporter.attention import AttentionNet
from exporter.cache_projection import Projection, project_cache
from exporter.layer_fitting import as_floats, factor, fit_matrices
from exporter.layout import Form, Layout, needs_rotation
from exporter.moments import Moments, average, balance, cross, gram
from exporter.network import (
    BlockNet,
    EndsNet,
    InletNet,
    LinearNet,
    fast_dtype,
    halves,
    in_batches,
    rotate,
    run_block,
)
from exporter.prediction import column_demands
from exporter.progress import track
from exporter.sensitivity import Sensitivity
from exporter.tables import quantize_tables, random_signs
from quant.solvers.ldlq import damp
from runtime_cpu.description import NORMED, READERS, Block, Decoder, Inlet, Linear

_RIDGE = 1.0  # only the strong directions of the input are corrected; the weak ones would fit noise


@dataclass(frozen=True)
class _Seen:
    """What went into and came out of one of the original's stages, each [tokens, width]."""

    source: Tensor
    residual: Tensor
    outputs: list[Tensor]


def fit(original: Decoder, layout: Layout, windows: Tensor, found: Sensitivity, method: str, seed: int) -> Decoder:
    generator, dtype = torch.Generator().manual_seed(seed), fast_dtype()
    decoder = quantize_tables(original, layout, found.table, generator)
    reference, hidden = (EndsNet(model, torch.float32).embed(windows) for model in (original, decoder))
    blocks = []
    for index in track(range(len(layout.blocks)), "Quantizing" if layout.quantized else "Factoring"):
        net = BlockNet(original.config, original.blocks[index], dtype)
        fitter = _BlockFitter(net, layout.blocks[index], found.block(index), generator)
        reference = fitter.observe(reference)
        if net.attend.latent is None and layout.cache != original.config.full_cache:
            fitter.narrow_cache(layout)
        if method == "svd-llm":
            fitter.whiten_and_truncate()
        else:
            attend = partial(in_batches, AttentionNet(original.config, fitter.latent, dtype))
            hidden = run_block(hidden, original.config, fitter.fit_stage, attend)
        blocks.append(Block(fitter.inlets, fitter.linears, fitter.latent))
    return replace(decoder, blocks=blocks)


class _BlockFitter:
    def __init__(self, net: BlockNet, forms: dict[str, Form], found: dict[str, Tensor], generator: torch.Generator):
        self.net, self.forms, self.found, self.generator = net, forms, found, generator
        self.inlets: dict[str, Inlet] = {}
        self.linears: dict[str, Linear] = {}
        self.latent = net.attend.latent
        self.seen: dict[str, _Seen] = {}
        self.projections: dict[str, Projection] = {}

    def observe(self, hidden: Tensor) -> Tensor:
        """Run the original block and remember its stages."""

        def stage(inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
            source = source.to(self.net.dtype)
            outputs = self.net.stage(inlet, source, residual)
            self.seen[inlet] = _Seen(source.flatten(0, 1), residual.flatten(0, 1), [y.flatten(0, 1) for y in outputs])
            return outputs

        return run_block(hidden, self.net.config, stage, partial(in_batches, self.net.attend))

    def narrow_cache(self, layout: Layout) -> None:
        """Choose the cache's projection. From here on, layers k and v are fitted to their projected outputs."""
        outputs = self.seen["attention"].outputs
        moments = {"k": gram(outputs[1], self.found["attention"]), "v": gram(outputs[2], self.found["attention"])}
        self.latent, self.projections = project_cache(
            self.net.config, layout.cache, moments, self.found, layout.expansion
        )
        for place, (name, projection) in enumerate(self.projections.items(), 1):
            outputs[place] = functional.linear(outputs[place].float(), projection.down).to(self.net.dtype)
            self.found[name] = projection.up.T @ self.found[name] @ projection.up

    def _projected(self, name: str, rows: Tensor) -> Tensor:
        return self.projections[name].down @ rows if name in self.projections else rows

    def _weights(self, inlet: str) -> dict[str, Tensor]:
        """The original's matrices, with the inlet's gain folded in."""
        gain = self.net.inlets[inlet].value()
        return {name: self._projected(name, self.net.linears[name].dense()) * gain for name in READERS[inlet]}

    def whiten_and_truncate(self) -> None:
        """SVD-LLM as published: every layer by itself, on the original's inputs, with nothing weighted."""
        for inlet, seen in self.seen.items():
            moment = gram(seen.source, torch.full([len(seen.source)], 1 / len(seen.source))).double()
            floor = 1e-4 * (moment.diagonal() + moment.diagonal().median()) + 1e-20  # for singular moments
            self.inlets[inlet] = Inlet(halves(torch.ones(len(moment))))
            for name, weight in self._weights(inlet).items():
                rank, bias, unweighted = (
                    self.forms[name].rank,
                    self.net.linears[name].bias,
                    torch.eye(len(weight)).double(),
                )
                matrices = as_floats(
                    *factor(weight, moment + floor.diag(), unweighted, rank)[::-1] if rank else [weight]
                )
                self.linears[name] = Linear((matrices,), None if bias is None else halves(self._projected(name, bias)))

    def fit_stage(self, inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
        """Build an inlet's layers so that they give the original's outputs from these compressed inputs."""
        source = source.to(self.net.dtype)
        x, seen, tokens = source.flatten(0, 1), self.seen.pop(inlet), self.found[inlet]
        weights, moments = self._weights(inlet), Moments.of(x, tokens)
        rotated = needs_rotation([self.forms[name].format for name in weights])
        gain = balance(moments.powers, column_demands(weights, self.found)) * random_signs(x.shape[1], self.generator)
        self.inlets[inlet] = Inlet(halves(gain), rotated)

        def turn(rows: Tensor) -> Tensor:
            return rotate(rows) if rotated else rows

        covariance = turn(turn(moments.covariance * gain * gain[:, None]).T)
        ridge = torch.linalg.cholesky(damp(covariance, _RIDGE))
        gained, outputs = InletNet(self.inlets[inlet])(source), []
        for (name, weight), wanted in zip(weights.items(), seen.outputs, strict=True):
            if inlet not in NORMED:  # this layer adds to the residual, so it can also undo the error already there
                wanted = (seen.residual - residual.flatten(0, 1)).add_(wanted).to(x.dtype)
            missed = wanted - functional.linear(x, weight.to(x.dtype))
            missed -= average(missed, tokens).to(x.dtype)
            slope = turn(cross(missed, x, tokens) * gain)
            weight = turn(weight / gain) + torch.cholesky_solve(slope.T, ridge).T
            linear = Linear((fit_matrices(weight, self.forms[name], covariance, self.found[name], self.generator),))
            output = LinearNet(linear, x.dtype, rotated)(gained)
            bias = average(wanted, tokens) - average(output.flatten(0, 1), tokens)
            self.linears[name] = replace(linear, bias=halves(bias))
            outputs.append(output.add_(bias.to(x.dtype)))
        return outputs
