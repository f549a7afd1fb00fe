from itertools import accumulate

import numpy as np
import pytest
import torch

from quant.formats import FORMATS, bfloat16
from quant.formats.matrix import Matrix
from quant.formats.trellis import TRELLIS_FORMATS
from quant.solvers import viterbi
from quant.solvers.ldlq import damp, quantize
from quant.solvers.trellis import search_codebooks

TRELLIS = {entry.name: entry for entry in TRELLIS_FORMATS}
every_format = pytest.mark.parametrize("entry", TRELLIS_FORMATS, ids=TRELLIS)


def random_matrix(entry, rows, columns):
    codes = np.random.default_rng(0).integers(256, size=entry.codes_shape(rows, columns), dtype=np.uint8)
    return Matrix(entry, codes, bfloat16.encode(np.ones(rows)))


def ill_conditioned(size, power=1.0):
    basis = torch.linalg.qr(torch.randn(size, size))[0]
    return basis / torch.arange(1, size + 1) ** power @ basis.T


def weighted_error(weights, matrix, inputs, outputs=None):
    error = weights - torch.tensor(matrix.dense())
    return ((error if outputs is None else outputs @ error) @ inputs * error).sum().item()


def specified_level(entry, step, lane, plane):
    """docs/number-formats.md, a weight at a time."""
    ends = list(accumulate(entry.stream_planes))
    stream = next(number for number, end in enumerate(ends) if plane < end)
    planes = entry.stream_planes[stream]

    def nibble(p):
        p %= 64
        if planes == 2 and len(ends) == 3:
            return step[64 + p % 32] >> 4 * (p // 32) & 15
        return step[64 * (stream // 2) + p] >> 4 * (stream % 2) & 15

    a = nibble(lane) ^ nibble(lane - 2)
    b = a ^ nibble(lane - 1)
    if planes == 1:
        return entry.tables[0][a] + entry.tables[1][b]
    table = plane - (ends[stream] - planes)
    level = entry.tables[table][(a, b, a ^ b)[table]]
    return 2**entry.level_bits - 1 - level if entry.signed and step[lane - 64] >> plane & 1 else level


@every_format
def test_random_bytes_decode_as_specified(entry):
    matrix = random_matrix(entry, 32, 64)
    assert matrix.codes.size == 32 * 64 * entry.bits / 8 == 32 * (entry.row_bytes(64) - 2)
    steps = matrix.codes.reshape(2, 2, -1).tolist()
    wanted = [
        [specified_level(entry, steps[row // 16][c // 32], row % 16 * 4 + c % 32 // 8, c % 8) for c in range(64)]
        for row in range(32)
    ]
    assert matrix.levels().tolist() == wanted
    assert np.array_equal(matrix.take(np.array([17, 0, 31])), matrix.dense()[[17, 0, 31]])
    assert np.array_equal(entry.pack_streams(entry.streams(matrix.codes), entry.signs(matrix.codes)), matrix.codes)


@every_format
def test_tables_fit_the_level_bits(entry):
    levels = search_codebooks(np.array(entry.tables), entry.stream_planes[:1], 0)
    assert (entry.zero if entry.signed else 0) <= levels.min() < levels.max() < 2**entry.level_bits


def exact_least_cost(costs, state):
    """Plain Viterbi in float64 over costs [lane, a, last], round the ring from a state (older, last) back to it."""
    new, last, older = np.indices((16, 16, 16))
    totals = np.full((16, 16), np.inf)
    totals[state] = 0
    for cost in costs:
        totals = (totals[older, last] + cost[new ^ older, last]).min(2).T
    return totals[state]


@pytest.mark.parametrize("planes", [1, 2, 3])
def test_search_finds_the_best_stream_through_its_seam(planes):
    random = np.random.default_rng(planes)
    codebooks = search_codebooks(random.standard_normal((3, 16)), (planes,), 0)
    values = random.standard_normal((4, 16, 4 * planes), np.float32)
    values[0, 3, 1] = 40
    row_gains = random.uniform(30, 60, (4, 16)).astype("f4")
    column_gains = random.uniform(0.5, 1, (4, 4 * planes)).astype("f4") * (4 if planes == 1 else 0.7)
    arguments = values, row_gains, column_gains, codebooks, np.array([planes]), np.zeros(4, int), False
    for block, (rounded, nibbles) in enumerate(zip(*viterbi.encode(*arguments), strict=True)):
        gains = row_gains[block, :, None].astype(float) * column_gains[block]
        by_plane = [x.reshape(16, planes, 4).transpose(1, 0, 2).reshape(planes, 64, 1) for x in (values[block], gains)]
        costs = np.square(by_plane[1] * (by_plane[0] - codebooks[0][:, None])).sum(0).reshape(64, 16, 16)
        least = exact_least_cost(costs, (nibbles[-2], nibbles[-1]))
        assert least - 1 <= np.square(gains * (rounded - values[block])).sum() <= least + 64  # a unit for each lane


@every_format
def test_gaussian_error_is_as_stated(entry):
    x = torch.randn(128, 1024, generator=torch.Generator().manual_seed(0))
    error = np.square(quantize(x, entry, torch.eye(1024)).dense() - x.numpy()).mean()
    assert error == pytest.approx(entry.error, rel=0.03)
    assert 4**-entry.bits < error < 1.6 * 4**-entry.bits


@pytest.mark.parametrize(("name", "rival"), [("trellis2", "e8p"), ("trellis3", "int3"), ("trellis4", "int4")])
@pytest.mark.parametrize("two_sided", [False, True])
def test_beats_the_other_format_of_its_size_under_feedback(name, rival, two_sided):
    torch.manual_seed(0)
    weights = torch.randn(128, 256) * torch.randn(128, 1).mul(0.3).exp()
    inputs = damp(ill_conditioned(256))
    outputs = ill_conditioned(128) if two_sided else None
    ours, theirs = (
        weighted_error(weights, quantize(weights, entry, inputs, outputs), inputs, outputs)
        for entry in (TRELLIS[name], FORMATS[rival])
    )
    assert ours < 0.93 * theirs


@every_format
def test_feedback_lowers_the_weighted_error_across_squares(entry, monkeypatch):
    monkeypatch.setattr("quant.solvers.sweeps._SQUARE", 48)
    torch.manual_seed(0)
    weights, inputs, outputs = torch.randn(128, 160), damp(ill_conditioned(160)), ill_conditioned(128)
    plain, one_sided, two_sided = (
        weighted_error(weights, quantize(weights, entry, *hessians), inputs, outputs)
        for hessians in ([torch.eye(160)], [inputs], [inputs, outputs])
    )
    assert two_sided < 0.85 * one_sided < 0.65 * plain


def test_important_rows_get_less_error():
    torch.manual_seed(0)
    weights, importance = torch.randn(16, 2048), torch.tensor([8.0, 1.0]).repeat(8)
    matrix = quantize(weights, TRELLIS["trellis2"], torch.eye(2048), importance)
    errors = np.square(matrix.dense() - weights.numpy()).mean(1)
    assert errors[0::2].max() < 0.078 < errors[1::2].min()


@every_format
def test_zero_rows_and_outliers_spoil_no_other_weight(entry):
    torch.manual_seed(0)
    weights = torch.randn(48, 256)
    weights[:17] = 0
    weights[40, 7] = -12
    decoded = quantize(weights, entry, torch.eye(256), torch.eye(48)).dense()
    assert not decoded[:17].any()
    assert decoded[40, 7] < -1.5
    assert np.square(np.delete(decoded - weights.numpy(), 40, 0)[17:]).mean() < 1.2 * entry.error


def test_codes_do_not_depend_on_the_threads(monkeypatch):
    weights = torch.randn(1600, 32, generator=torch.Generator().manual_seed(0))
    codes = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        codes.append(quantize(weights, TRELLIS["trellis2.5"], torch.eye(32)).codes)
    assert np.array_equal(*codes)
