from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quant.formats import E8P, FORMATS, bfloat16, e8p
from quant.formats.base import GroupFormat
from quant.formats.grid import Grid
from quant.formats.matrix import Matrix
from quant.formats.rotation import rotate
from quant.solvers.e8p import nearest_codeword
from quant.solvers.ldlq import Hessian, damp, quantize

QUANTIZED = [entry for entry in FORMATS.values() if isinstance(entry, GroupFormat)]
CODEWORDS = (e8p.LEVELS - e8p.ZERO) / 2
seeds = st.integers(0, 2**32 - 1)


def test_e8p_is_the_codebook_of_its_definition():
    small = [a for a in product((0.5, 1.5, 2.5), repeat=8) if sum(x * x for x in a) <= 10]
    gaps = ["123", "124", "134", "234", "125", "348"]
    gaps += [a + b for a in "1234" for b in ("56", "57", "58", "67", "68", "78") if a + b != "256"]
    patterns = np.array(small + [[0.5 if str(i + 1) in gap else 1.5 for i in range(8)] for gap in gaps])
    signed = (patterns[:, None] * np.array(list(product((-1, 1), repeat=8)))).reshape(-1, 8)
    even = signed[signed.sum(1) % 2 == 0]
    assert (len(small), len(gaps)) == (227, 29)
    assert len(np.unique(CODEWORDS, axis=0)) == 65536
    assert np.array_equal(np.unique(np.vstack([even + 0.25, even - 0.25]), axis=0), np.unique(CODEWORDS, axis=0))


def test_every_e8p_code_survives_a_round_trip():
    assert np.array_equal(E8P.encode_groups(e8p.LEVELS).view("<u2")[:, 0], np.arange(65536))


@pytest.mark.parametrize("spread", [0.2, 1, 1.3, 4])
def test_e8p_search_equals_brute_force(spread):
    targets = spread * torch.randn(1500, 8, generator=torch.Generator().manual_seed(0))
    found = nearest_codeword(targets)
    best = torch.cdist(targets.double(), torch.tensor(CODEWORDS)).min(1).values
    assert torch.allclose((found - targets).norm(dim=1).double(), best, atol=1e-5)
    levels = (2 * found + e8p.ZERO).numpy().astype(np.uint8)
    assert np.array_equal(E8P.decode_groups(E8P.encode_groups(levels)), levels)


@pytest.mark.parametrize("entry", QUANTIZED, ids=lambda entry: entry.name)
def test_gaussian_error_is_as_the_table_says(entry):
    x = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    error = np.square(quantize(x, entry, torch.eye(1024)).dense() - x.numpy()).mean()
    assert error == pytest.approx(entry.error, rel=0.12 if entry.bits > 4 else 0.03)
    assert entry is not E8P or error <= 0.092


@given(st.sampled_from(QUANTIZED), st.integers(1, 4), st.integers(1, 5), seeds)
def test_random_bytes_unpack_and_pack_to_themselves(entry, tiles, steps, seed):
    codes = np.random.default_rng(seed).integers(256, size=(tiles, steps, entry.bits, 64), dtype=np.uint8)
    values = Matrix(entry, codes, bfloat16.encode(np.ones(16 * tiles))).dense()
    assert np.array_equal(Matrix.pack(entry, values, np.ones(16 * tiles)).codes, codes)


def test_layout_is_as_specified():
    """Row 19, column 45 is weight 5 of group 1 in step 1 of tile 1: the high nibble of that group's third byte."""
    values = np.full((32, 64), -8.0)
    values[19, 45] = 7
    codes = Matrix.pack(FORMATS["int4"], values, np.ones(32)).codes
    assert codes[1, 1, 2, 4 * 3 + 1] == 0xF0
    assert np.count_nonzero(codes) == 1


def test_bfloat16_rounds_as_pytorch_does():
    uppers, lowers = np.arange(1 << 16, dtype=np.uint32) << 16, np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (uppers[:, None] | lowers).view(np.float32)
    wanted = torch.from_numpy(values).bfloat16().float().numpy()
    assert np.array_equal(bfloat16.decode(bfloat16.encode(values)), wanted, equal_nan=True)


def test_bfloat16_weights_of_any_size_are_stored_exactly():
    weights = (torch.randn(16, 32) * torch.logspace(-20, 20, 16)[:, None]).bfloat16().float().numpy()
    assert np.array_equal(Matrix.from_floats(weights).dense(), weights)


@pytest.mark.parametrize("width", [1, 7, 115, 576, 896, 4864, 10920])
def test_rotation_inverts_and_spreads_at_any_width(width):
    x = np.random.default_rng(0).standard_normal((3, width), np.float32)
    assert np.allclose(rotate(rotate(x)), x, atol=1e-4)
    assert np.allclose(np.linalg.norm(rotate(x), axis=1), np.linalg.norm(x, axis=1), rtol=1e-4)
    assert np.abs(rotate(np.eye(1, width, width // 3, np.float32))).max() <= (2 / width) ** 0.5 + 1e-6


@pytest.mark.parametrize("name", ["e8p", "int4"])
def test_feedback_lowers_the_weighted_error(name):
    torch.manual_seed(0)
    weights = torch.randn(128, 96)
    bases = [torch.linalg.qr(torch.randn(size, size))[0] for size in (96, 128)]
    inputs, outputs = (basis / torch.arange(1, len(basis) + 1) @ basis.T for basis in bases)

    def loss(*hessians):
        error = weights - torch.tensor(quantize(weights, FORMATS[name], *map(damp, hessians)).dense())
        return (outputs @ error @ inputs * error).sum()

    assert loss(inputs, outputs) < 0.8 * loss(inputs) < 0.6 * loss(torch.eye(96))


def test_a_shared_hessian_is_factored_once_and_changes_no_code(monkeypatch):
    torch.manual_seed(0)
    weights, x = torch.randn(32, 64), torch.randn(64, 80)
    inputs = damp(x @ x.T)
    wanted = {name: quantize(weights, FORMATS[name], inputs).codes for name in ("e8p", "int4")}
    factored, cholesky = [], torch.linalg.cholesky
    monkeypatch.setattr(torch.linalg, "cholesky", lambda matrix: factored.append(matrix) or cholesky(matrix))
    shared = Hessian(inputs)
    for name, codes in wanted.items():
        assert np.array_equal(quantize(weights, FORMATS[name], shared).codes, codes)
    assert len(factored) == 1


def test_a_new_grid_is_one_line():
    """The example of docs/number-formats.md."""
    entry = Grid(name="int7", bits=7, level_bits=7, zero=64, step=0.057, error=0.0003)
    x = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    matrix = quantize(x, entry, torch.eye(1024))
    assert matrix.codes.size == x.numel() * 7 / 8
    assert np.square(matrix.dense() - x.numpy()).mean() == pytest.approx(entry.error, rel=0.12)
