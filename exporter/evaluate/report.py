"""The page of `--report`: an export beside its original. It needs no other file and runs no script."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import Tensor

import runtime_cpu
from exporter.evaluate.verification import Figures, greedy_reply, sample_prompts
from exporter.nn.block import BlockNet
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Block, Decoder
from runtime_cpu.loading import inspect
from targets.bench.fresh_run import measure_afresh
from targets.registry import get_target

_POINTS = 64
_DECADES = 3

type Point = tuple[float, float]
"""In the unit square: x is i / n for singular value i of n, and y is log10(σ₀ / σᵢ) / _DECADES."""


@dataclass(frozen=True)
class Spectrum:
    """The singular values of one of the original's matrices."""

    block: int
    count: int
    points: list[Point]
    kept_rank: Point | None
    """None for a matrix that stayed whole."""


def render_report(
    summary: Figures, outputs: dict[str, Path], bundle: Bundle, original: Decoder, problem: str | None, scratch: Path
) -> str:
    """`outputs` has each target's written file, and `bundle` is the first one's model."""
    columns = [_original_column(replace(bundle, decoder=original), summary["original_perplexity"], scratch)]
    for figures in summary["outputs"]:
        name = figures["target"]
        replies = _replies(outputs[name]) if get_target(name).has_runtime() else {}
        columns.append(figures | {"replies": replies})
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("report.html").render(
        summary=summary,
        columns=columns,
        problem=problem,
        bits=[_bits_per_weight(block) for block in bundle.decoder.blocks],
        spectra=_spectra(original, bundle.decoder),
    )


def _original_column(original: Bundle, perplexity: float, scratch: Path) -> Figures:
    path = scratch / "original.gguf"
    get_target("gguf").write(original, path)
    return {
        **inspect(path),
        **measure_afresh(path),
        "target": "original, 16 bits",
        "replies": _replies(path),
        "perplexity": perplexity,
        "kl_divergence": 0,
        "top1_agreement": 1,
    }


def _replies(path: Path) -> dict[str, str]:
    model = runtime_cpu.load(path)
    return {prompt: greedy_reply(model, prompt) for prompt in sample_prompts(model)}


def _spectra(original: Decoder, compressed: Decoder) -> dict[str, list[Spectrum]]:
    """For each kind of layer, in the first, middle and last blocks."""
    spectra: dict[str, list[Spectrum]] = {}
    last = len(original.blocks) - 1
    for index in sorted({0, last // 2, last}):
        groups = compressed.blocks[index].groups.values()
        ranks = {name: group.rank_of(name) for group in groups for name in group.linears}
        for name, linear in BlockNet(original, index, torch.float32).linears.items():
            spectrum = _spectrum(index, linear.dense(), ranks[name])
            spectra.setdefault(name, []).append(spectrum)
    return spectra


def _spectrum(block: int, weight: Tensor, rank: int | None) -> Spectrum:
    values = torch.linalg.svdvals(weight.cpu())
    count = len(values)
    decades_below_largest = -(values / values[0]).log10()
    depths = (decades_below_largest / _DECADES).nan_to_num(1).clamp(0, 1).tolist()
    # The curve falls fastest at its start, so the samples are closest there.
    samples = sorted({round((count - 1) * (step / _POINTS) ** 1.5) for step in range(_POINTS + 1)})
    points = [(index / count, depths[index]) for index in samples]
    if rank is None:
        return Spectrum(block, count, points, None)
    kept = min(rank, count)
    return Spectrum(block, count, points, (kept / count, depths[kept - 1]))


def _bits_per_weight(block: Block) -> dict[str, float]:
    """Each layer's bits of codes, divided by the weights that it has in the original.

    Layers that share a thin factor are charged for it in proportion to those weights.
    """
    weights = {name: math.prod(shape) for name, shape in block.config.shapes().items()}
    bits = {}
    for group in block.groups.values():
        thin = group.transform.thin
        shared_bits = 8 * thin.matrix.codes.size / sum(weights[name] for name in group.linears) if thin else 0
        for name, linear in group.linears.items():
            own_bytes = sum(matrix.codes.size for matrix in linear.matrices())
            bits[name] = 8 * own_bytes / weights[name] + shared_bits
    return bits
