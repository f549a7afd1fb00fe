"""Compress a decoder one block at a time, with the original's activations running beside the compressed ones."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from exporter.compress.compact import Latent
from exporter.compress.embedding import quantize_embedding
from exporter.compress.layer_fitting import Layer, fit_layer, fit_shared_thin_factor
from exporter.compress.teacher import GroupActivations, TeacherBlock
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import fast_dtype, halves, here, seeded
from exporter.job.memory import in_batches
from exporter.job.stages import block_by_block
from exporter.job.stored_blocks import pack_linear, pack_thin, unpack_linear, unpack_thin
from exporter.job.workspace import Workspace
from exporter.models.layout import Form, Layout, Side, any_quantized
from exporter.nn.attention import AttentionNet
from exporter.nn.block import BlockNet
from exporter.nn.embedding import embed_windows
from exporter.nn.linear import InputTransformNet, LinearNet, random_signs, rotate
from exporter.stats.moments import INPUT_DAMPING, Moments, average, balancing_gain, cross, gram, scale_hessian
from exporter.stats.prediction import column_importance
from exporter.stats.sensitivity import BlockStatistics, Statistics
from quant.solvers.hessian import Hessian
from quant.solvers.ldlq import damp
from runtime_cpu.ir.config import Group
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, ThinFactor
from targets.target import Capabilities

_RIDGE = 1.0  # only the strong directions of the input are corrected; the weak ones would fit noise


def fit(
    original: Decoder,
    layout: Layout,
    capabilities: Capabilities,
    statistics: Statistics,
    windows: Tensor,
    seed: int,
    work: Workspace,
) -> Decoder:
    """The original in the given layout."""
    generator = seeded(seed)
    student = quantize_embedding(original, layout, capabilities.rotations, statistics.embedding, generator, work)
    teacher_hidden = embed_windows(original, windows)
    student_hidden = embed_windows(student, windows)

    def fit_block(index: int) -> Block:
        block_statistics = statistics.for_block(index)
        teacher = TeacherBlock(BlockNet(original, index, fast_dtype()), teacher_hidden)
        teacher.narrow_cache(layout, block_statistics)
        teacher.inputs.clear()  # the layers are fitted to the student's inputs
        fitter = _BlockFitter(teacher, layout.blocks[index], capabilities, block_statistics, generator)
        mixer = AttentionNet(teacher.net.config.mixer, teacher.low_rank_cache, fast_dtype())
        student_hidden.copy_(teacher.net(student_hidden, fitter.fit_group, mixer, in_batches))
        teacher_hidden.copy_(teacher.output)
        return teacher.net.block.with_weights(fitter.transforms, fitter.linears, teacher.low_rank_cache)

    label = "Quantizing" if layout.quantized else "Factoring"
    state = {"teacher": teacher_hidden, "student": student_hidden}
    return replace(student, blocks=block_by_block(label, fit_block, original.config, work, state, generator))


class _BlockFitter:
    def __init__(
        self,
        teacher: TeacherBlock,
        forms: dict[str, Form],
        capabilities: Capabilities,
        statistics: BlockStatistics,
        generator: torch.Generator,
    ) -> None:
        self._teacher = teacher
        self._forms = forms
        self._capabilities = capabilities
        self._statistics = statistics
        self._generator = generator
        self.transforms: dict[str, InputTransform] = {}
        self.linears: dict[str, Linear] = {}

    def fit_group(self, group: Group, x: Tensor, residual: Tensor) -> list[Tensor]:
        """Build a group's layers so that they give the teacher's outputs from the student's inputs x, and run them."""
        net = self._teacher.net
        token_weights = here(self._statistics.token_weights[group.name])
        x = self._teacher.as_compute_dtype(x)
        targets = self._targets(group, self._teacher.activations.pop(group.name), residual)
        biased = self._capabilities.new_biases or all(net.linears[name].bias is not None for name in group.layers)
        transform, linears = self._solve(group, x, targets, token_weights, biased)
        self.transforms[group.name] = transform

        transform_net = InputTransformNet(transform, net.dtype)
        transformed = in_batches(transform_net, x)
        outputs = []
        for name, layer in linears.items():
            output = in_batches(LinearNet(layer, net.dtype, transform_net.leaves_rotation), transformed)
            if biased:
                wanted_mean = average(targets[name].flatten(0, 1), token_weights)
                bias = wanted_mean - average(output.flatten(0, 1), token_weights)
                layer = replace(layer, bias=halves(bias))
                output.add_(bias.to(output))
            self.linears[name] = layer
            outputs.append(output)
        return outputs

    def _targets(self, group: Group, teacher: GroupActivations, residual: Tensor) -> Tensors:
        """A layer that adds straight to the residual can also undo the error already there."""
        if group.reads_residual or self._teacher.net.config.post_norms:
            return teacher.outputs
        return {
            name: in_batches(_plus_drift, output, teacher.residual, residual, out=output)
            for name, output in teacher.outputs.items()
        }

    def _input_gain(self, group: Group, moments: Moments, weights: Tensors) -> Tensor:
        gain = balancing_gain(moments.mean_squares, column_importance(weights, self._statistics.output_hessians))
        if self._capabilities.rotations:
            return gain * random_signs(len(gain), self._generator)
        return gain if self._teacher.net.config.absorbs_gain(group) else torch.ones_like(gain)

    def _solve(
        self, group: Group, x: Tensor, targets: Tensors, token_weights: Tensor, biased: bool
    ) -> tuple[InputTransform, dict[str, Linear]]:
        tokens = x.flatten(0, 1)
        weights = self._teacher.weights(group)
        if biased:
            moments = Moments.of(tokens, token_weights)
        else:
            moments = Moments(torch.zeros(tokens.shape[1]), gram(tokens, token_weights))
        gain = self._input_gain(group, moments, weights)
        rotated = self._capabilities.rotations and any_quantized(self._forms[name].format for name in weights)

        def to_basis(rows: Tensor) -> Tensor:
            return rotate(rows) if rotated else rows

        hessian = to_basis(to_basis(scale_hessian(moments.covariance, gain)).T)
        output_means = {name: weight @ moments.mean for name, weight in weights.items()}
        del moments

        # The student's inputs differ from the teacher's, so each weight gains a ridge regression of its error on them.
        ridge_factor = torch.linalg.cholesky(damp(hessian, _RIDGE))
        layers = {}
        for name in group.layers:
            error_moment = _error_moment(weights[name], x, targets[name], token_weights, biased)
            correction = torch.cholesky_solve(to_basis(error_moment.mul_(gain)).T, ridge_factor).T
            layers[name] = self._layer(name, correction.add_(to_basis(weights.pop(name) / gain)), output_means[name])
        del ridge_factor, error_moment, correction
        hessian = damp(hessian, INPUT_DAMPING)

        thin = None
        if self._forms[group.layers[0]].compact is Side.INPUT:
            thin, hessian = _share_thin_factor(layers, hessian)
        return InputTransform(halves(gain), rotated, thin), self._fit_layers(layers, Hessian(hessian))

    def _layer(self, name: str, weight: Tensor, output_means: Tensor) -> Layer:
        form = self._forms[name]
        rounding_loss = self._statistics.block_losses().layers[name](Form(form.format)) if form.compact else 0
        return Layer(weight, form, here(self._statistics.output_hessians[name]), rounding_loss, output_means)

    def _fit_layers(self, layers: dict[str, Layer], hessian: Hessian) -> dict[str, Linear]:
        def job(layer: Layer, signs: Tensor) -> Tensors:
            return pack_linear(fit_layer(layer, hessian, signs))

        jobs = [partial(job, layer, random_signs(layer.form.rank or 0, self._generator)) for layer in layers.values()]
        results = cluster.share(jobs, [layer.weight.numel() for layer in layers.values()])
        return {name: unpack_linear(result) for name, result in zip(layers, results, strict=True)}


