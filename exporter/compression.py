"""The stages that turn the original into the compressed decoder."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from exporter.fitting import fit
from exporter.layout import Layout
from exporter.options import EFFORTS, Options
from exporter.sensitivity import Sensitivity, measure
from exporter.training import Teacher, recover, tune
from runtime_cpu.description import Decoder


def compress(
    original: Decoder,
    plan: Callable[[Sensitivity], Layout],
    calibration: Tensor,
    training: Tensor,
    options: Options,
    scratch: Path,
) -> Decoder:
    effort, seed = EFFORTS[options.effort], options.seed
    windows = calibration[: effort.fitting_windows]
    found = measure(original, windows, scratch, seed)
    layout, model, steps = plan(found), original, effort.steps
    teacher = Teacher(original, training, steps, seed) if steps else None

    if options.method == "svd-llm" or not layout.quantized:
        model = fit(original, layout.in_floats(), windows, found, options.method, seed)
        if teacher and layout.factored:
            steps = steps // 2 if layout.quantized else steps
            model = recover(model, teacher, steps)
            if not layout.quantized:
                return model
        if layout.quantized:
            found = measure(model, windows, scratch, seed)
    if layout.quantized:
        model = fit(model, layout, windows, found, "auto", seed)
    return tune(model, teacher, steps) if teacher else model
