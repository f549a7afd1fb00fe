"""svdllm bench"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from exporter import GateError
from exporter.cli.shared import Bits, Json, KvRatio, Ratio, Rows, megabytes, show, speed_row
from exporter.job.options import Options, parse_bytes
from runtime_cpu.errors import require


def command(
    file: Annotated[Path | None, Argument(help="An exported file or folder.", show_default=False)] = None,
    shape: Annotated[Path | None, Option(help="In place of FILE: a config.json, timed with random weights.")] = None,
    bits: Bits = None,
    ratio: Ratio = None,
    kv_ratio: KvRatio = None,
    threads: Annotated[list[int] | None, Option(help="Default: the fast cores. Repeat to sweep.")] = None,
    depth: Annotated[list[int] | None, Option(help="Tokens already in the cache. Repeat to sweep.")] = None,
    prompt: Annotated[int, Option(help="Tokens to prefill.")] = 128,
    generate: Annotated[int, Option(help="Tokens to decode.")] = 48,
    repeats: int = 5,
    on: Annotated[
        str, Option(help="local, ssh://HOST, adb://SERIAL, qemu:CPU, or estimate for some boards.")
    ] = "local",
    min_decode: Annotated[float | None, Option(help="Fail below this many tokens a second.")] = None,
    max_first_token: Annotated[float | None, Option(help="Fail if the prompt takes more seconds than this.")] = None,
    max_ram: Annotated[str | None, Option(help="Fail above this peak of RAM, as in 200MB.")] = None,
    as_json: Json = False,
) -> None:
    """Time prefill and decoding, here or on a device, and check the logits."""
    gates = {"min-decode": min_decode, "max-first-token": max_first_token, "max-ram": parse_bytes("max-ram", max_ram)}
    for name, limit in gates.items():
        require(limit is None or limit > 0, f"--{name} must be positive, not {limit}")
        require(
            limit is None or not on.startswith(("qemu:", "estimate")), f"--{name} needs a measurement, not --on {on}"
        )
    require((file is None) != (shape is None), "give either FILE or --shape CONFIG")
    require(shape or (bits, ratio, kv_ratio) == (None,) * 3, "--bits, --ratio and --kv-ratio go with --shape")
    options = Options(bits=4 if bits is None else bits, ratio=ratio, kv_ratio=kv_ratio)
    from exporter.evaluate.benchmark import benchmark, benchmark_on, random_bundle
    from targets.bench.latency import Workload

    workloads = [Workload(prompt, generate, tokens, repeats) for tokens in depth or [0]]
    subject = random_bundle(shape, options) if shape else file
    assert subject is not None
    measure = benchmark if on == "local" else partial(benchmark_on, on)
    figures = measure(subject, [*threads] if threads else [None], workloads)
    figures["missed"] = list(dict.fromkeys(_missed(figures, *gates.values())))
    show(figures, as_json, _rows(figures))
    if figures["missed"]:
        raise GateError("; ".join(figures["missed"]), figures)


def _missed(figures: dict[str, Any], decode: float | None, first: float | None, ram: float | None) -> Iterator[str]:
    for run in figures["runs"]:
        if not run["verified"]:
            yield (
                "the device's logits differ from this machine's" if "device" in run else "decoding differs from prefill"
            )
        if decode and run["decode_tokens_per_second"] < decode:
            yield f"decoding runs at {run['decode_tokens_per_second']:.1f} tokens/s, under --min-decode {decode:g}"
        if first and run["first_token_seconds"] > first:
            yield f"the first token takes {run['first_token_seconds']:.3g} s, over --max-first-token {first:g}"
        if ram and (peak := run.get("peak_rss_bytes") or figures["peak_rss_bytes"]) > ram:
            yield f"RAM peaks at {megabytes(peak)}, over --max-ram {megabytes(ram)}"


def _run_rows(run: dict[str, Any]) -> Rows:
    if run.get("emulated"):
        yield "Engine", f"{run['engine']} on {run['device']}: emulated, so nothing is timed"
        return
    place = f" on {run['device']}" if "device" in run else ""
    yield "Engine", f"{run['engine']}{place}, {run['threads']} threads, {run['depth']} tokens deep"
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
    if "device" in run:
        yield "CPU features", " ".join(run["cpu_features"])
        state = {True: "THROTTLED", False: "not throttled", None: "the device does not report throttling"}
        yield "Heat", state[run["throttled"]] + (f"; {run['celsius']:.0f} °C" if run["celsius"] else "")


def _rows(figures: dict[str, Any]) -> Rows:
    for run in figures["runs"]:
        yield from _run_rows(run)
        yield "", ""
    yield "Size", megabytes(figures["file_bytes"])
    if figures.get("peak_rss_bytes"):
        yield "Peak RAM", megabytes(figures["peak_rss_bytes"])
    if rate := figures.get("unfactored_decode_tokens_per_second"):
        flag = ": factoring SLOWS this model down" * figures["slowdown"]
        yield "Unfactored", f"{rate:,.1f} tokens/s decoding in the same formats{flag}"
    if "logit_error" in figures:
        yield (
            "Verified",
            f"{'yes' if figures['verified'] else 'NO'}: logit error {figures['logit_error']:.2g} against this machine",
        )
    elif figures["runs"]:
        yield "Verified", "decoding matches prefill" if figures["verified"] else "NO: decoding does not match prefill"
    for entry in figures.get("estimates", ()):
        rate = entry["estimated_decode_tokens_per_second"]
        yield "ESTIMATE", f"{entry['board']}: up to about {float(f'{rate:.2g}'):g} tokens/s decoding (not measured)"
