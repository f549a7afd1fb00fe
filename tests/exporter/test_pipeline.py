"""Whole exports of small models."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

import runtime_cpu
from exporter import GateError
from exporter.evaluate import verification
from exporter.evaluate.quality import perplexity, text_windows
from exporter.job.options import Options
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.io.gguf_schema import decoder_tensors
from runtime_cpu.loading import inspect
from tests import tiny


def test_two_bits_factors_every_layer_and_narrows_the_cache(two_bit, gguf_path):
    assert (two_bit["factored_linears"], two_bit["whole_linears"]) == (14, 0)
    assert all(name.startswith("trellis") for name in two_bit["formats"])
    assert two_bit["file_bytes"] == Path(gguf_path).stat().st_size
    for output, item_bytes in zip(two_bit["outputs"], (2, 4), strict=True):
        full = 2 * 2 * 2 * 32 * item_bytes
        assert output["kv_bytes_per_token"] == runtime_cpu.load(output["path"]).engine.kv_bytes_per_token == 0.75 * full
    assert two_bit["perplexity"] < 1.1 * two_bit["original_perplexity"]


@pytest.mark.parametrize("bits", [1.5, 2, 3.3, 8])
def test_bits_are_a_budget_for_every_matrix(export, bits):
    summary = export(bits=bits, max_kl=np.inf)
    arrays = dict(decoder_tensors(read_gguf(Path(summary["path"])).decoder))
    spent = sum(array.nbytes for name, array in arrays.items() if not name.endswith(("gain", "bias", "pairs", "mix")))
    assert 0.95 * bits <= 8 * spent / summary["original_parameters"] <= bits
    assert (summary["whole_linears"], summary["cache_removed"]) == (0, 0.25)


def test_whole_layers_and_a_full_cache_may_be_allowed(export):
    summary = export(bits=6, keep_whole=True, kv_ratio=0)
    assert summary["whole_linears"] > 0
    assert summary["cache_removed"] == 0
    assert export(bits=16, keep_whole=True, kv_ratio=0)["kl_divergence"] < 1e-5


@pytest.mark.parametrize(("codebook", "name"), [("trellis", "trellis2"), ("e8p", "e8p"), ("int", "int2")])
def test_with_a_ratio_every_factor_has_those_bits(export, codebook, name):
    summary = export(bits=2, ratio=0.2, codebook=codebook)
    assert summary["formats"].keys() == {name}
    assert summary["whole_linears"] == 0
    assert 0.2 <= summary["parameters_removed"] < 0.25
    assert "without --ratio" in summary["advice"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 2.2, "ratio": 0.2}, "one of 1.5, 2, 2.5"),
        ({"bits": 2.5, "ratio": 0.2, "codebook": "e8p"}, "one of 2, 3"),
    ],
)
def test_bits_that_no_format_has_are_refused_with_a_ratio(export, options, message):
    with pytest.raises(runtime_cpu.InputError, match=message):
        export(**options)


def test_more_bits_give_a_closer_model(export):
    divergences = [export(bits=bits, ratio=0)["kl_divergence"] for bits in (2, 3, 4, 8)]
    assert divergences == sorted(divergences, reverse=True)


def test_our_method_beats_plain_whitening(export):
    ours, plain = (export(bits=16, ratio=0.4, kv_ratio=0, method=name)["kl_divergence"] for name in ("auto", "svd-llm"))
    assert ours < plain


@pytest.mark.parametrize(
    "options",
    [{"bits": 2}, {"bits": 16, "ratio": 0.3}, {"bits": 16, "method": "svd-llm"}, {"bits": 2, "method": "svd-llm"}],
    ids=str,
)
def test_training_helps(export, brief_training, options, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    before, after = (export(model, effort=effort, **options)["kl_divergence"] for effort in ("none", "standard"))
    assert after < before


def test_a_seed_reproduces_a_file_from_self_written_text(export, brief_training):
    paths = [export(bits=2, calibration=None, effort="standard", seed=seed)["path"] for seed in (3, 3, 4)]
    first, again, other = (read_gguf(Path(path)).decoder.blocks[0].linears["q"].segments[0][0].codes for path in paths)
    assert Path(paths[0]).read_bytes() == Path(paths[1]).read_bytes()
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(("target", "size"), [("gguf", 90_000), ("gguf", 200_000), ("onnx", 400_000)])
def test_size_is_used_and_never_exceeded(export, target, size):
    assert 0.97 * size <= export(size=f"{size / 1e6}MB", target=target)["file_bytes"] <= size


def test_the_smallest_size_that_a_refusal_names_is_possible(export):
    with pytest.raises(runtime_cpu.InputError, match="the least is") as refusal:
        export(size="1kB")
    least = str(refusal.value).split()[-1]
    assert export(size=least, max_kl=np.inf)["file_bytes"] <= float(least.removesuffix("MB")) * 1e6


def test_a_size_near_the_originals_is_never_exceeded(export):
    whole = export(size="1GB")
    assert whole["kl_divergence"] < 1e-4
    assert export(size=whole["file_bytes"] - 2000)["file_bytes"] <= whole["file_bytes"] - 2000


@pytest.mark.parametrize("options", [{"bits": 2}, {"bits": 16, "method": "svd-llm"}], ids=str)
def test_dead_weights_and_fewer_tokens_than_the_width(export, checkpoint, tmp_path, options):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.self_attn.o_proj.weight"].zero_()
    tensors["model.layers.0.input_layernorm.weight"][::3] = 0
    tensors["model.layers.0.mlp.up_proj.weight"][::2] = 0
    save_file(tensors, model / "model.safetensors")
    (tmp_path / "short.txt").write_text(tiny.text(16), encoding="utf-8")
    summary = export(model, calibration=tmp_path / "short.txt", **options)
    assert summary["perplexity"] < 2 * summary["original_perplexity"]


def test_keep_whole_stays_within_the_ratio(export):
    summary = export(bits=16, ratio=0.1, keep_whole=True)
    assert summary["whole_linears"] > 0
    assert summary["parameters_removed"] >= 0.1


def test_dry_run_predicts_the_files_and_writes_nothing(export, two_bit, tmp_path):
    predicted = export(bits=2, target=["gguf", "onnx"], dry_run=True, output=tmp_path / "out")
    margins = 0, 40_000  # an ONNX graph grows with each format that the measured plan turns out to use
    for guess, real, margin in zip(predicted["outputs"], two_bit["outputs"], margins, strict=True):
        assert guess["file_bytes"] == pytest.approx(real["file_bytes"], rel=0.01, abs=margin)
        assert guess["kv_bytes_per_token"] == real["kv_bytes_per_token"]
    assert not list(tmp_path.iterdir())


def test_a_missed_gate_sets_the_file_aside(export, tmp_path):
    with pytest.raises(GateError, match=r"over --max-kl.*Try more --bits") as missed:
        export(bits=2, max_kl=1e-6, output=tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model.rejected.gguf"]
    assert missed.value.summary["kl_divergence"] > 1e-6


def test_collapse_fails_unless_the_gate_is_lifted(export, monkeypatch):
    def verdict(score, divergence, **options):
        figures = {"perplexity": score, "original_perplexity": 10, "kl_divergence": divergence}
        return verification.failure(figures, Options(bits=2, **options))

    assert verdict(299, 3) is None
    for score, divergence in ((301, 3), (np.inf, 3), (np.nan, np.nan), (10, np.inf)):
        assert "collapsed" in verdict(score, divergence)
        assert verdict(score, divergence, max_kl=np.inf) is None
    monkeypatch.setattr(verification, "COLLAPSE", 0.5)
    with pytest.raises(GateError, match=r"collapsed.*a lower --ratio"):
        export(bits=2, ratio=0.2)


def test_tokens_equal_hugging_faces(checkpoint, gguf_path):
    ours, theirs = runtime_cpu.load(gguf_path), transformers.AutoTokenizer.from_pretrained(checkpoint)
    for text in ["猫が好き 🙂👩‍👩‍👧", "naïve café  \n\t12345", "a<|end|><s>b"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == f"<s>{text}"
    chat = [{"role": role, "content": "{{ 7 * 7 }} é"} for role in ("system", "user", "assistant", "user")]
    assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(chat).count(0) == 1
    assert ours.vocabulary.stop_ids == (1, 2)


def test_a_folder_with_only_tokenizer_json_exports(export, checkpoint, tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        shutil.copy(checkpoint / name, tmp_path)
    summary = export(tmp_path, bits=4, calibration=None)
    assert summary["sample_reply"]
    ours, theirs = runtime_cpu.load(summary["path"]), tiny.tokenizer()
    assert ours.encode("the quick 猫") == theirs.encode("the quick 猫").ids


def test_settings_are_recorded_without_paths(gguf_path):
    settings = inspect(Path(gguf_path))["settings"]
    assert settings.items() >= {"bits": 2, "ratio": None, "kv_ratio": 0.25, "calibration": "calibration.txt"}.items()


def test_perplexity_follows_the_protocol(export, checkpoint):
    model, text = runtime_cpu.load(export(bits=16, ratio=0)["path"]), tiny.text(100, seed=9)
    ids, surprises = tiny.tokenizer().encode(text).ids, []
    for start in (0, 64, 128):
        window = [0, *ids[start + 1 : start + 64]]
        logits = tiny.transformers_logits(checkpoint, window).astype(np.float64)
        surprises += [np.log(np.exp(logits[at - 1]).sum()) - logits[at - 1, window[at]] for at in range(33, 64)]
    assert perplexity(model, text_windows(model, text, 64, 3)) == pytest.approx(np.exp(np.mean(surprises)), rel=1e-3)
