import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai as genai
import pytest

import runtime_cpu
from exporter.evaluate.quality import perplexity, text_windows
from quant.formats.trellis import TRELLIS_FORMATS
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from targets.onnx import folder
from tests import tiny
from tests.runtime_cpu.test_kernels import MODELS

TRELLISES = [entry.name for entry in TRELLIS_FORMATS]
COMPACT = {f"compact {name}": partial(tiny.compact_bundle, name) for name in ("e8p", "int2", *TRELLISES)}


@pytest.mark.parametrize("model", MODELS)
def test_graph_is_valid_and_matches_pytorch(model, tmp_path):
    bundle, ids = MODELS[model](), tiny.token_ids(70)
    folder.write(bundle, tmp_path / "model")
    onnx.checker.check_model(tmp_path / "model/model.onnx", full_check=True)
    error = logit_error(runtime_cpu.load(tmp_path / "model").logits(ids), tiny.pytorch_logits(bundle.decoder, ids))
    assert error < (1e-4 if model in ("f16", "one cache head") else 0.04)
    assert folder.predict(bundle)["file_bytes"] == sum(file.stat().st_size for file in (tmp_path / "model").iterdir())


@pytest.mark.parametrize(("name", "tolerance"), [("f16", 1e-4), ("e8p", 0.04)])
def test_cached_decoding_matches_prefill_past_2048_tokens(name, tolerance, tmp_path):
    folder.write(tiny.random_bundle(name), tmp_path / "model")
    engine, ids = runtime_cpu.load(tmp_path / "model").engine, tiny.token_ids(2100)
    together = engine.feed(ids, 0, 600)[-70:]
    engine.feed(ids[:2030], 0, 1)
    assert (
        logit_error(np.concatenate([engine.feed([ids[at]], at, 1) for at in range(2030, 2100)]), together) < tolerance
    )


@pytest.mark.parametrize(
    "options",
    [{"bits": bits, "ratio": 0.2} for bits in (2, 3, 4, 8, 16)]
    + [{"bits": 2, "ratio": 0.2, "codebook": codebook} for codebook in ("int", "e8p")]
    + [{"bits": 3}],
    ids=str,
)
def test_perplexity_matches_the_gguf(export, options):
    models = [runtime_cpu.load(each["path"]) for each in export(target=["gguf", "onnx"], **options)["outputs"]]
    ours, theirs = (perplexity(model, text_windows(model, tiny.text(300, seed=5), 128, 8)) for model in models)
    assert theirs == pytest.approx(ours, rel=0.02)


@pytest.mark.parametrize("model", ["e8p", "int2", "int3", "int8", "mixed", *TRELLISES, *COMPACT])
def test_every_product_is_prepacked(model, tmp_path):
    """ONNX Runtime saves the packed form of each weight that a fast kernel takes, and none for the fallback."""
    folder.write((MODELS | COMPACT)[model](), tmp_path / "model")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    for key, value in {
        "optimized_model_external_initializers_file_name": "loaded.data",
        "optimized_model_external_initializers_min_size_in_bytes": "0",
        "save_external_prepacked_constant_initializers": "1",
    }.items():
        options.add_session_config_entry(f"session.{key}", value)
    onnxruntime.InferenceSession(tmp_path / "model/model.onnx", options)
    graph = onnx.load(tmp_path / "loaded.onnx", load_external_data=False).graph
    packed = {each.name for each in graph.initializer if any("prepacked" in entry.key for entry in each.external_data)}
    products = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(products) >= (19 if model in COMPACT else 2 * 11)
    assert not {"TopK", "ScatterElements", "If", "Pad"} & {node.op_type for node in graph.node}
    assert all(node.input[1] in packed for node in products)
    assert all(onnx.helper.get_node_attr_value(node, "accuracy_level") == 4 for node in products)


def test_graph_uses_pinned_versions_and_stock_operators(onnx_path):
    model = onnx.load(Path(onnx_path, "model.onnx"), load_external_data=False)
    assert model.ir_version == 10
    assert {entry.domain: entry.version for entry in model.opset_import} == {"": 23, "com.microsoft": 1}


def test_two_bit_weights_take_two_bits_on_disk_and_tied_ones_are_stored_once(two_bit, export, tmp_path):
    gguf, folder_figures = two_bit["outputs"]
    assert Path(folder_figures["path"], "model.onnx.data").stat().st_size < 1.15 * gguf["file_bytes"]
    for tied in (True, False):
        folder.write(tiny.random_bundle("int8", tied=tied), tmp_path / str(tied))
    tied, untied = ((tmp_path / name / "model.onnx.data").stat().st_size for name in ("True", "False"))
    assert untied - tied == 352 * (96 + 2)


def test_folder_loads_after_a_move(onnx_path, tmp_path):
    shutil.copytree(onnx_path, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "déplacé ailleurs")
    assert np.array_equal(runtime_cpu.load(moved).logits([5, 6]), runtime_cpu.load(onnx_path).logits([5, 6]))


def test_genai_generates_what_our_engine_does(onnx_path):
    ours, model = runtime_cpu.load(onnx_path), genai.Model(onnx_path)
    messages, tokenizer = [{"role": "user", "content": "the quick 猫"}], genai.Tokenizer(model)
    ids = ours.encode_chat(messages)
    assert tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages))).tolist() == ids
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(ids)
    for _ in range(20):
        generator.generate_next_token()
    assert generator.get_sequence(0)[len(ids) :].tolist() == list(ours.generate(ids, 20, temperature=0))


def test_genai_runs_compact_factors(tmp_path):
    folder.write(tiny.compact_bundle("trellis2", "trellis3", "trellis2.5", "trellis1.5"), tmp_path / "model")
    ids = tiny.token_ids(9)
    model = genai.Model(str(tmp_path / "model"))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(ids)
    for _ in range(10):
        generator.generate_next_token()
    wanted = list(runtime_cpu.load(tmp_path / "model").generate(ids, 10, temperature=0))
    assert generator.get_sequence(0)[len(ids) :].tolist() == wanted


def test_default_context_is_bounded(tmp_path):
    bundle = tiny.random_bundle()
    config = replace(bundle.decoder.config, max_positions=131072)
    bundle = replace(bundle, decoder=replace(bundle.decoder, config=config))
    folder.write(bundle, tmp_path / "model")
    assert json.loads((tmp_path / "model/genai_config.json").read_text())["search"]["max_length"] == 4096
    with pytest.raises(InputError, match="9000 tokens, but the context holds 8192"):
        runtime_cpu.load(tmp_path / "model").logits([5] * 9000)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "svdllm.json"])
def test_damaged_folder_is_refused(onnx_path, tmp_path, name):
    copy = shutil.copytree(onnx_path, tmp_path / "model")
    (copy / name).write_bytes((copy / name).read_bytes()[:300])
    with pytest.raises(InputError, match="cannot open"):
        runtime_cpu.load(copy)


def test_genai_example_replies(onnx_path):
    example = Path(__file__).parents[2] / "examples/genai_chat.py"
    reply = subprocess.run(
        [sys.executable, example, onnx_path, "the quick", "--greedy"], capture_output=True, text=True, check=True
    )
    assert reply.stdout.startswith(
        "".join(runtime_cpu.load(onnx_path).reply("the quick", max_new_tokens=5, temperature=0))
    )
