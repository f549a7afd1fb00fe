"""Choose the next token from logits.

1. The repeat penalty, as in llama.cpp and transformers: a recent token's logit is divided by it if positive, and
   multiplied by it if negative. 1 is off, and so is 0, which a C struct holds when the field is left out.
2. At temperature 0, the likeliest token.
3. Otherwise the `top_k` likeliest tokens (0 for all) get the weights exp(logit / temperature), and one is drawn from
   the fewest of them that reach `top_p`.

The sampler's memory holds, four bytes each: recent[RECENT], scores[vocab], ids[vocab], is_recent[vocab]. The host
writes the context's last tokens to `recent`, and their count to `drawn`. `is_recent` is zero between calls.
"""

from typing import Any

import numpy as np

from runtime_cpu.kernels.dsl.compiler import ensure, routine
from runtime_cpu.kernels.dsl.memory import Ptr, pointer, record
from runtime_cpu.kernels.dsl.vector import lane
from runtime_cpu.kernels.ops.floats import LANES, exp, floats, largest_lane, load, smaller, sum_of_lanes
from runtime_cpu.kernels.records import RECENT, Sampler, Status

_ARGUMENT = int(Status.ARGUMENT)
_NOT_FINITE = int(Status.NOT_FINITE)
_INFINITY = float("inf")
_LARGE = 1e30


@routine
def _replace_least(scores: Ptr, ids: Ptr, size: int, score: Any, token: Any) -> None:
    """`scores[size]` is a min-heap, and `ids` moves with it."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and scores[child + 1] < scores[child]:
            child += 1
        if scores[child] >= score:
            break
        scores[node] = scores[child]
        ids[node] = ids[child]
        node = child
    scores[node] = score
    ids[node] = token


@routine
def _keep_likeliest(logits: Ptr, vocab: int, skipped: Ptr, scores: Ptr, ids: Ptr, size: int) -> bool:
    """Fill the heap with the best tokens that are not `skipped`. Returns whether all the logits are finite."""
    nan_check = floats(0)  # 0 × x is NaN unless x is finite
    for index in range(size):
        scores[index] = -_INFINITY
    for start in range(0, vocab, LANES):
        if start + LANES <= vocab:
            nan_check += load(logits + start) * 0.0
            if lane(largest_lane(load(logits + start)), 0) <= scores[0]:
                continue
        for token in range(start, smaller(start + LANES, vocab)):
            nan_check += logits[token] * 0.0
            if logits[token] > scores[0] and not skipped[token]:
                _replace_least(scores, ids, size, logits[token], token)
    return lane(sum_of_lanes(nan_check), 0) == 0


@routine
def _penalized(logit: float, penalty: float) -> Any:
    score = logit / penalty if logit > 0 else logit * penalty
    if score > _LARGE:
        score = _LARGE
    if score < -_LARGE:
        score = -_LARGE
    return np.float32(score)


@routine
def _sort_heap(scores: Ptr, ids: Ptr, size: int) -> None:
    """Best first."""
    for last in range(size - 1, 0, -1):
        score = scores[last]
        token = np.int64(ids[last])
        scores[last] = scores[0]
        ids[last] = ids[0]
        _replace_least(scores, ids, last, score, token)


@routine
def _draw(scores: Ptr, size: int, temperature: float, top_p: float, uniform: float) -> int:
    """An index into the sorted `scores[size]`, which become running sums of their weights."""
    best = scores[0]
    total = 0.0
    for index in range(size):
        total += lane(exp(floats((scores[index] - best) / temperature)), 0)
        scores[index] = total
    chosen = 0
    while chosen + 1 < size and scores[chosen] < np.float32(top_p * total):
        chosen += 1
    point = uniform * scores[chosen]
    while chosen > 0 and scores[chosen - 1] >= point:
        chosen -= 1
    return chosen


def sample(address: int, logits_address: int) -> None:
    sampler = record(address, Sampler)
    vocab = sampler.vocab
    temperature = sampler.temperature
    penalty = sampler.repeat_penalty
    ensure(0 <= temperature < _INFINITY and 0 <= penalty < _LARGE and 0 < sampler.top_p <= 1, _ARGUMENT)
    ensure(sampler.top_k >= 0, _ARGUMENT)
    logits = pointer(logits_address, np.float32)
    recent = pointer(sampler.memory, np.int32)
    scores = pointer(sampler.memory, np.float32) + RECENT
    ids = recent + RECENT + vocab
    is_recent = ids + vocab
    size = smaller(sampler.top_k or vocab, vocab) if temperature else 1
    recent_count = sampler.drawn if penalty > 0 and penalty != 1 else 0

    for index in range(recent_count):
        ensure(0 <= recent[index] < vocab, _ARGUMENT)
    for index in range(recent_count):
        is_recent[recent[index]] = 1
    is_finite = _keep_likeliest(logits, vocab, is_recent, scores, ids, size)
    for index in range(recent_count):
        token = np.int64(recent[index])
        score = _penalized(logits[token], penalty)
        if is_recent[token] and score > scores[0]:
            _replace_least(scores, ids, size, score, token)
        is_recent[token] = 0  # so a token counts once, however often it occurs
    ensure(is_finite, _NOT_FINITE)

    _sort_heap(scores, ids, size)
    chosen = _draw(scores, size, temperature, sampler.top_p, sampler.uniform) if temperature else 0
    sampler.token = ids[chosen]
