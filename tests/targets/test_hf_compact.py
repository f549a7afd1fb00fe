"""Compact factors in `--target hf`."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import runtime_cpu
from exporter.models.layout import layout_of
from runtime_cpu import InputError
from runtime_cpu.io.hf_folder import read_config, read_hf_folder
from targets.bench.latency import logit_error
from targets.hf.folder import TARGET
from tests import tiny

IDS = tiny.token_ids(40)
BUNDLE = tiny.compact_bundle("f16")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("hf") / "compact"
    TARGET.write(BUNDLE, path)
    return path


def test_transformers_our_reader_and_our_kernels_give_the_descriptions_logits(folder):
    wanted = tiny.pytorch_logits(BUNDLE.decoder, IDS)
    assert logit_error(tiny.transformers_logits(folder, IDS), wanted) < 1e-4
    assert logit_error(tiny.pytorch_logits(read_hf_folder(folder).decoder, IDS), wanted) < 1e-4
    assert logit_error(runtime_cpu.load(folder).logits(IDS), wanted) < 0.005
    assert TARGET.predict(BUNDLE)["file_bytes"] == sum(file.stat().st_size for file in folder.iterdir())
    assert TARGET.replaces(folder)


def test_only_compact_factors_need_the_second_version(folder, tmp_path):
    TARGET.write(tiny.random_bundle("f16"), tmp_path / "plain")
    assert [read_config(path)["format_version"] for path in (tmp_path / "plain", folder)] == [1, 2]


def test_peft_adapts_the_thin_factors_and_the_result_reads_back(folder, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    settings = peft.LoraConfig(target_modules=["factor"], task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    batch = torch.tensor([IDS])
    output = model(batch, labels=batch)
    output.loss.backward()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(adapters) == 2 * 9
    assert all(parameter.grad.any() for parameter in adapters)

    tuned = shutil.copytree(folder, tmp_path / "tuned")
    model.merge_and_unload().save_pretrained(tuned)
    decoder = read_hf_folder(tuned).decoder
    assert layout_of(decoder) == layout_of(BUNDLE.decoder)
    wanted = output.logits[0].detach().numpy()
    assert logit_error(tiny.pytorch_logits(decoder, IDS), wanted) < 0.005
    assert logit_error(tiny.pytorch_logits(BUNDLE.decoder, IDS), wanted) > 0.05


DAMAGES = {
    "repeated": lambda rest: np.r_[rest[1], rest[1:]],
    "falling": lambda rest: rest[::-1].copy(),
    "negative": lambda rest: np.r_[-1, rest[1:]].astype(np.int32),
    "too large": lambda rest: np.r_[rest[:-1], 96].astype(np.int32),
}


@pytest.mark.parametrize("name", ["layers.0.thin.attention.rest", "layers.0.down.1.rest"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_permutation_is_refused(folder, tmp_path, name, damage):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard = sorted(copy.glob("*.safetensors"))[1]
    tensors = {key: values.copy() for key, values in load_file(shard).items()}
    save_file(tensors | {name: DAMAGES[damage](tensors[name])}, shard, {"format": "pt"})
    with pytest.raises(InputError, match=r"permutation.*is damaged"):
        read_hf_folder(copy)
    with pytest.raises(InputError, match=r"permutation.*is damaged"):
        tiny.transformers_logits(copy, IDS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(format_version=3), "format version is 3"),
        (lambda config: config["ranks"][0].update(k=64), "inconsistent"),
        (lambda config: config["ranks"][0]["down"].update(side="left"), "inconsistent"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused(folder, tmp_path, change, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    config = read_config(copy)
    change(config)
    (copy / "config.json").write_text(json.dumps(config))
    for read in (read_hf_folder, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(InputError, match=message):
            read(copy)
