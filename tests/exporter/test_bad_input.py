"""Unusable input gets an error that names the cause, and leaves nothing behind."""

import json
import resource
import shutil
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from exporter.data.calibration import read_corpus
from runtime_cpu import InputError
from tests import tiny

VOCABULARY = tiny.random_bundle().vocabulary


@pytest.fixture
def refused(export, tmp_path):
    def check(message, **options):
        with pytest.raises(InputError, match=message):
            export(**{"output": tmp_path / "out" / "model.gguf", **options})
        assert not list(tmp_path.glob("out/*"))

    return check


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1.0}, "share removed"),
        ({"ratio": -0.1}, "share removed"),
        ({"ratio": float("nan")}, "share removed"),
        ({"ratio": 0.95}, "the most for this model is 0.75"),
        ({"bits": 4, "kv_ratio": 0.9}, "the most for this model is 0.75"),
        ({"bits": 5}, "--bits must be one of"),
        ({"target": "coreml"}, "--target must be one of"),
        ({"size": "big"}, "such as 55MB"),
        ({"size": "1MB", "bits": 2}, "drop --bits"),
        ({"model": "./missing"}, "not a folder"),
        ({"calibration": "missing.txt"}, "cannot read missing.txt"),
        ({"calibration": "data.parquet"}, "cannot read data.parquet"),
        ({"device": "mps"}, "no such device"),
        ({"revision": "main"}, "is a folder"),
        ({"search_trials": 3}, "needs --method dipsvd"),
        ({"memory": "lots"}, "--memory takes bytes"),
    ],
)
def test_options(refused, options, message):
    refused(message, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mixtral"}, "'mixtral' is not supported"),
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "do_layer_norm_before"),
        ({"model_type": "opt", "word_embed_proj_dim": 64}, "word_embed_proj_dim"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "its own code"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
        ({"intermediate_size": 192}, "config.json implies"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* belongs to no feature"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head"),
    ],
)
def test_configs(refused, copy, change, message):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    refused(message, model=copy)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_truncated_and_missing_model_files(refused, copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    refused("cannot read", model=copy)
    (copy / name).unlink()
    refused(f"has no {name}", model=copy)


def test_weights_that_are_not_finite(refused, copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = torch.nan
    save_file(tensors, copy / "model.safetensors")
    refused("up_proj.weight holds values that are not finite", model=copy)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n\n", "is empty"),
        ("a.txt", b"the fox", "needs at least 128"),
        ("a.txt", tiny.text(99).encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'\n{"messages": [{"role": "user"}]}', "record 1: expected"),
    ],
    ids=range(5),
)
def test_calibration_files(refused, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    refused(message, calibration=tmp_path / name)


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(text_file, tmp_path):
    (tmp_path / "saved.txt").write_text(text_file.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    clean, saved = (read_corpus(path, VOCABULARY, tiny.CONFIG, 0) for path in (text_file, tmp_path / "saved.txt"))
    assert torch.equal(clean.training, saved.training)
    assert not {tuple(row) for row in clean.held_out.tolist()} & {tuple(row) for row in clean.training.tolist()}


def test_chats_go_through_the_template(tmp_path):
    chat = {"messages": [{"role": "user", "content": tiny.text(2)}, {"role": "assistant", "content": tiny.text(2)}]}
    (tmp_path / "chat.jsonl").write_text((json.dumps(chat) + "\n") * 30)
    ids = read_corpus(tmp_path / "chat.jsonl", VOCABULARY, tiny.CONFIG, 0).training.flatten().tolist()
    assert {tiny.SPECIAL.index(token) for token in ("<|user|>", "<|assistant|>", "<|end|>")} <= set(ids)


def test_overwrite_replaces_an_export_but_never_another_file(export, gguf_path, tmp_path):
    path = shutil.copy(gguf_path, tmp_path / "model.gguf")
    assert export(bits=4, output=path, overwrite=True)["formats"] == {"int4": 28}
    path.write_text("mine")
    with pytest.raises(InputError, match="not an earlier gguf export"):
        export(bits=4, output=path, overwrite=True)
    assert path.read_text() == "mine"


def test_overwrite_replaces_an_export_but_never_another_folder(export, onnx_path, tmp_path):
    folder = shutil.copytree(onnx_path, tmp_path / "model")
    assert export(bits=4, target="onnx", output=folder, overwrite=True)["formats"] == {"int4": 28}
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not an earlier onnx export"):
        export(bits=4, target="onnx", output=folder, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_disk_that_is_already_full(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    refused("no space in", bits=4)


@pytest.mark.parametrize("target", ["gguf", "onnx"])
def test_a_write_that_fails_halfway_leaves_nothing(export, tmp_path, target):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, before[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export(bits=16, ratio=0, target=target, output=tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list(tmp_path.iterdir())
