"""svdllm bench"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from exporter.cli.shared import Bits, Json, KvRatio, Ratio, Rows, megabytes, show, speed_row
from exporter.options import Options
from runtime_cpu.errors import require


def command(
    file: Annotated[Path | None, Argument(help="An exported GGUF file or ONNX folder.", show_default=False)] = None,
    shape: Annotated[Path | None, Option(help="In place of FILE: a config.json, timed with random weights.")] = None,
    bits: Bits = None,
    ratio: Ratio = None,
    kv_ratio: KvRatio = None,
    threads: Annotated[list[int] | None, Option(help="Default: the fast cores. Repeat to sweep.")] = None,
    depth: Annotated[list[int] | None, Option(help="Tokens already in the cache. Repeat to sweep.")] = None,
    prompt: Annotated[int, Option(help="Tokens to prefill.")] = 128,
    generate: Annotated[int, Option(help="Tokens to decode.")] = 48,
    repeats: int = 5,
    on: Annotated[str, Option(help="Where to run: only local so far.")] = "local",
    as_json: Json = False,
) -> None:
    """Time prefill and decoding, and check that the two agree."""
    require(on == "local", f"--on {on} is not supported; only local is")
    require((file is None) != (shape is None), "give either FILE or --shape CONFIG")
    require(shape or (bits, ratio, kv_ratio) == (None,) * 3, "--bits, --ratio and --kv-ratio go with --shape")
    options = Options(bits=4 if bits is None else bits, ratio=ratio, kv_ratio=kv_ratio)
    from exporter.benchmark import benchmark, random_bundle
    from targets.latency import Workload

    workloads = [Workload(prompt, generate, tokens, repeats) for tokens in depth or [0]]
    subject = random_bundle(shape, options) if shape else file
    assert subject is not None
    figures = benchmark(subject, [*threads] if threads else [None], workloads)
    show(figures, as_json, _rows(figures))
    if not figures["verified"]:
        raise Exit(1)


def _rows(figures: dict[str, Any]) -> Rows:
    for run in figures["runs"]:
        yield "Engine", f"{run['engine']}, {run['threads']} threads, {run['depth']} tokens deep"
        yield speed_row(run)
        first, usual, slow = (
            1000 * run[key] for key in ("first_token_seconds", "token_seconds_median", "token_seconds_p95")
        )
        yield "Latency", f"first token {first:.1f} ms; then median {usual:.2f} ms, 95th percentile {slow:.2f} ms"
        if "bandwidth_share" in run:
            rate = run["memory_bytes_per_second"] / 1e9
            yield (
                "Bandwidth",
                f"{run['bandwidth_share']:.0%} of the {rate:.1f} GB/s measured (caches can lift it past 100%)",
            )
        yield "", ""
    yield "Size", megabytes(figures["file_bytes"])
    yield "Peak RAM", megabytes(figures["peak_rss_bytes"])
    yield "Verified", "decoding matches prefill" if figures["verified"] else "NO: decoding does not match prefill"
