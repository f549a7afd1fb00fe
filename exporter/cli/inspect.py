"""svdllm inspect"""

from typing import Any

from exporter.cli.shared import File, Json, Rows, model_rows, show


def command(file: File, as_json: Json = False) -> None:
    """Show a model's size, settings, ranks and formats."""
    from runtime_cpu.loading import inspect

    figures = inspect(file)
    show(figures, as_json, _rows(figures))


def _rows(figures: dict[str, Any]) -> Rows:
    yield "Model", f"{figures['name']}, {figures['original_parameters']:,} parameters originally"
    yield from model_rows(figures)
    yield "Settings", ", ".join(f"{key}={value}" for key, value in figures["settings"].items() if value is not None)
    for index, layers in enumerate(figures["layers"]):
        yield f"Block {index}", ", ".join(f"{name} {form}" for name, form in layers.items())
