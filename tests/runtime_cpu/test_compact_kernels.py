"""The permutations of compact factors, which the kernels check by themselves: the C library has no other check."""

import numpy as np
import pytest

from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.errors import InputError
from runtime_cpu.kernels.records import Status
from targets.bench.latency import logit_error
from tests import tiny

both_sides = pytest.mark.parametrize("side", ["input", "output"])


def thin_factor(decoder, side):
    """One that leaves 32 of 96 channels to the rest."""
    block = decoder.blocks[0]
    return block.transforms["attention"].thin if side == "input" else block.linears["down"].thin


@both_sides
@pytest.mark.parametrize(
    "rest", [np.arange(32), np.arange(64, 96), np.arange(0, 96, 3), np.r_[17:33, 34:50]], ids=lambda rest: rest[1]
)
def test_runs_of_pivots_of_any_length_match_pytorch(side, rest):
    decoder = tiny.compact_bundle("f16").decoder
    thin_factor(decoder, side).rest[:] = rest
    ids = tiny.token_ids(9)
    logits = KernelEngine(decoder, 1, 16).feed(ids, 0, len(ids))
    assert logit_error(logits, tiny.pytorch_logits(decoder, ids)) < 1e-5


@both_sides
@pytest.mark.parametrize("damage", [{0: -1}, {-1: 96}, {-1: 2**31 - 1}, {3: 0, 4: 0}, {5: 95}])
def test_a_damaged_permutation_is_refused(side, damage):
    decoder = tiny.compact_bundle("int4").decoder
    thin_factor(decoder, side).rest[list(damage)] = list(damage.values())
    with pytest.raises(InputError, match=f"status {Status.DAMAGED.value}"):
        KernelEngine(decoder, 1, 16)


@both_sides
def test_a_permutation_that_changes_after_loading_is_not_read_again(side):
    decoder = tiny.compact_bundle("int4").decoder
    ids = tiny.token_ids(9)
    engine = KernelEngine(decoder, 1, 16)
    before = engine.feed(ids, 0, len(ids))
    thin_factor(decoder, side).rest[:] = 0
    assert np.array_equal(engine.feed(ids, 0, len(ids)), before)
