"""Time a loaded model on this machine."""

import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from quant.formats.matrix import Matrix
from runtime_cpu.backends.kernels import Engine
from runtime_cpu.errors import require
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.model import Model
from runtime_cpu.native.library import kernels
from runtime_cpu.native.threads import address

_BANDWIDTH_BYTES = 1 << 29
_CHECKED_TOKENS = 16
Feed = tuple[int, int]
"""The start and stop of the positions that are fed at once."""
TOLERANCE = 0.2  # our kernels agree exactly, ONNX Runtime's to about 0.04, and gibberish scores above 1


@dataclass(frozen=True)
class Workload:
    """With `depth` tokens already cached: a prompt at once, and, from the same depth, tokens one by one."""

    prompt: int = 128
    generate: int = 48
    depth: int = 0
    repeats: int = 5

    def __post_init__(self) -> None:
        require(
            min(self.prompt, self.generate, self.repeats) > 0, "--prompt, --generate and --repeats must be positive"
        )
        require(self.depth >= 0, f"--depth must be 0 or more, not {self.depth}")

    @property
    def context(self) -> int:
        return self.depth + max(self.prompt, self.generate)


def logit_error(logits: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(logits - reference))) / reference.std())


def random_ids(vocab: int, count: int) -> list[int]:
    return np.random.default_rng(0).integers(vocab, size=count).tolist()


def likely_text(engine: Engine, count: int) -> tuple[list[int], np.ndarray]:
    """Distinct tokens that the model itself finds likeliest, and the logits after each, from decoding them one by one.

    Runtimes are compared on these. After random tokens, a 2-bit model can blow one rounding up into other logits.
    """
    ids, rows = [engine.vocab // 64], []
    for position in range(count):
        rows.append(logits := engine.feed(ids[-1:], position, 1)[0])
        unused = logits.copy()
        unused[ids] = -np.inf
        ids.append(int(unused.argmax()))
    return ids[:count], np.stack(rows)


def timed_feeds(workload: Workload) -> list[Feed]:
    """The filling of the cache, then the prefills and the rounds of decoding, each with one more to warm up."""
    depth, rounds = workload.depth, workload.repeats + 1
    decoding = [(at, at + 1) for at in range(depth, depth + workload.generate)]
    return [(0, depth)] * (depth > 0) + [(depth, depth + workload.prompt)] * rounds + decoding * rounds


def latency_figures(workload: Workload, seconds: Sequence[float]) -> dict[str, Any]:
    """Medians over the repeats, from the time of each of `timed_feeds`."""
    prefills, rounds = np.split(np.array(seconds[workload.depth > 0 :]), [workload.repeats + 1])
    first_token, rounds = median(prefills[1:].tolist()), rounds.reshape(-1, workload.generate)[1:]
    return {
        "depth": workload.depth,
        "first_token_seconds": first_token,
        "prefill_tokens_per_second": workload.prompt / first_token,
        "decode_tokens_per_second": workload.generate / median(rounds.sum(1).tolist()),
        "token_seconds_median": float(np.median(rounds)),
        "token_seconds_p95": float(np.percentile(rounds, 95)),
    }


def measure_latency(model: Model, workload: Workload) -> dict[str, Any]:
    """The tokens are random, and none is sampled."""
    engine = model.engine
    require(workload.context <= engine.context, f"this needs {workload.context} tokens of context, of {engine.context}")
    ids = random_ids(engine.vocab, workload.context)

    def timed(start: int, stop: int) -> float:
        began = time.perf_counter()
        engine.feed(ids[start:stop], start, 1)
        return time.perf_counter() - began

    with model.borrowed_cache():
        checked, one_by_one = likely_text(engine, min(_CHECKED_TOKENS, workload.context))
        together = engine.feed(checked, 0, len(checked))
        figures = latency_figures(workload, [timed(*feed) for feed in timed_feeds(workload)])
    return {
        "engine": engine.name,
        "threads": engine.threads,
        **figures,
        "kv_bytes_per_token": engine.kv_bytes_per_token,
        "verified": logit_error(one_by_one, together) <= TOLERANCE,
    }


def peak_rss_bytes() -> int:
    if sys.platform == "linux":  # where getrusage would count the parent's memory from before exec
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matrices_per_token(decoder: Decoder) -> list[Matrix]:
    """Those that every decoded token reads."""
    matrices = [matrix for block in decoder.blocks for matrix in block.matrices()]
    matrices += [block.low_rank_cache.expansion for block in decoder.blocks if block.low_rank_cache]
    return [*matrices, *(decoder.head or decoder.embedding)]


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that these threads read from a buffer far larger than the caches."""
    shares, read, times = np.ones((threads, _BANDWIDTH_BYTES // threads // 64, 64), np.uint8), kernels().read, []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            began = time.perf_counter()
            list(pool.map(lambda share: read(address(share), share.nbytes), shares))
            times.append(time.perf_counter() - began)
    return shares.nbytes / median(times)
