"""The ids and windows that calibration and evaluation make of text and chats."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from exporter.data import calibration, tokens
from exporter.evaluate.quality import read_windows
from runtime_cpu import InputError
from runtime_cpu.text.vocabulary import Vocabulary
from tests import tiny

VOCABULARY = tiny.random_bundle().vocabulary
MODEL = SimpleNamespace(vocabulary=VOCABULARY)
TOOL_CHAT = {
    "messages": [
        {"role": "user", "content": "rain?"},
        {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "sky", "arguments": '{"at":1}'}}]},
        {"role": "tool", "tool_call_id": "c1", "content": "yes"},
    ],
    "tools": [{"type": "function", "function": {"name": "sky"}}],
}


@pytest.mark.parametrize("kind", ["one word", "digits in threes"])
def test_long_text_gets_the_ids_of_the_whole(monkeypatch, kind):
    chooser = random.Random(0)
    runs = [chooser.choice([tiny.text(4, seed), "1234567" * 60, "a" * 333, " " * 70, "é\n"]) for seed in range(200)]
    text = "".join(runs)
    tokenizer = Tokenizer(models.BPE())
    if kind == "one word":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+"), "isolated")
    tokenizer.train_from_iterator(runs, trainers.BpeTrainer(vocab_size=120, max_token_length=8, show_progress=False))
    monkeypatch.setattr(tokens, "_SPAN", 1000)
    monkeypatch.setattr(tokens, "_OVERLAP", 200)
    pieces = (text[start : start + 100] for start in range(0, len(text), 100))
    spans = list(tokens.encode_long_text(pieces, Vocabulary(tokenizer.to_str())))
    assert len(spans) > 10
    assert [token for span in spans for token in span] == tokenizer.encode(text).ids


def test_evaluation_cuts_windows_as_llama_perplexity_does(text_file):
    ids = VOCABULARY.encode(text_file.read_text("utf-8"))
    prefix = VOCABULARY.prefix
    wanted = [prefix + ids[start + len(prefix) : start + 64] for start in range(0, len(ids) - 63, 64)]
    windows, summary = read_windows(MODEL, text_file, 64, None)
    assert windows.tolist() == wanted
    assert summary["tokens"] == 64 * len(wanted)
    assert read_windows(MODEL, text_file, 64, 3)[0].tolist() == wanted[:3]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ("{{ call.function.arguments | tojson }}", '{"at": 1}'),
        ("{{ '' + call.function.arguments }}", '{"at":1}'),
    ],
)
def test_tools_calls_and_ids_reach_the_template(tmp_path, arguments, wanted):
    template = (
        "{{ bos_token }}{{ tools[0].function.name }}{% for m in messages %}|{{ m.content }}{{ m.tool_call_id }}"
        "{% for call in m.tool_calls %}" + arguments + "{% endfor %}{% endfor %}"
    )
    vocabulary = replace(VOCABULARY, chat_template=template, special_tokens={"bos_token": "<s>"})
    (tmp_path / "a.jsonl").write_text(json.dumps(TOOL_CHAT))
    ids = vocabulary.encode(f"<s>sky|rain?|{wanted}|yesc1", add_special_tokens=False)
    windows, summary = read_windows(SimpleNamespace(vocabulary=vocabulary), tmp_path / "a.jsonl", len(ids), None)
    assert windows.tolist() == [ids]
    assert not summary["skipped"]


def test_a_template_that_ignores_tools_or_fails_is_reported(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    path.write_text((json.dumps(TOOL_CHAT) + "\n") * 30)
    summary = calibration.read_corpus(path, VOCABULARY, tiny.CONFIG, 0).summary
    assert (summary["chats"], list(summary["skipped"].values())) == (30, [30, 30])
    assert "`tool_calls`" in capsys.readouterr().err
    failing = replace(VOCABULARY, chat_template="{{ raise_exception('no') }}")
    with pytest.raises(InputError, match="record 1: the chat template failed"):
        calibration.read_corpus(path, failing, tiny.CONFIG, 0)


def test_a_text_too_long_to_hold_gives_the_same_sample(text_file, monkeypatch):
    monkeypatch.setattr(calibration, "_SAMPLE_CHARACTERS", 30_000)
    held = calibration.read_corpus(text_file, VOCABULARY, tiny.CONFIG, 3)
    monkeypatch.setattr(calibration, "MAX_CHARACTERS", 10_000)
    reread = calibration.read_corpus(text_file, VOCABULARY, tiny.CONFIG, 3)
    assert torch.equal(held.training, reread.training)
    assert "outside a random sample" in reread.summary["description"]
