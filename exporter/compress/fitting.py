"""Compress a decoder one block at a time, with the original's activations running beside the compressed ones."""

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from exporter.compress.embedding import quantize_tables, random_signs
from exporter.compress.layer_fitting import fit_segments
from exporter.compress.reference import Reference, Seen
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import fast_dtype, halves, here, seeded
from exporter.job.memory import in_batches
from exporter.job.stored_blocks import StoredBlocks, pack, unpack
from exporter.job.workspace import Workspace
from exporter.models.layout import Form, Layout, needs_rotation
from exporter.nn.attention import AttentionNet
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.layers import BlockNet, InputTransformNet, LinearNet, rotate
from exporter.stats.moments import Moments, average, balance, cross, gram
from exporter.stats.prediction import column_demands
from exporter.stats.sensitivity import Sensitivity
from quant.solvers.ldlq import damp
from runtime_cpu.ir.decoder import NORMED, Block, Decoder, InputTransform, Linear

_RIDGE = 1.0  # only the strong directions of the input are corrected; the weak ones would fit noise


def fit(original: Decoder, layout: Layout, windows: Tensor, found: Sensitivity, work: Workspace, seed: int) -> Decoder:
    generator, blocks = seeded(seed), StoredBlocks(work, original.config, len(layout.blocks))
    decoder = quantize_tables(original, layout, found.table, generator, work)
    wanted, hidden = (in_batches(EmbeddingNet(model, torch.float32).embed, windows) for model in (original, decoder))
    label, state = "Quantizing" if layout.quantized else "Factoring", {"wanted": wanted, "hidden": hidden}
    for index in work.steps(label, len(blocks), state, generator):
        reference, measured = Reference(BlockNet(original, index, fast_dtype()), wanted), found.block(index)
        reference.narrow_cache(layout, measured)
        reference.sources.clear()  # the layers are fitted to the compressed inputs
        fitter = _BlockFitter(reference, layout.blocks[index], layout.stock, measured, generator)
        attend = AttentionNet(original.config, index, reference.low_rank_cache, fast_dtype())
        hidden.copy_(reference.net(hidden, fitter.fit_stage, attend, in_batches))
        wanted.copy_(reference.output)
        blocks[index] = Block.from_names(
            original.config.blocks[index],
            fitter.transforms,
            fitter.linears,
            reference.low_rank_cache,
            reference.net.block.norms,
        )
        del reference, fitter, measured
    return replace(decoder, blocks=blocks)


class _BlockFitter:
    """A stock layout has no room for new biases, for rotations, or for a gain that no norm or layer can absorb."""

    def __init__(
        self, reference: Reference, forms: dict[str, Form], stock: bool, found: Tensors, generator: torch.Generator
    ) -> None:
        self.reference, self.forms, self.stock, self.found, self.generator = reference, forms, stock, found, generator
        self.transforms: dict[str, InputTransform] = {}
        self.linears: dict[str, Linear] = {}

    def fit_stage(self, inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
        """Build an inlet's layers so that they give the original's outputs from these compressed inputs."""
        net, tokens = self.reference.net, here(self.found[inlet])
        source = source if source.dtype == net.dtype else in_batches(lambda x: x.to(net.dtype), source)
        wanted = self._wanted(inlet, self.reference.seen.pop(inlet), residual)
        biased = not self.stock or all(net.linears[name].bias is not None for name in wanted)
        segments = self._solve(inlet, source, wanted, tokens, biased)
        gained, outputs = in_batches(InputTransformNet(self.transforms[inlet]), source), []
        for name, target in wanted.items():
            self.linears[name] = linear = Linear(segments[name])
            outputs.append(output := in_batches(LinearNet(linear, net.dtype, self.transforms[inlet].rotated), gained))
            if biased:
                bias = average(target.flatten(0, 1), tokens) - average(output.flatten(0, 1), tokens)
                self.linears[name] = replace(linear, bias=halves(bias))
                output.add_(bias.to(output))
        return outputs

    def _wanted(self, inlet: str, seen: Seen, residual: Tensor) -> Tensors:
        """A layer that adds straight to the residual can also undo the error already there."""
        if inlet in NORMED or self.reference.net.config.post_norms:
            return seen.outputs
        return {
            name: in_batches(lambda y, good, ours: (good - ours).add_(y), output, seen.residual, residual, out=output)
            for name, output in seen.outputs.items()
        }

    def _solve(self, inlet: str, source: Tensor, wanted: Tensors, tokens: Tensor, biased: bool) -> dict[str, tuple]:
        x, weights = source.flatten(0, 1), self.reference.weights(inlet)
        moments = Moments.of(x, tokens) if biased else Moments(torch.zeros(x.shape[1]), gram(x, tokens))
        rotated = needs_rotation([self.forms[name].format for name in weights])
        gain = balance(moments.powers, column_demands(weights, self.found))
        if not self.stock:
            gain *= random_signs(len(gain), self.generator)
        elif inlet == "attended":
            gain.fill_(1)
        self.transforms[inlet] = InputTransform(halves(gain), rotated)

        def turn(rows: Tensor) -> Tensor:
            return rotate(rows) if rotated else rows

        covariance = turn(turn(moments.covariance.mul_(gain).mul_(gain[:, None])).T)
        ridge = cache(lambda: torch.linalg.cholesky(damp(covariance, _RIDGE)))
        del moments

        def job(name: str, slope: Tensor, signs: Tensor) -> Tensors:
            weight = turn(weights.pop(name) / gain) + torch.cholesky_solve(turn(slope.mul_(gain)).T, ridge()).T
            segments = fit_segments(weight, self.forms[name], covariance, here(self.found[name]), signs)
            return {key: value for at, segment in enumerate(segments) for key, value in pack(segment, str(at)).items()}

        jobs = []
        for name, weight in weights.items():
            form, rounded = self.forms[name], weight.to(x.dtype)
            missed = in_batches(lambda y, x, w=rounded: y - functional.linear(x, w), wanted[name], source).flatten(0, 1)
            if biased:
                missed -= average(missed, tokens).to(missed)
            signs = random_signs(0 if form.format.is_float else form.rank or 0, self.generator)
            jobs.append(partial(job, name, cross(missed, x, tokens), signs))
        del missed, rounded, weight
        results = cluster.share(jobs, [weight.numel() for weight in weights.values()])
        return {
            name: tuple(unpack(result, str(at)) for at in range(len(self.forms[name].segments())))
            for name, result in zip(wanted, results, strict=True)
        }
