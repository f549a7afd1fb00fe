"""One checker for every family, in every target that our own description serves."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import runtime_cpu
from runtime_cpu.io.gguf_file import read_gguf
from targets.bench.latency import logit_error
from tests import families, tiny

IDS = tiny.token_ids(100)


def decoded(path, prefill=20):
    """A token at a time, across any window and scaling threshold."""
    engine = runtime_cpu.load(path).engine
    first = engine.feed(IDS[:prefill], 0, 1)
    return first, [engine.feed([IDS[at]], at, 1) for at in range(prefill, len(IDS))][-1]


@pytest.mark.parametrize("variant", families.VARIANTS)
def test_family(export, variant, tmp_path):
    model = families.save(tmp_path / "model", variant)
    wanted, short = tiny.transformers_logits(model, IDS), tiny.transformers_logits(model, IDS[:20])
    gguf, onnx, hf = export(model, bits=16, ratio=0, target=["gguf", "onnx", "hf"])["outputs"]
    for output in gguf, onnx, hf:
        assert logit_error(runtime_cpu.load(output["path"]).logits(IDS), wanted) < 0.005
        first, last = decoded(output["path"])
        assert max(logit_error(first, short[-1:]), logit_error(last, wanted[-1:])) < 0.005
        assert output["tied_embedding"] == families.VARIANTS[variant][1].get("tie_word_embeddings", True)
    assert logit_error(tiny.transformers_logits(hf["path"], IDS), wanted) < 0.005
    assert logit_error(runtime_cpu.load(export(model, bits=8, ratio=0)["path"]).logits(IDS), wanted) < 0.15

    gguf, onnx, hf = export(model, bits=4, max_kl=np.inf, target=["gguf", "onnx", "hf"])["outputs"]
    same_weights = tiny.pytorch_logits(read_gguf(Path(gguf["path"])).decoder, IDS)
    assert gguf["whole_linears"] == 0
    for output in gguf, onnx:
        assert logit_error(runtime_cpu.load(output["path"]).logits(IDS), same_weights) < 0.08
        assert logit_error(decoded(output["path"])[1], same_weights[-1:]) < 0.12
    assert logit_error(runtime_cpu.load(hf["path"]).logits(IDS), tiny.transformers_logits(hf["path"], IDS)) < 0.002


@pytest.mark.parametrize("variant", ["qwen3", "opt"])
def test_a_cache_that_drops_little_changes_little(export, variant, tmp_path):
    kind, settings = families.VARIANTS[variant]
    model = tiny.save_model(tmp_path / "model", kind, train_steps=60, **settings)
    summary = export(model, bits=16, ratio=0, kv_ratio=0.25)
    assert summary["cache_removed"] >= 0.25
    assert summary["kl_divergence"] < 0.05


def test_the_old_layout_of_rope_settings_gives_the_same_logits(export, tmp_path):
    model = tiny.save_model(tmp_path / "model", rope_parameters=families.LLAMA3)
    wanted, config = tiny.transformers_logits(model, IDS), json.loads((model / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (model / "config.json").write_text(json.dumps(config))
    assert logit_error(runtime_cpu.load(export(model, bits=16, ratio=0)["path"]).logits(IDS), wanted) < 0.005


def test_the_language_model_of_a_gemma_that_sees_images(export, tmp_path):
    model = families.save(tmp_path / "model", "gemma3")
    wanted, tensors = tiny.transformers_logits(model, IDS), load_file(model / "model.safetensors")
    tensors = {f"language_model.{name}": value for name, value in tensors.items()}
    save_file(tensors | {"vision_tower.weight": next(iter(tensors.values())).clone()}, model / "model.safetensors")
    config = {"model_type": "gemma3", "text_config": json.loads((model / "config.json").read_text())}
    (model / "config.json").write_text(json.dumps(config))
    assert logit_error(runtime_cpu.load(export(model, bits=16, ratio=0)["path"]).logits(IDS), wanted) < 0.005
