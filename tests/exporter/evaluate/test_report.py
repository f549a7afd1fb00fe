import pytest

from exporter.evaluate import report
from tests import tiny


def test_a_shared_thin_factor_is_counted_once():
    block = tiny.compact_bundle("int4").decoder.blocks[0]
    bits = report._bits_per_weight(block)
    assert bits["gate"] == bits["up"] == pytest.approx(4 * (160 * 64 + 64 * 32 / 2) / (160 * 96))
    assert bits["down"] == pytest.approx(4 * (64 * (96 + 160) - 64**2) / (96 * 160))
    total = sum(bits[name] * rows * columns for name, (rows, columns) in block.config.shapes().items())
    assert total == pytest.approx(8 * sum(matrix.codes.size for matrix in block.matrices()))


def test_spectra_mark_the_rank_of_every_kind_of_factors():
    original = tiny.random_bundle("f16", None, tiny.CONFIG.blocks[0].mixer.full_cache).decoder
    spectra = report._spectra(original, tiny.compact_bundle("int4").decoder)
    ranks = {
        name: [curve.kept_rank and round(curve.kept_rank[0] * curve.count) for curve in spectra[name]]
        for name in ("q", "k", "up", "down")
    }
    assert ranks == {"q": [64, 32], "k": [64, None], "up": [64, 32], "down": [64, 32]}
