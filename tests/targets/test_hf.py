"""`--target hf`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import runtime_cpu
from exporter import pipeline
from runtime_cpu import InputError
from runtime_cpu.loading import inspect, read_figures
from targets.bench.latency import logit_error
from targets.hf.folder import TARGET
from tests import tiny

IDS = tiny.token_ids(60)


@pytest.fixture(scope="module")
def folder(export):
    return export(target="hf", ratio=0.3)["path"]


def test_a_recovered_folder_has_the_gguf_logits_and_exports_without_recovery(export, brief_training, monkeypatch):
    hf, gguf = export(target=["hf", "gguf"], bits=16, ratio=0.2, effort="standard")["outputs"]
    wanted = runtime_cpu.load(gguf["path"]).logits(IDS)
    assert logit_error(tiny.transformers_logits(hf["path"], IDS), wanted) < 0.002
    monkeypatch.delattr(pipeline, "recover")
    assert (
        logit_error(runtime_cpu.load(export(hf["path"], bits=16, effort="standard")["path"]).logits(IDS), wanted)
        < 0.002
    )
    for options in ({"bits": 4, "target": "onnx", "effort": "standard"}, {"size": "200kB"}):
        again = export(hf["path"], **options)
        assert again["parameters_removed"] == hf["parameters_removed"]
        assert again["kl_divergence"] < 0.05


def test_options_that_do_not_apply_are_refused(export, folder):
    for model, options, message in (
        (folder, {"ratio": 0.5}, "factored already"),
        (folder, {"target": "llama.cpp"}, "needs the original"),
        (folder, {"target": "hf", "bits": 2}, "saves float factors"),
    ):
        with pytest.raises(InputError, match=message):
            export(model, **options)


@pytest.mark.parametrize("imports", ["exporter, transformers", "transformers, exporter"])
def test_importing_our_package_is_all_it_takes(folder, imports):
    script = (
        f"import sys, {imports}; print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "SvdllmForCausalLM\n"


def test_padded_batches_generate_as_our_runtime_does(folder):
    model, ours = transformers.AutoModelForCausalLM.from_pretrained(folder), runtime_cpu.load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="</s>")
    prompts = ["the quick", tiny.text(2)]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    for prompt, row in zip(prompts, model.generate(**inputs, max_new_tokens=8, do_sample=False), strict=True):
        assert row[-8:].tolist() == list(ours.generate(ours.encode(prompt), 8, temperature=0))


def test_a_fine_tuned_folder_exports(export, folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    batch, optimizer, losses = torch.tensor([IDS]), torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(25):
        losses.append(model(batch, labels=batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.7 * losses[0]
    wanted = model(batch).logits[0].detach().numpy()
    model.merge_and_unload().bfloat16().save_pretrained(tmp_path / "tuned")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "tuned")
    summary = export(tmp_path / "tuned", bits=16, max_kl=np.inf)
    assert logit_error(runtime_cpu.load(summary["path"]).logits(IDS), wanted) < 0.03


def test_a_folder_saved_again_in_place_opens_but_is_not_replaced(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "tuned")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.get_parameter("final").data *= 2
    model.save_pretrained(copy)
    assert inspect(copy)["checksums"] == "none"
    assert logit_error(runtime_cpu.load(copy).logits(IDS), 2 * runtime_cpu.load(folder).logits(IDS)) < 0.002
    assert not TARGET.replaces(copy)


def test_a_checkpoint_beside_the_shards_is_not_read(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    final = load_file(min(copy.glob("*.safetensors")))["final"]
    save_file({"final": -final}, copy / "model-best.safetensors")
    assert np.array_equal(runtime_cpu.load(copy).logits(IDS), runtime_cpu.load(folder).logits(IDS))


def test_figures_need_no_weights_and_damage_is_named(folder, tmp_path):
    shard = sorted(shutil.copytree(folder, tmp_path / "copy").glob("*.safetensors"))[1]
    tensors = {name: values.copy() for name, values in load_file(shard).items()}
    weight = tensors["layers.0.up.0.weight"]
    weight[3, 5] = np.nan
    save_file(tensors, shard)
    assert read_figures(shard.parent)["layers"] == inspect(Path(folder))["layers"]
    with pytest.raises(InputError, match="not finite"):
        runtime_cpu.load(shard.parent)
    save_file(tensors | {"layers.0.up.0.weight": np.vstack([weight, weight[:1]])}, shard)
    with pytest.raises(InputError, match="bad shape"):
        read_figures(shard.parent)


def test_a_budget_is_advised_only_where_it_is_accepted(export):
    assert "without --ratio" in export(bits=8, ratio=0.2)["advice"]
    assert export(target="hf", ratio=0.2)["advice"] is None
