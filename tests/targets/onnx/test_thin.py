from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_ir import DataType

import runtime_cpu
from exporter.allocate.placeholder import random_matrices
from quant.formats import FORMATS
from quant.formats.rotation import rotate
from runtime_cpu.ir.decoder import InputTransform, Linear, LinearGroup, ThinFactor
from targets.bench.latency import logit_error
from targets.onnx import folder
from targets.onnx.activations import GroupInput
from targets.onnx.graph import Graph
from targets.onnx.linears import linears
from tests import tiny
from tests.targets.onnx.test_codes import load

WIDTH = 192
X = np.random.default_rng(0).normal(0.3, 1, (2, 5, WIDTH)).astype(np.float32)
KINDS = ["f16", "int2", "trellis2", "trellis2.5", "trellis3"]
PAIRS = [(name, name) for name in FORMATS] + [(one, other) for one in KINDS for other in KINDS if one != other]


def thin_factor(name, rows, columns, rest_count):
    rest = np.sort(np.random.default_rng(1).choice(WIDTH, rest_count, replace=False)).astype(np.int32)
    return ThinFactor(random_matrices(2)(FORMATS[name], rows, columns), rest)


def run(group, tmp_path):
    """The layers' outputs side by side, and the operators that run for each token."""
    graph = Graph()
    x = graph.input("x", DataType.FLOAT, ["batch", "tokens", WIDTH])
    outputs = linears(GroupInput(graph, x, WIDTH, group.transform.rotated), group)
    graph.output(graph.concat(outputs, -1), "y", ["batch", "tokens", "outputs"])
    session, operators = load(graph, tmp_path)
    return session.run(None, {"x": X})[0], Counter(operators)


def run_on_input(thin_name, names, rank, rotated, tmp_path):
    thin = thin_factor(thin_name, rank, WIDTH - rank, WIDTH - rank)
    matrices = [random_matrices(seed)(FORMATS[name], 48, rank) for seed, name in enumerate(names)]
    layers = {str(index): Linear(((matrix,),)) for index, matrix in enumerate(matrices)}
    found, operators = run(LinearGroup(InputTransform(np.ones(WIDTH, "f2"), rotated, thin), layers), tmp_path)
    x = rotate(X) if rotated else X
    z = np.delete(x, thin.rest, -1) + x[..., thin.rest] @ thin.matrix.dense().T
    error = logit_error(found, z @ np.vstack([matrix.dense() for matrix in matrices]).T)
    assert error < 0.015
    return operators


@pytest.mark.parametrize(("thin_name", "name"), PAIRS)
def test_an_input_factor_follows_its_definition(thin_name, name, tmp_path):
    run_on_input(thin_name, [name], 160, True, tmp_path)
    run_on_input(thin_name, [name, "trellis3", "trellis2"], 96, True, tmp_path)
    run_on_input(thin_name, [name], 128, False, tmp_path)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith(("trellis", "e8p"))])
def test_a_shared_input_factor_costs_four_nodes(name, tmp_path):
    operators = run_on_input(name, [name] * 3, 160, True, tmp_path)
    rotation = Counter(Reshape=2, MatMul=2)
    layers = Counter(MatMulNBits=1, Split=1, Concat=1)
    assert operators == rotation + Counter(Gather=2, MatMulNBits=1, Add=1) + layers


@pytest.mark.parametrize(("thin_name", "name"), PAIRS)
def test_an_output_factor_follows_its_definition_under_a_large_bias(thin_name, name, tmp_path):
    gain = np.random.default_rng(4).uniform(0.5, 2, WIDTH - 32).astype("f2")
    thin = replace(thin_factor(thin_name, 32, WIDTH - 32, 32), gain=gain)
    first = random_matrices(0)(FORMATS[name], thin.rank, WIDTH)
    bias = np.random.default_rng(3).normal(0, 100, WIDTH).astype("f2")
    group = LinearGroup(InputTransform(np.ones(WIDTH, "f2"), True), {"layer": Linear(((first,),), bias, thin)})
    found, operators = run(group, tmp_path)
    z = rotate(X) @ first.dense().T
    assert logit_error(np.delete(found - bias, thin.rest, -1), z) < 0.015
    limit = 0.04 if thin_name == name == "int2" else 0.02  # there ½ Σz and its rounding are large beside the levels
    assert logit_error((found - bias)[..., thin.rest], z * gain @ thin.matrix.dense().T) < limit
    if "f16" not in (thin_name, name):
        half_sum = Counter(ReduceSum=1, Mul=1, Concat=1) if thin_name in ("trellis3", "e8p", "int2") else Counter()
        assert operators == Counter(Reshape=2, MatMul=2, MatMulNBits=2, Mul=1, Concat=1, Gather=1, Add=1) + half_sum


@pytest.mark.parametrize("names", [["f16"], ["trellis3"], ["trellis2", "e8p", "trellis2.5", "f16", "int4"]], ids=str)
@pytest.mark.parametrize("layer_norm", [False, True])
def test_a_compact_model_is_valid_and_matches_pytorch(names, layer_norm, tmp_path):
    bundle = tiny.compact_bundle(*names)
    config = replace(bundle.decoder.config, layer_norm=layer_norm)
    bundle = replace(bundle, decoder=replace(bundle.decoder, config=config))
    ids = tiny.token_ids(70)
    folder.write(bundle, tmp_path / "model")
    onnx.checker.check_model(tmp_path / "model/model.onnx", full_check=True)
    error = logit_error(runtime_cpu.load(tmp_path / "model").logits(ids), tiny.pytorch_logits(bundle.decoder, ids))
    assert error < (1e-4 if names == ["f16"] else 0.04)
    assert folder.predict(bundle)["file_bytes"] == sum(file.stat().st_size for file in (tmp_path / "model").iterdir())
