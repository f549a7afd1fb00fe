"""Files that released versions wrote. They are never regenerated, and their logits are from when they were written."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import runtime_cpu
from runtime_cpu import InputError
from runtime_cpu.loading import inspect
from targets.bench.latency import logit_error
from targets.registry import get_target
from tests import tiny
from tests.targets.llama_cpp.test_file import needs_extra

STORED, IDS = Path(__file__).with_name("stored"), tiny.token_ids(12)


def wanted(name):
    return np.load(STORED / f"{Path(name).stem}-logits.npy").astype(np.float32)


def test_gguf_of_version_1_gives_its_logits():
    logits = runtime_cpu.load(STORED / "version1.gguf").logits(range(0, 345, 30))
    assert logit_error(logits, wanted("version1")) < 0.04


@pytest.mark.parametrize(
    "name", ["version2.gguf", "version3.gguf", "onnx1", "hf1", "hf2", pytest.param("stock1.gguf", marks=needs_extra)]
)
def test_each_target_gives_its_logits(name):
    assert logit_error(runtime_cpu.load(STORED / name).logits(IDS)[-1], wanted(name)) < 0.05


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("gguf", "version1.gguf"),
        ("gguf", "version2.gguf"),
        ("llama.cpp", "stock1.gguf"),
        ("onnx", "onnx1"),
        ("hf", "hf1"),
    ],
)
def test_exports_from_before_checksums_pass_inspection_and_may_be_replaced(target, name):
    assert inspect(STORED / name)["checksums"] == "none"
    assert get_target(target).replaces(STORED / name)


def test_folders_from_before_checksums_are_kept_once_changed(tmp_path):
    tuned = shutil.copytree(STORED / "hf1", tmp_path / "tuned")
    shard = min(tuned.glob("*.safetensors"))
    save_file({name: values * 1.0001 for name, values in load_file(shard).items()}, shard)
    added_to = shutil.copytree(STORED / "hf1", tmp_path / "added")
    shutil.copy(shard, added_to / "model-best.safetensors")
    assert not get_target("hf").replaces(tuned)
    assert not get_target("hf").replaces(added_to)

    settings = shutil.copytree(STORED / "onnx1", tmp_path / "onnx") / "genai_config.json"
    settings.write_text(settings.read_text().replace('"top_k": 40', '"top_k": 1'))
    assert not get_target("onnx").replaces(settings.parent)


@pytest.mark.parametrize("name", ["hf1", "hf2"])
def test_hf_folders_load_in_transformers_and_export_again(name, export):
    assert logit_error(tiny.transformers_logits(STORED / name, IDS)[-1], wanted(name)) < 1e-4
    again = export(STORED / name, bits=16)["path"]
    assert logit_error(runtime_cpu.load(again).logits(IDS)[-1], wanted(name)) < 0.002


def test_the_llama_cpp_manifest_is_read_and_a_damaged_one_is_named(tmp_path):
    assert inspect(STORED / "stock1.gguf")["formats"] == {"Q8_0": 7}
    (damaged := tmp_path / "model.gguf").write_bytes(
        (STORED / "stock1.gguf").read_bytes().replace(b'"model"', b'"mode!"')
    )
    with pytest.raises(InputError, match="manifest is damaged"):
        inspect(damaged)
