"""Choose the next token from logits.

At temperature 0, the likeliest token. Otherwise: the penalty off the logits of tokens drawn lately, the temperature,
the `top_k` likeliest tokens (0 for all), then the fewest of those that reach `top_p`.
"""

from typing import Any

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, record
from runtime_cpu.kernels.dsl.vector import lane
from runtime_cpu.kernels.ops.floats import LANES, exp, floats, largest_lane, load, smaller, sum_of_lanes
from runtime_cpu.kernels.records import RECENT, SAMPLER, Status

_ARGUMENT, _NOT_FINITE, _INFINITY = int(Status.ARGUMENT), int(Status.NOT_FINITE), float("inf")


@routine
def _sink(scores: Ptr, ids: Ptr, size: int, score: Any, token: Any) -> None:
    """Replace the least of a heap."""
    at = 0
    while 2 * at + 1 < size:
        child = 2 * at + 1
        child += child + 1 < size and scores[child + 1] < scores[child]
        if scores[child] >= score:
            break
        scores[at], ids[at], at = scores[child], ids[child], child
    scores[at], ids[at] = score, token


@routine
def _likeliest(logits: Ptr, vocab: int, counts: Ptr, penalty: float, scores: Ptr, ids: Ptr, size: int) -> bool:
    """The best `size` after the penalty, best first. Returns whether all the logits are finite."""
    check = floats(0)
    for at in range(size):
        scores[at] = -_INFINITY
    for start in range(0, vocab, LANES):
        if start + LANES <= vocab:
            check += load(logits + start) * 0.0
            if lane(largest_lane(load(logits + start)), 0) <= scores[0]:
                continue
        for token in range(start, smaller(start + LANES, vocab)):
            check += logits[token] * 0.0
            score = np.float32(logits[token] - penalty) if counts[token] else logits[token]
            if score > scores[0]:
                _sink(scores, ids, size, score, token)
    for last in range(size - 1, 0, -1):
        score, displaced = scores[last], np.int64(ids[last])
        scores[last], ids[last] = scores[0], ids[0]
        _sink(scores, ids, last, score, displaced)
    return lane(sum_of_lanes(check), 0) == 0


def sample(address: int, logits: int) -> None:
    sampler = record(address, SAMPLER)
    vocab, temperature, penalty = sampler.vocab, sampler.temperature, sampler.repeat_penalty
    ensure(0 <= temperature < _INFINITY and 0 <= penalty < 1e30 and 0 < sampler.top_p <= 1, _ARGUMENT)
    ensure(sampler.top_k >= 0, _ARGUMENT)
    scores, ids = pointer(sampler.memory, np.float32), pointer(sampler.memory, np.int32) + vocab
    counts, recent = ids + vocab, ids + 2 * vocab
    size, penalty = (smaller(sampler.top_k or vocab, vocab), penalty) if temperature else (1, 0.0)
    ensure(_likeliest(pointer(logits, np.float32), vocab, counts, penalty, scores, ids, size), _NOT_FINITE)
    best, total, chosen = scores[0], 0.0, 0
    for at in range(size if temperature else 0):  # scores become running sums of chances
        total += lane(exp(floats((scores[at] - best) / temperature)), 0)
        scores[at] = total
    while chosen + 1 < size and scores[chosen] < np.float32(sampler.top_p * total):
        chosen += 1
    point = sampler.uniform * scores[chosen]
    while chosen > 0 and scores[chosen - 1] >= point:
        chosen -= 1
    slot = sampler.drawn % RECENT
    counts[recent[slot]] -= sampler.drawn >= RECENT
    counts[ids[chosen]] += 1
    sampler.token = recent[slot] = ids[chosen]
    sampler.drawn += 1
