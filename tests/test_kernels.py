"""Every kernel on every instruction set that this processor has, against NumPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.layout import random_matrices
from quant.formats import E8P, FLOAT16, FORMATS
from quant.matrix import Matrix
from quant.rotation import rotate
from runtime_cpu.description import CacheShape, Inlet
from runtime_cpu.engine import KernelEngine
from runtime_cpu.native import instruction_sets, kernels
from runtime_cpu.program import Product, Program, Source
from runtime_cpu.team import Team
from targets.latency import logit_error
from tests import tiny

every_isa = pytest.mark.parametrize("isa", instruction_sets())


def multiply(isa, matrix, x, bias=None, threads=2, **preparation):
    program = Program(len(x), threads)
    values, out = program.buffer("x", x.shape[1]), program.buffer("out", matrix.rows)
    values[:] = x
    program.products([Product(Source(values[:, : matrix.columns], **preparation), matrix, out, bias)])
    Team(kernels(isa), threads, program.work_bytes, program.private_bytes).run(program.finish(), len(x))
    return out


def exact_bytes(rng, tokens, columns):
    """Activations that int8 holds exactly."""
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, 0] = 127
    return x


@every_isa
@pytest.mark.parametrize("name", FORMATS)
@given(
    tiles=st.integers(1, 9), steps=st.integers(1, 7), tokens=st.sampled_from([1, 2, 6, 13]), seed=st.integers(0, 999)
)
def test_product_matches_the_numpy_decoder(isa, name, tiles, steps, tokens, seed):
    rng = np.random.default_rng(seed)
    matrix = random_matrices(seed)(FORMATS[name], 16 * tiles, 32 * steps)
    x, bias = exact_bytes(rng, tokens, matrix.columns), rng.standard_normal(matrix.rows).astype(np.float16)
    wanted = x.astype(np.float64) @ matrix.dense().T + bias
    assert np.abs(multiply(isa, matrix, x, bias) - wanted).max() <= 2e-6 * np.abs(wanted).max()


@every_isa
def test_every_e8p_code_decodes_exactly(isa):
    codes = np.arange(65536, dtype="<u2").view(np.uint8).reshape(-1, 1, 64, 2).transpose(0, 1, 3, 2).copy()
    matrix = Matrix.pack(E8P, Matrix(E8P, codes, np.ones(16384)).dense(), np.ones(16384))
    assert np.array_equal(multiply(isa, matrix, 127 * np.eye(32, dtype=np.float32)), 127 * matrix.dense().T)


@every_isa
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", ["int4", "int5", "int8"])
def test_extreme_values_do_not_saturate(isa, name, tokens):
    entry = FORMATS[name]
    top = 2**entry.bits - 1 - entry.zero
    matrix = Matrix.pack(entry, np.full((16, 65536), top), np.ones(16))
    assert np.allclose(multiply(isa, matrix, np.full((tokens, 65536), -127, np.float32)), -127 * top * 65536)


@every_isa
@pytest.mark.parametrize("width", [32, 96, 576, 1024, 1376])
def test_gate_norm_and_rotation_match_numpy(isa, width):
    rng = np.random.default_rng(0)
    x, gain = 4 * rng.standard_normal((3, 2 * width), np.float32), rng.standard_normal(width).astype(np.float16)
    identity, inlet, (gate, up) = Matrix.from_floats(np.eye(width, dtype="f4")), Inlet(gain, True), np.hsplit(x, 2)
    normed = gate / np.sqrt(np.square(gate).mean(1, keepdims=True) + 0.5)
    assert np.allclose(multiply(isa, identity, x, inlet=inlet, epsilon=0.5), rotate(normed * gain), atol=1e-5)
    gated = gate / (1 + np.exp(-gate)) * up
    assert np.allclose(multiply(isa, identity, x, inlet=inlet, gated=True), rotate(gated * gain), atol=1e-4)


@every_isa
def test_every_finite_half_widens_exactly(isa):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 32)
    matrix = Matrix.pack(FLOAT16, halves, np.ones(len(halves)))
    assert np.array_equal(multiply(isa, matrix, np.eye(32, dtype=np.float32)), halves.T)


MODELS = {
    **{name: lambda name=name: tiny.random_bundle(name) for name in FORMATS},
    "whole, full cache, untied": lambda: tiny.random_bundle("int4", None, tiny.CONFIG.full_cache, tied=False),
    "one cache head": lambda: tiny.random_bundle("f16", cache=CacheShape(1, 48)),
    "mixed": tiny.mixed_bundle,
}


@every_isa
@pytest.mark.parametrize("model", MODELS)
def test_model_matches_pytorch_and_decoding_matches_prefill(isa, model):
    decoder, ids = MODELS[model]().decoder, tiny.token_ids(210)
    engine = KernelEngine(decoder, 2, 256, isa)
    together = engine.feed(ids, 0, len(ids))
    assert logit_error(together, tiny.pytorch_logits(decoder, ids)) < (
        1e-5 if model in ("f16", "one cache head") else 0.04
    )
    assert np.array_equal(np.concatenate([engine.feed([token], at, 1) for at, token in enumerate(ids)]), together)
    assert np.array_equal(engine.feed(ids[70:], 70, 3), together[-3:])


def test_results_do_not_depend_on_threads_or_instruction_set():
    decoder, ids = tiny.mixed_bundle().decoder, tiny.token_ids(150)

    def logits(isa, threads):
        engine = KernelEngine(decoder, threads, 256, isa)
        return np.concatenate([engine.feed(ids[:-1], 0, 149), engine.feed(ids[-1:], 149, 1)])

    wanted = logits("portable", 1)
    for isa in instruction_sets():
        for threads in (1, 3, 8):
            assert np.array_equal(logits(isa, threads), wanted), (isa, threads)
