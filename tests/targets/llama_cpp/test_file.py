"""`--target llama.cpp`, against the gguf package's decoders and llama.cpp itself."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader, quants
from hypothesis import given
from hypothesis import strategies as st

import runtime_cpu
from quant.formats.ggml import BLOCK_FORMATS
from quant.solvers.ldlq import damp, quantize
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from tests import families, tiny
from tests.exporter.models.helpers import edit_tensors, read_tensors
from tests.exporter.models.helpers import logits as original_logits
from tests.programs import command, figures

needs_extra = pytest.mark.skipif(not find_spec("llama_cpp"), reason="the llama-cpp extra is not installed")
REFUSED = {
    "opt": "type 'opt'",
    "opt, odd widths": "type 'opt'",
    "llama, odd widths": "width of 60",
    "gemma3, odd widths": "width of 60",
}
MIXED = "the naïve 猫 🙂 12345 don't\n\n  paints<|end|>"


def stock_logits(path, text, tmp_path):
    """The ids of a text, and the last logits, from the program that ships with llama.cpp."""
    folder = tmp_path / "logits"
    options = ["-m", path, "-p", text, "--save-logits", "--logits-output-dir", folder, "-c", "128", "-t", "1"]
    subprocess.run([tiny.program("llama-debug"), *options], check=True, capture_output=True)
    ids_file = next(folder.glob("*-tokens.bin"))
    logits_file = next(file for file in folder.glob("*.bin") if file != ids_file)
    return np.fromfile(ids_file, np.int32).tolist(), np.fromfile(logits_file, np.float32)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_gaussian_error_is_as_the_table_says(name):
    weights = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    matrix = quantize(weights, BLOCK_FORMATS[name], torch.eye(1024))
    decoded = quants.dequantize(matrix.blocks().reshape(64, -1), BLOCK_FORMATS[name].kind)
    assert np.square(decoded - weights.numpy()).mean() == pytest.approx(BLOCK_FORMATS[name].error, rel=0.05)


@given(name=st.sampled_from(list(BLOCK_FORMATS)), seed=st.integers(0, 999), size=st.sampled_from([0.02, 1, 300]))
def test_two_sided_rounding_of_rows_of_any_size(name, seed, size):
    torch.manual_seed(seed)
    weights, x, g = size * torch.randn(32, 256) * torch.rand(32, 1).add(0.3), torch.randn(256, 400), torch.randn(32, 90)
    weights[3] = 0
    matrix = quantize(weights, BLOCK_FORMATS[name], damp(x @ x.T), g @ g.T)
    error = torch.tensor(matrix.dense()) - weights
    assert (g.T @ error @ x).square().sum() < 1.5 * BLOCK_FORMATS[name].error * (g.T @ weights @ x).square().sum()


@pytest.mark.parametrize("variant", families.VARIANTS)
def test_family_runs_in_stock_llama_cpp_or_is_refused_by_name(export, variant, tmp_path):
    model = families.save(tmp_path / "model", variant)
    if variant in REFUSED:
        with pytest.raises(InputError, match=REFUSED[variant]):
            export(model, target="llama.cpp", bits=16)
        return
    for bits, most in ((16, 0.02), (8, 0.15)):
        summary = export(model, target="llama.cpp", bits=bits)
        ids, logits = stock_logits(summary["path"], tiny.text(6 if summary["max_context"] > 24 else 1), tmp_path)
        assert len(ids) > 32 or summary["max_context"] == 24
        assert logit_error(logits, tiny.transformers_logits(model, ids)[-1]) < most


@pytest.mark.parametrize("bits", [2, 3])
def test_k_quants_where_rows_allow(export, brief_training, tmp_path, bits):
    model = tiny.save_model(
        tmp_path / "model", train_steps=30, hidden_size=256, intermediate_size=256, num_attention_heads=8
    )
    summary = export(model, target="llama.cpp", bits=bits, effort="standard")
    assert f"Q{bits}_K" in {tensor.tensor_type.name for tensor in GGUFReader(summary["path"]).tensors}
    ids, logits = stock_logits(summary["path"], tiny.text(5), tmp_path)
    assert logit_error(logits, tiny.transformers_logits(model, ids)[-1]) < 0.3
    assert summary["kl_divergence"] < 0.1


def test_sizes_are_kept_and_what_cannot_be_is_refused(export):
    for options, message in (({"ratio": 0.2}, "cannot run factored"), ({"kv_ratio": 0.25}, "--kv-ratio does not go")):
        with pytest.raises(InputError, match=message):
            export(target="llama.cpp", **options)
    with pytest.raises(InputError, match=r"multiples of 256.*--size \S+MB") as refusal:
        export(target="llama.cpp", bits=2)
    least = str(refusal.value).split()[-1]
    assert export(target="llama.cpp", size=least)["file_bytes"] <= 1e6 * float(least.removesuffix("MB"))
    summary = export(target="llama.cpp", size=200_000)
    assert 194_000 < summary["file_bytes"] == Path(summary["path"]).stat().st_size <= 200_000


def test_llama_tokenize_gives_hugging_faces_ids(export):
    summary = export(target="llama.cpp", bits=16)
    options = ["-m", summary["path"], "-p", MIXED, "--ids", "--no-escape", "--log-disable"]
    result = subprocess.run([tiny.program("llama-tokenize"), *options], check=True, capture_output=True)
    assert json.loads(result.stdout) == tiny.tokenizer().encode(MIXED).ids
    assert summary["text_differences"] == []


@needs_extra
def test_commands_take_the_file_through_llama_cpp(export, checkpoint, text_file):
    path, ids = export(target="llama.cpp", bits=16)["path"], tiny.token_ids(100)
    model = runtime_cpu.load(path)
    assert logit_error(model.logits(ids, last=70), tiny.transformers_logits(checkpoint, ids)[30:]) < 0.01
    assert model.encode(MIXED) == tiny.tokenizer().encode(MIXED).ids
    assert figures("svdllm", "bench", path, "--prompt", "16", "--generate", "8")["verified"]
    assert figures("svdllm", "eval", path, "--text", text_file, "--context", "64", "--windows", "4")["perplexity"] < 20
    assert len(command("svdllm", "run", path, "-p", tiny.text(2), "--raw", "-n", "20").stdout.split()) > 2
    Path(path).write_bytes(Path(path).read_bytes()[:-999])
    with pytest.raises(InputError, match="truncated"):
        runtime_cpu.load(path)


def with_biases(folder, variant, modules):
    """A model whose second block's modules have a bias, as after merging an adapter that has `lora_bias`."""
    file = families.save(folder, variant) / "model.safetensors"
    tensors = read_tensors(file)
    biases = {}
    for module in modules:
        rows = len(tensors[f"model.layers.1.{module}.weight"])
        biases[f"model.layers.1.{module}.bias"] = torch.linspace(-1, 1, rows)
    edit_tensors(file, biases)
    return folder


