"""svdllm bench"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from exporter import GateError
from exporter.cli.shared import Bits, Json, KvRatio, Ratio, Rows, megabytes, show, speed_row
from exporter.job.options import Options, parse_bytes
from runtime_cpu.errors import require
from runtime_cpu.io.files import user_path
from targets.bench.records import Benchmark, Run

_THROTTLING = {True: "THROTTLED", False: "not throttled", None: "the device does not report throttling"}


@dataclass(frozen=True)
class _Gates:
    min_decode: float | None
    max_first_token: float | None
    max_ram: float | None

    def check(self, on: str) -> None:
        is_measured = not on.startswith(("qemu:", "estimate"))
        limits = {"--min-decode": self.min_decode, "--max-first-token": self.max_first_token, "--max-ram": self.max_ram}
        for option, limit in limits.items():
            if limit is not None:
                require(limit > 0, f"{option} must be positive, not {limit}")
                require(is_measured, f"{option} needs a measurement, not --on {on}")

    def missed(self, run: Run, peak: int | None) -> Iterator[str]:
        if not run["verified"] and "device" in run:
            yield "the device's logits differ from this machine's"
        elif not run["verified"]:
            yield "decoding differs from prefill"
        rate = run["decode_tokens_per_second"]
        if self.min_decode and rate and rate < self.min_decode:
            yield f"decoding runs at {rate:.1f} tokens/s, under --min-decode {self.min_decode:g}"
        seconds = run.get("first_token_seconds")
        if self.max_first_token and seconds and seconds > self.max_first_token:
            yield f"the first token takes {seconds:.3g} s, over --max-first-token {self.max_first_token:g}"
        if self.max_ram and peak and peak > self.max_ram:
            yield f"RAM peaks at {megabytes(peak)}, over --max-ram {megabytes(self.max_ram)}"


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
    gates = _Gates(min_decode, max_first_token, parse_bytes("max-ram", max_ram))
    gates.check(on)
    require((file is None) != (shape is None), "give either FILE or --shape CONFIG")
    require(shape or (bits, ratio, kv_ratio) == (None, None, None), "--bits, --ratio and --kv-ratio go with --shape")
    options = Options(bits=4 if bits is None else bits, ratio=ratio, kv_ratio=kv_ratio)
    from exporter.evaluate.benchmark import Subject, benchmark, benchmark_on, estimate, random_bundle
    from targets.bench.workload import Workload

    workloads = [Workload(prompt, generate, tokens, repeats) for tokens in depth or [0]]
    thread_counts: Sequence[int | None] = threads or [None]
    if shape:
        subject = Subject.of_bundle(random_bundle(user_path(shape), options))
    else:
        assert file
        subject = Subject.of_export(user_path(file))
    if on == "local":
        result = benchmark(subject, thread_counts, workloads)
    elif on == "estimate":
        result = estimate(subject)
    else:
        result = benchmark_on(on, subject, thread_counts, workloads)

    missed: list[str] = []
    for run in result["runs"]:
        missed += gates.missed(run, run.get("peak_rss_bytes", result["peak_rss_bytes"]))
    result["missed"] = list(dict.fromkeys(missed))
    show(dict(result), as_json, _rows(result))
    if missed:
        raise GateError("; ".join(result["missed"]), dict(result))


def _run_rows(run: Run) -> Rows:
    if run.get("emulated"):
        yield "Engine", f"{run['engine']} on {run['device']}: emulated, so nothing is timed"
        return
    place = f" on {run['device']}" if "device" in run else ""
    yield "Engine", f"{run['engine']}{place}, {run['threads']} threads, {run['depth']} tokens deep"
    yield speed_row(dict(run))
    first = 1000 * run["first_token_seconds"]
    median = 1000 * run["token_seconds_median"]
    slow = 1000 * run["token_seconds_p95"]
    yield "Latency", f"first token {first:.1f} ms; then median {median:.2f} ms, 95th percentile {slow:.2f} ms"
    if "bandwidth_share" in run:
        measured = f"{run['memory_bytes_per_second'] / 1e9:.1f} GB/s measured"
        yield "Bandwidth", f"{run['bandwidth_share']:.0%} of the {measured} (caches can lift it past 100%)"
    if "device" in run:
        temperature = f"; {run['celsius']:.0f} °C" if run["celsius"] else ""
        yield "CPU features", " ".join(run["cpu_features"])
        yield "Heat", _THROTTLING[run["throttled"]] + temperature


def _verdict(result: Benchmark) -> str:
    if "device" not in result:
        return "decoding matches prefill" if result["verified"] else "NO: decoding does not match prefill"
    error = max(run["logit_error"] for run in result["runs"])
    return f"{'yes' if result['verified'] else 'NO'}: logit error {error:.2g} against this machine"


def _rows(result: Benchmark) -> Rows:
    for run in result["runs"]:
        yield from _run_rows(run)
        yield "", ""
    yield "Size", megabytes(result["file_bytes"])
    peak = result.get("peak_rss_bytes")
    if peak:
        yield "Peak RAM", megabytes(peak)
    if "unfactored_decode_tokens_per_second" in result:
        rate = result["unfactored_decode_tokens_per_second"]
        warning = ": factoring SLOWS this model down" if result["slowdown"] else ""
        yield "Unfactored", f"{rate:,.1f} tokens/s decoding in the same formats{warning}"
    if result["runs"]:
        yield "Verified", _verdict(result)
    for board in result.get("estimates", ()):
        rounded_rate = float(f"{board['estimated_decode_tokens_per_second']:.2g}")
        yield "ESTIMATE", f"{board['board']}: up to about {rounded_rate:g} tokens/s decoding (not measured)"
