"""svdllm inspect"""

from typing import TYPE_CHECKING

from exporter.cli.shared import File, Json, Rows, model_rows, show

if TYPE_CHECKING:
    from runtime_cpu.io.figures import Figures


def command(file: File, as_json: Json = False) -> None:
    """Verify a model's checksums, and show its size, settings, ranks and formats."""
    from runtime_cpu.loading import inspect

    figures = inspect(file)
    show(dict(figures), as_json, _rows(figures))


def _rows(figures: Figures) -> Rows:
    yield "Model", f"{figures['name']}, {figures['original_parameters']:,} parameters originally"
    yield from model_rows(dict(figures))
    yield "Checksums", figures["checksums"]
    yield "Settings", ", ".join(f"{key}={value}" for key, value in figures["settings"].items() if value is not None)
    for index, layers in enumerate(figures["layers"]):
        yield f"Block {index}", ", ".join(f"{name} {form}" for name, form in layers.items())
