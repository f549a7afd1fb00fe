"""`--target llama.cpp`, against the gguf package's decoders and llama.cpp itself."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFReader, quants
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import runtime_cpu
from quant.formats.ggml import BLOCK_FORMATS
from quant.solvers.ldlq import damp, quantize
from runtime_cpu import InputError
from targets.bench.latency import logit_error
from targets.llama_cpp import tokenizer as stock_tokenizer
from tests import families, tiny
from tests.exporter.test_cli import command, figures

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
    options = [
        "-m",
        path,
        "-p",
        text,
        "--save-logits",
        "--logits-output-dir",
        tmp_path / "logits",
        "-c",
        "128",
        "-t",
        "1",
    ]
    subprocess.run([tiny.program("llama-debug"), *options], check=True, capture_output=True)
    ids = np.fromfile(next(tmp_path.glob("logits/*-tokens.bin")), np.int32)
    return ids.tolist(), np.fromfile(
        next(file for file in tmp_path.glob("logits/*.bin") if "-tokens" not in file.name), "f4"
    )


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


def sentencepiece_like():
    made = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.train_from_iterator(
        [tiny.text(300).replace("\n", " ")], trainers.BpeTrainer(vocab_size=80, special_tokens=[*tiny.SPECIAL, "<unk>"])
    )
    spec = json.loads(made.to_str())
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": 80 + byte for byte in range(256)}
    made = Tokenizer.from_str(json.dumps(spec))
    made.pre_tokenizer = None
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return made


def split_by(name):
    made, rules = (
        Tokenizer.from_str(tiny.tokenizer().to_str()),
        next(k for k, v in stock_tokenizer._SPLITTERS.items() if v == name),
    )
    if name == "smollm":
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), made.pre_tokenizer])
    elif name != "gpt-2":
        steps = [pre_tokenizers.Split(Regex(rules[0]), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return made


@pytest.mark.parametrize("name", [*stock_tokenizer._SPLITTERS.values(), "sentencepiece"])
def test_llama_tokenize_gives_hugging_faces_ids(export, tmp_path, name):
    model, made = (
        tiny.save_model(tmp_path / "model"),
        sentencepiece_like() if name == "sentencepiece" else split_by(name),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", eos_token="</s>").save_pretrained(
        model
    )
    options = [
        "-m",
        export(model, target="llama.cpp", bits=16)["path"],
        "-p",
        MIXED,
        "--ids",
        "--no-escape",
        "--log-disable",
    ]
    result = subprocess.run([tiny.program("llama-tokenize"), *options], check=True, capture_output=True)
    assert json.loads(result.stdout) == made.encode(MIXED).ids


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
