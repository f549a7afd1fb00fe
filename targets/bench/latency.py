"""Time a loaded model on this machine."""

import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from quant.formats.matrix import Matrix
from runtime_cpu.backends.engine import Engine
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.memory import address
from runtime_cpu.model import Model
from runtime_cpu.native.library import kernels
from targets.bench.records import Latency, Run
from targets.bench.reference import STOCK_TOLERANCE, Agreement, Reference, likely_text, logit_error, sampled
from targets.bench.workload import Workload

__all__ = [
    "Workload",
    "likely_text",
    "logit_error",
    "matrices_per_token",
    "measure_latency",
    "memory_bandwidth",
    "peak_rss_bytes",
    "time_unchecked",
]

_BANDWIDTH_BYTES = 1 << 29
_BANDWIDTH_ROUNDS = 7
_CACHE_LINE_BYTES = 64


def _time_feeds(engine: Engine, ids: Sequence[int], workload: Workload) -> tuple[Latency, NDArray]:
    """Also gives the sampled logits of the checked feeds."""
    seconds = []
    rows = []
    for feed in workload.feeds():
        began = time.perf_counter()
        logits = engine.feed(ids[feed.start : feed.stop], feed.start, 1)
        seconds.append(time.perf_counter() - began)
        if feed.checked:
            rows.append(sampled(logits))
    return workload.latency(seconds), np.concatenate(rows)


def time_unchecked(model: Model, workload: Workload) -> Latency:
    """On random tokens."""
    workload.require_fit(model.engine.context)
    ids = np.random.default_rng(0).integers(model.engine.vocab, size=workload.context).tolist()
    with model.borrowed_cache():
        return _time_feeds(model.engine, ids, workload)[0]


def measure_latency(
    model: Model, workload: Workload, tolerance: float = STOCK_TOLERANCE, long_threshold: int = 0
) -> Run:
    """Time a workload, and check the logits that the timed calls themselves returned."""
    engine = model.engine
    workload.require_fit(engine.context)
    with model.borrowed_cache():
        reference = Reference.compute(engine, workload, long_threshold)
        latency, logits = _time_feeds(engine, reference.ids, workload)
    agreement = Agreement.of(logits, reference.wanted(workload.feeds()))
    return {
        "engine": engine.name,
        "threads": engine.threads,
        "depth": workload.depth,
        **latency,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
        "logit_error": agreement.error,
        "verified": agreement.is_within(tolerance) and reference.decoded.is_within(tolerance),
    }


def peak_rss_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's memory from before exec
        kilobytes = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]
        return 1024 * int(kilobytes)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matrices_per_token(decoder: Decoder) -> list[Matrix]:
    """Those that every decoded token reads."""
    matrices = [matrix for block in decoder.blocks for matrix in block.matrices()]
    matrices += [block.low_rank_cache.expansion for block in decoder.blocks if block.low_rank_cache]
    return [*matrices, *(decoder.head or decoder.embedding)]


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that these threads read from a buffer far larger than the caches."""
    lines = _BANDWIDTH_BYTES // threads // _CACHE_LINE_BYTES
    shares = np.ones((threads, lines * _CACHE_LINE_BYTES), np.uint8)
    read = kernels().read
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_BANDWIDTH_ROUNDS):
            began = time.perf_counter()
            list(pool.map(lambda share: read(address(share), share.nbytes), shares))
            seconds.append(time.perf_counter() - began)
    return shares.nbytes / median(seconds)
