"""The keys of `svdllm bench --json`. docs/latency.md gives their meanings."""

from typing import TypedDict


class Latency(TypedDict):
    first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    token_seconds_median: float
    token_seconds_p95: float


class Sensors(TypedDict):
    cpu_features: list[str]
    throttled: bool | None
    celsius: float | None


class Run(TypedDict, total=False):
    """One workload at one number of threads. Under emulation the rates and the peak are None, and times are absent."""

    engine: str
    threads: int
    depth: int
    kv_bytes_per_token: int
    logit_error: float
    verified: bool

    first_token_seconds: float
    prefill_tokens_per_second: float | None
    decode_tokens_per_second: float | None
    token_seconds_median: float
    token_seconds_p95: float
    peak_rss_bytes: int | None

    # For a GGUF file on this machine
    memory_bytes_per_second: float
    bandwidth_share: float

    # On a device
    device: str
    emulated: bool
    cpu_features: list[str]
    throttled: bool | None
    celsius: float | None


class Estimate(TypedDict):
    board: str
    core: str
    estimated_decode_tokens_per_second: float


class Benchmark(Run, total=False):
    """The first run's figures stand at the top level, but `verified` is of all runs."""

    runs: list[Run]
    file_bytes: int
    unfactored_decode_tokens_per_second: float
    slowdown: bool
    estimates: list[Estimate]
    missed: list[str]
