import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_ir import DataType

from quant.formats import FORMATS, bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.io.onnx_folder import DATA_FILE
from targets.onnx.codes import stored_codes
from targets.onnx.graph import Graph
from targets.onnx.stages import STAGES

QUANTIZED = {name: entry for name, entry in FORMATS.items() if not entry.is_float}
ROWS, COLUMNS = 48, 192
every_format = pytest.mark.parametrize("entry", QUANTIZED.values(), ids=QUANTIZED)


def random_matrix(entry, seed=0):
    codes = np.random.default_rng(seed).integers(256, size=entry.codes_shape(ROWS, COLUMNS), dtype=np.uint8)
    return Matrix(entry, codes, bfloat16.encode(np.ones(ROWS)))


def load(graph, folder):
    """A session, and the operators that are left once it has loaded."""
    (folder / "model.onnx").write_bytes(graph.serialize())
    with (folder / DATA_FILE).open("wb") as file:
        for stored in graph.stored:
            file.seek(stored.offset)
            file.write(stored.compute().tobytes())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return session, [node.op_type for node in onnx.load(folder / "loaded.onnx", load_external_data=False).graph.node]


@every_format
def test_looked_up_rows_equal_the_numpy_decoding(entry, tmp_path):
    graph, matrix = Graph(), random_matrix(entry)
    rows = stored_codes(graph, matrix).rows_as_floats(graph.input("ids", DataType.INT64, ["batch", "tokens"]))
    graph.output(rows, "rows", ["batch", "tokens", COLUMNS])
    ids = np.random.default_rng(0).permutation(ROWS).reshape(2, -1)
    assert np.array_equal(load(graph, tmp_path)[0].run(None, {"ids": ids})[0], matrix.dense()[ids])


@every_format
def test_a_whole_matrix_is_expanded_at_load_into_the_products_constant(entry, tmp_path):
    graph, matrix = Graph(), random_matrix(entry)
    codes = stored_codes(graph, matrix)
    container = codes.container
    blocks = graph("Reshape", codes.expanded(), [ROWS, -1, 8 * container.bits])
    scales = graph.constant(np.full((ROWS, COLUMNS // 64), container.unit), np.float32)
    x = graph.input("x", DataType.FLOAT, [COLUMNS, COLUMNS])
    product = graph("MatMulNBits", x, blocks, scales, K=COLUMNS, N=ROWS, bits=container.bits, block_size=64)
    graph.output(product, "y", [COLUMNS, ROWS])
    session, operators = load(graph, tmp_path)
    assert operators == ["MatMulNBits"]
    weights = session.run(None, {"x": np.eye(COLUMNS, dtype=np.float32)})[0].T
    assert np.array_equal(weights + container.halved / 2, matrix.dense())


@every_format
def test_codes_take_their_own_width_on_disk(entry):
    graph, matrices = Graph(), [random_matrix(entry, seed) for seed in range(2)]
    stored_codes(graph, matrices[0]).expanded()
    with_tables = graph.data_bytes
    stored_codes(graph, matrices[1]).expanded()
    assert graph.data_bytes - with_tables == matrices[1].codes.size


def test_every_stage_is_folded_at_load(tmp_path):
    graph = Graph()
    matrices = [random_matrix(QUANTIZED["trellis2.5"], seed) for seed in range(STAGES + 1)]
    expanded = graph.concat([stored_codes(graph, matrix).expanded() for matrix in matrices], 0)
    rows = graph("Gather", expanded, graph.input("ids", DataType.INT64, ["count"]))
    graph.output(graph.cast(rows, DataType.FLOAT), "bytes", ["count", COLUMNS // 8, 8])
    session, operators = load(graph, tmp_path)
    assert operators == ["Gather", "Cast"]
    wanted = Matrix.stack(matrices).levels()
    found = session.run(None, {"ids": np.arange(len(wanted))})[0]
    assert np.array_equal(found.reshape(wanted.shape) // 8, wanted)
    onnx.checker.check_model(tmp_path / "model.onnx")
