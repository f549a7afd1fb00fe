"""Options and output that several commands have in common."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from runtime_cpu.io.files import user_path


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("svdllm-export"))
        raise Exit


Version = Annotated[
    bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
]
File = Annotated[Path, Argument(help="An exported file or folder.", callback=user_path, show_default=False)]
Threads = Annotated[int | None, Option(help="Default: the fast cores. Never more than there are processors.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output, but nothing else.")]
Bits = Annotated[
    float | None,
    Option(help="A budget of 1 to 16 bits per original weight. With --ratio: the bits of every factor (4)."),
]
Ratio = Annotated[float | None, Option(help="Share of the linear layers' parameters REMOVED by factoring.")]
KvRatio = Annotated[
    float | None, Option(help="Share of the KV cache's width removed. Default: 0.25, or 0 with --ratio 0 or --size.")
]

type Rows = Iterable[tuple[str, object]]
"""What a command prints without `--json`: labels and their values."""

_LABEL_WIDTH = 15
_CONTROLS = {code: None for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    """Without the control characters that would let a model's text command the terminal."""
    return text.translate(_CONTROLS)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(figures: dict[str, Any], as_json: bool, rows: Rows) -> None:
    if as_json:
        print(json.dumps(_finite(figures)), flush=True)
        return
    for label, value in rows:
        indented = str(value).replace("\n", "\n" + " " * _LABEL_WIDTH)
        print(printable(label.ljust(_LABEL_WIDTH) + indented).rstrip(), flush=True)


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


def model_rows(figures: dict[str, Any]) -> Rows:
    yield "Size", f"{megabytes(figures['file_bytes'])}, {figures['bits_per_weight']:.2f} bits per original weight"

    removed = figures["parameters_removed"]
    change = f"{abs(removed):.1%} of their parameters {'removed' if removed >= 0 else 'added'}"
    yield "Layers", f"{figures['factored_linears']} factored, {figures['whole_linears']} whole; {change}"

    formats = ", ".join(f"{count} {name}" for name, count in figures["formats"].items())
    yield "Formats", f"{formats}; embedding {' + '.join(figures['embedding_formats'])}"

    cache_bytes = figures["kv_bytes_per_token"]
    yield "Cache", f"{cache_bytes:,} bytes per token; {figures['cache_removed']:.0%} of its width removed"

    weights = megabytes(figures["weights_ram_bytes"])
    working = f"{megabytes(figures['working_ram_bytes'])} to work in, " if "working_ram_bytes" in figures else ""
    yield "RAM", f"{weights} of weights, {working}and {megabytes(1000 * cache_bytes)} per 1,000 tokens"
    yield "Opens in", figures["runtime"]


def speed_row(figures: dict[str, Any]) -> tuple[str, str]:
    decode = figures["decode_tokens_per_second"]
    prefill = figures["prefill_tokens_per_second"]
    return "Speed", f"{decode:,.1f} tokens/s decoding, {prefill:,.0f} tokens/s prefill"
