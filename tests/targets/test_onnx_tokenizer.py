"""The ONNX folder's tokenizer in GenAI, in transformers and in our runtime, against the original."""

import json
import random

import onnxruntime_genai as genai
import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, processors

import runtime_cpu
from targets.onnx import folder
from targets.onnx.tokenizer import text_differences
from targets.probes import CHATS
from tests import tiny
from tests.targets import tokenizer_kinds as kinds

SOUND = {name: lambda name=name: kinds.byte_level(name) for name in ("gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o")}
SOUND |= {prefix: lambda prefix=prefix: kinds.sentencepiece(prefix) for prefix in ("always", "never")}
SOUND["Metaspace decoder"] = kinds.with_metaspace_decoder
INDENTED = """
{% if tools is not none %}
  {% for t in tools %}
{{ t | tojson(indent=4) }}
  {% endfor %}
{% endif %}
{% for message in messages %}
  {# a comment #}
  {% if message.role == 'assistant' %}
    {% generation %}<|assistant|>{{ message.content }}{% endgeneration %}{{ pad_token }}
  {% else %}
<|user|>{{ message.content | trim }}{{ '\\u00e9' }}{% raw %}{{}}{% endraw %}<|end|>
  {% endif %}
{% endfor %}
"""


def write(bundle, tmp_path):
    folder.write(bundle, tmp_path / "model")
    return tmp_path / "model"


def random_texts():
    chooser = random.Random(1)
    parts = [*tiny.text(5).split(), " ", " ", "   ", "\n", "1999", "'s", "(", "▁", "<|end|>", "</s>"]
    return ["".join(chooser.choices(parts, k=8)) for _ in range(100)]


@pytest.mark.parametrize("name", SOUND)
def test_sound_tokenizer_gives_the_same_ids_and_no_report(name, tmp_path):
    made = SOUND[name]()
    bundle = kinds.bundle_with(made)
    path = write(bundle, tmp_path)
    tokenizer = genai.Tokenizer(str(path))
    for text in random_texts():
        assert tokenizer.encode(text).tolist() == made.encode(text).ids
    assert text_differences(bundle, path) == []


@pytest.mark.parametrize(
    "make", [SOUND["smollm"], SOUND["qwen2"], SOUND["always"], kinds.with_metaspace_decoder, kinds.unigram]
)
@pytest.mark.parametrize("single", ["$A", "<s> $A </s>"])
def test_other_readers_get_the_originals_ids_and_text(make, single, tmp_path):
    made = make()
    made.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 0), ("</s>", 1)])
    path = write(kinds.bundle_with(made), tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(path)
    ours = Tokenizer.from_file(str(path / "tokenizer.json"))
    for text in random_texts():
        ids = made.encode(text).ids
        assert theirs.encode(text) == ours.encode(text).ids == ids
        assert ours.decode(ids) == made.decode(ids)


def test_indented_template_renders_as_in_transformers(tmp_path):
    made = kinds.byte_level()
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=INDENTED, **kinds.NAMED)
    bundle = kinds.bundle_with(made, INDENTED)
    path = write(bundle, tmp_path)
    in_genai = genai.Tokenizer(str(path))
    in_transformers = transformers.AutoTokenizer.from_pretrained(path)
    for chat in CHATS:
        expected = original.apply_chat_template(chat.messages, chat.tools, tokenize=False)
        tools = json.dumps(chat.tools) if chat.tools else ""
        assert in_genai.apply_chat_template(json.dumps(chat.messages), tools=tools) == expected
        assert in_transformers.apply_chat_template(chat.messages, chat.tools, tokenize=False) == expected
    assert text_differences(bundle, path) == []


def test_our_runtime_reads_the_rewritten_template(export, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(INDENTED)
    summary = export(model, target="onnx", bits=16)
    chat = CHATS[2].messages
    expected = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(chat)["input_ids"]
    assert runtime_cpu.load(summary["path"]).encode_chat(chat) == expected
    assert summary["text_differences"] == []


@pytest.mark.parametrize(
    ("make", "text", "words"),
    [
        (lambda: kinds.sentencepiece("first"), "<|user|>the", "next to special or added tokens"),
        (lambda: kinds.with_normalizer(kinds.byte_level(), normalizers.NFKC()), "ﬁne", "unnormalized Unicode"),
        (lambda: kinds.with_flags(kinds.byte_level(), ["<|end|>"], lstrip=True), "the <|end|>", "added tokens"),
        (kinds.unigram, "the  fox", "spaces and line breaks"),
    ],
)
def test_what_genai_tokenizes_otherwise_is_named(make, text, words, tmp_path):
    made = make()
    bundle = kinds.bundle_with(made)
    path = write(bundle, tmp_path)
    tokenizer = genai.Tokenizer(str(path))
    assert tokenizer.encode("the fox").tolist() == made.encode("the fox").ids
    assert tokenizer.encode(text).tolist() != made.encode(text).ids
    assert any(words in difference for difference in text_differences(bundle, path))


def test_tokenizer_that_cannot_encode_every_probe_is_still_compared(tmp_path):
    bundle = kinds.bundle_with(Tokenizer(models.Unigram([("a", -1.0), ("the", -1.0)])), template=None)
    assert all(difference.startswith("GenAI ") for difference in text_differences(bundle, write(bundle, tmp_path)))


def test_what_genai_cannot_use_is_named(tmp_path):
    bundle = kinds.bundle_with(kinds.byte_level(), "{{ messages[0].content | center(20) }}")
    [difference] = text_differences(bundle, write(bundle, tmp_path))
    assert difference.startswith("GenAI cannot render a question")

    bundle = kinds.bundle_with(Tokenizer(models.WordLevel({"<unk>": 0, "a": 1}, "<unk>")))
    folder.write(bundle, tmp_path / "words")
    assert text_differences(bundle, tmp_path / "words")[0].startswith("GenAI ")
