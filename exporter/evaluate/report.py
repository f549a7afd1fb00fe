"""The page of `--report`: an export beside its original. It needs no other file and runs no script."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined

import runtime_cpu
from exporter.evaluate.verification import greedy_reply, sample_prompts
from exporter.models.layout import layout_of
from exporter.nn.layers import BlockNet
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.loading import inspect
from targets.bench.fresh_run import measure_afresh
from targets.gguf import file as gguf
from targets.registry import get_target

_POINTS, _DECADES = 64, 3


def _replies(path: Path) -> dict[str, str]:
    model = runtime_cpu.load(path)
    return {prompt: greedy_reply(model, prompt) for prompt in sample_prompts(model)}


def _spectra(original: Decoder, compressed: Decoder) -> dict[str, list[dict[str, Any]]]:
    """For each kind of layer, curves of a few blocks in the unit square, and where each one's rank falls."""
    curves: dict[str, list[dict[str, Any]]] = {}
    forms, last = layout_of(compressed).blocks, len(original.blocks) - 1
    for index in sorted({0, last // 2, last}):
        for name, linear in BlockNet(original, index, torch.float32).linears.items():
            values = torch.linalg.svdvals(linear.dense().cpu())
            drops = (-(values / values[0]).log10() / _DECADES).nan_to_num(1).clamp(0, 1).tolist()
            places = sorted({round((len(drops) - 1) * (step / _POINTS) ** 1.5) for step in range(_POINTS + 1)})
            rank = forms[index][name].rank
            cut = rank and (min(rank, len(drops)) / len(drops), drops[min(rank, len(drops)) - 1])
            points = [(at / len(drops), drops[at]) for at in places]
            curves.setdefault(name, []).append({"block": index, "points": points, "cut": cut, "count": len(drops)})
    return curves


def _layers(decoder: Decoder) -> list[dict[str, float]]:
    """The stored bits for each of the original's weights."""
    shapes = decoder.config.shapes(decoder.config.full_cache)
    return [
        {
            name: 8 * sum(m.codes.size for segment in linear.segments for m in segment) / math.prod(shapes[name])
            for name, linear in block.linears.items()
        }
        for block in decoder.blocks
    ]


def render_report(
    summary: dict[str, Any], bundles: dict[str, Bundle], original: Decoder, problem: str | None, scratch: Path
) -> str:
    first, path = next(iter(bundles.values())), scratch / "original.gguf"
    gguf.write(replace(first, decoder=original), path)
    columns = [inspect(path) | measure_afresh(path) | {"target": "original, 16 bits", "replies": _replies(path)}]
    columns[0] |= {"perplexity": summary["original_perplexity"], "kl_divergence": 0, "top1_agreement": 1}
    for output in summary["outputs"]:
        columns.append(
            output | {"replies": _replies(Path(output["path"])) if get_target(output["target"]).has_runtime() else {}}
        )
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("report.html").render(
        summary=summary,
        columns=columns,
        problem=problem,
        bits=_layers(first.decoder),
        spectra=_spectra(original, first.decoder),
    )