@pytest.mark.parametrize(
    ("variant", "modules", "message"),
    [
        ("qwen2", ["self_attn.o_proj"], "bias on o in block 1 of this qwen2"),
        ("qwen3", ["mlp.down_proj"], "bias on down in block 1"),
        ("gemma3", ["mlp.gate_proj", "mlp.up_proj"], "bias on gate, up in block 1"),
        ("phi3", ["self_attn.qkv_proj"], "bias on k, q, v in block 1"),
        ("llama", ["self_attn.q_proj", "self_attn.v_proj"], "bias on q, v but not on k in block 1"),
    ],
)
def test_a_bias_that_would_be_lost_is_refused(export, tmp_path, variant, modules, message):
    with pytest.raises(InputError, match=message):
        export(with_biases(tmp_path / "model", variant, modules), target="llama.cpp", bits=8)


def test_biases_on_a_whole_group_of_one_block_run_in_llama_cpp(export, tmp_path):
    model = with_biases(tmp_path / "model", "llama", ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"])
    ids, logits = stock_logits(export(model, target="llama.cpp", bits=8)["path"], tiny.text(6), tmp_path)
    assert logit_error(logits, original_logits(model, ids)[-1]) < 0.15


def test_a_folder_named_phi3_loads_without_phi3s_tokens(export, tmp_path):
    model = families.save(tmp_path / "phi3", "phi3")
    ids, _ = stock_logits(export(model, target="llama.cpp", bits=16)["path"], tiny.text(1), tmp_path)
    assert ids == tiny.tokenizer().encode(tiny.text(1)).ids