def _share_thin_factor(layers: dict[str, Layer], hessian: Tensor) -> tuple[ThinFactor, Tensor]:
    """The group's thin factor, and the Hessian of its output. Each layer's weight becomes its second factor."""
    [packed] = cluster.share([lambda: pack_thin(fit_shared_thin_factor(list(layers.values()), hessian))], [1])
    thin = unpack_thin(packed)
    latent = Latent.of(thin, on_input=True)
    regression = latent.regression(hessian)
    for name, layer in layers.items():
        layers[name] = replace(layer, weight=latent.second_factor(layer.weight, regression))
    return thin, damp(latent.hessian(hessian), 1e-6)


def _plus_drift(output: Tensor, teacher_residual: Tensor, student_residual: Tensor) -> Tensor:
    return (teacher_residual - student_residual).add_(output)


def _error_moment(weight: Tensor, x: Tensor, target: Tensor, token_weights: Tensor, centred: bool) -> Tensor:
    """E[e xᵀ], where e is what the teacher's own weights miss of the target on the student's inputs."""
    weight = weight.to(x.dtype)
    errors = in_batches(lambda y, batch: y - functional.linear(batch, weight), target, x).flatten(0, 1)
    if centred:
        errors -= average(errors, token_weights).to(errors)
    return cross(errors, x.flatten(0, 1), token_weights)
