"""Every kernel on every instruction set that this processor has, against NumPy and PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.allocate.placeholder import random_matrices
from quant.formats import E8P, FLOAT16, FORMATS, bfloat16
from quant.formats.matrix import Matrix
from quant.formats.rotation import hartley, power_of_two, rotate
from quant.formats.trellis import TRELLIS_FORMATS
from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.ir.config import CacheShape
from runtime_cpu.kernels.records import STEP_AT, TEAM_BYTES, Activation, Input, Matmul, Step, Task, TaskKind
from runtime_cpu.memory import address, pages
from runtime_cpu.native.instruction_sets import instruction_sets
from runtime_cpu.native.library import kernels
from targets.bench.latency import logit_error
from tests import tiny

every_isa = pytest.mark.parametrize("isa", instruction_sets())


def filled(record_type, **fields):
    record = np.zeros(1, record_type.dtype)
    for name, value in fields.items():
        record[name] = value
    return record


def multiply(isa, matrix, x, bias=None, **preparation):
    """One step of two tasks: prepare the input, then multiply."""
    x = np.ascontiguousarray(x)
    out = pages(len(x) * matrix.rows, "f4").reshape(len(x), -1)
    row_stride = 64 + 4 * matrix.columns
    rows = pages((len(x) + 8) * row_stride)
    spec = filled(
        Input,
        source=address(x),
        stride=x.shape[1],
        width=matrix.columns,
        columns=matrix.columns,
        is_float=matrix.format.is_float,
        rows=address(rows),
        row_stride=row_stride,
        **preparation,
    )
    matmul = filled(
        Matmul,
        format=list(FORMATS).index(matrix.format.name),
        is_float=matrix.format.is_float,
        codes=address(matrix.codes),
        scales=address(matrix.scales),
        tiles=len(matrix.codes),
        steps=matrix.columns // 32,
        tile_bytes=matrix.codes[0].nbytes,
        input=address(spec),
        bias=address(bias),
        out=address(out),
        out_stride=matrix.rows,
    )
    stages = (TaskKind.PREPARE, spec), (TaskKind.MATMUL, matmul)
    tasks = np.concatenate([filled(Task, kind=kind, operands=address(each), count=1, parts=1) for kind, each in stages])
    scratch = pages(1 << 24)
    step = filled(Step, tasks=address(tasks), count=2, tokens=len(x), scratch=address(scratch), private=1 << 23)
    team = pages(TEAM_BYTES)
    team[STEP_AT:][: step.nbytes] = step.view(np.uint8)
    kernels(isa).run(address(team))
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
    matrix = Matrix.pack(E8P, Matrix(E8P, codes, bfloat16.encode(np.ones(16384))).dense(), np.ones(16384))
    assert np.array_equal(multiply(isa, matrix, 127 * np.eye(32, dtype=np.float32)), 127 * matrix.dense().T)


@every_isa
@pytest.mark.parametrize("name", [name for name, entry in FORMATS.items() if not entry.is_float])
def test_random_codes_unpack_to_the_exact_levels(isa, name):
    codes = np.random.default_rng(0).integers(256, size=FORMATS[name].codes_shape(1024, 64), dtype=np.uint8)
    matrix = Matrix(FORMATS[name], codes, bfloat16.encode(np.ones(1024)))
    x = 127 * np.eye(64, dtype=np.float32)
    wanted = 127 * matrix.dense().T
    assert np.array_equal(multiply(isa, matrix, x), wanted)
    assert np.array_equal(np.concatenate([multiply(isa, matrix, token[None]) for token in x]), wanted)


@every_isa
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", ["int4", "int5", "int6", "int8"])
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
    identity, (gate, up) = Matrix.from_floats(np.eye(width, dtype="f4")), np.hsplit(x, 2)
    odd = (hartley(width // power_of_two(width)) / power_of_two(width) ** 0.5).astype("f4")
    centred = gate - gate.mean(1, keepdims=True)
    for wanted, preparation in (
        (gate / np.sqrt(np.square(gate).mean(1, keepdims=True) + 0.5), {"normed": 1, "epsilon": 0.5}),
        (centred / centred.std(1, keepdims=True), {"normed": 1, "centred": 1}),
        (gate / (1 + np.exp(-gate)) * up, {"activation": Activation.SILU}),
        (
            gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up,
            {"activation": Activation.GELU},
        ),
        (np.maximum(gate, 0), {"activation": Activation.RELU}),
    ):
        found = multiply(isa, identity, x, gain=address(gain), rotation=address(odd), **preparation)
        assert np.allclose(found, rotate(wanted * gain), atol=1e-4), preparation


@every_isa
def test_every_finite_half_widens_exactly(isa):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 32)
    matrix = Matrix.pack(FLOAT16, halves, np.ones(len(halves)))
    assert np.array_equal(multiply(isa, matrix, np.eye(32, dtype=np.float32)), halves.T)


MODELS = {
    **{name: lambda name=name: tiny.random_bundle(name) for name in FORMATS},
    "whole, full cache, untied": lambda: tiny.random_bundle("int4", None, tiny.CONFIG.attention.full_cache, tied=False),
    "one cache head": lambda: tiny.random_bundle("f16", cache=CacheShape(1, 48)),
    "mixed": tiny.mixed_bundle,
    "compact f16": lambda: tiny.compact_bundle("f16"),
    "compact": lambda: tiny.compact_bundle(*FORMATS),
}
FLOAT_MODELS = ("f16", "one cache head", "compact f16")


@every_isa
@pytest.mark.parametrize("model", MODELS)
def test_model_matches_pytorch_and_decoding_matches_prefill(isa, model):
    decoder, ids = MODELS[model]().decoder, tiny.token_ids(210)
    engine = KernelEngine(decoder, 2, 256, isa)
    together = engine.feed(ids, 0, len(ids))
    assert logit_error(together, tiny.pytorch_logits(decoder, ids)) < (1e-5 if model in FLOAT_MODELS else 0.04)
    assert np.array_equal(np.concatenate([engine.feed([token], at, 1) for at, token in enumerate(ids)]), together)
    assert np.array_equal(engine.feed(ids[70:], 70, 3), together[-3:])


@pytest.mark.parametrize("model", ["mixed", "compact", *(trellis.name for trellis in TRELLIS_FORMATS)])
def test_results_do_not_depend_on_threads_or_instruction_set(model):
    decoder, ids = MODELS[model]().decoder, tiny.token_ids(150)

    def logits(isa, threads):
        engine = KernelEngine(decoder, threads, 256, isa)
        return np.concatenate([engine.feed(ids[:-1], 0, 149), engine.feed(ids[-1:], 149, 1)])

    wanted = logits(instruction_sets()[0], 1)
    for isa in set(instruction_sets()) - {"portable"}:  # which has no fused multiply-add
        for threads in (1, 3, 8):
            assert np.array_equal(logits(isa, threads), wanted), (isa, threads)
