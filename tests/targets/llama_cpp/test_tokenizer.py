"""The llama.cpp file's tokenizer and what is reported of it, against llama.cpp itself."""

import json
import re
import subprocess

import pytest
import transformers
from gguf import GGUFValueType, GGUFWriter
from tokenizers import Tokenizer, normalizers, processors

from targets.llama_cpp.emulator import Emulator
from targets.llama_cpp.tokenizer import general_name, text_differences, tokenizer_metadata
from targets.llama_cpp.vocabulary import convert_vocabulary
from targets.probes import probe_texts
from tests import tiny
from tests.targets import tokenizer_kinds as kinds

PHI3_MARKS = ["</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]


def phi3():
    return kinds.with_flags(kinds.sentencepiece(), PHI3_MARKS, rstrip=True)


def without_added_token(made, token):
    spec = json.loads(made.to_str())
    spec["added_tokens"] = [added for added in spec["added_tokens"] if added["content"] != token]
    return Tokenizer.from_str(json.dumps(spec))


def with_template(made, single):
    made.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 0), ("</s>", 1)])
    return made


SOUND = {name: lambda name=name: kinds.byte_level(name) for name in ("gpt-2", "smollm", "llama-bpe", "qwen2")}
SOUND |= {"always": kinds.sentencepiece, "never": lambda: kinds.sentencepiece("never"), "phi3": phi3}
UNSOUND = {
    "gpt-4o": (lambda: kinds.byte_level("gpt-4o"), "other scripts"),
    "tekken": (lambda: kinds.byte_level("tekken"), "other scripts"),
    "first": (lambda: kinds.sentencepiece("first"), "next to special"),
    "NFC": (lambda: kinds.with_normalizer(kinds.byte_level("qwen2"), normalizers.NFC()), "unnormalized Unicode"),
    "lowercase": (lambda: kinds.with_normalizer(kinds.byte_level(), normalizers.Lowercase()), "ordinary prose"),
    "lstrip": (lambda: kinds.with_flags(kinds.byte_level(), ["<|end|>"], lstrip=True), "next to special"),
    "rstrip": (lambda: kinds.with_flags(kinds.byte_level(), ["<|end|>"], rstrip=True), "next to special"),
    "single word": (lambda: kinds.with_flags(kinds.byte_level(), ["<|end|>"], single_word=True), "next to special"),
    "ordinary </s>": (lambda: without_added_token(kinds.byte_level(), "</s>"), "the end of a turn"),
}


def llama_tokenize(bundle, text, tmp_path):
    """With a file that holds only the tokenizer."""
    writer = GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_name(general_name(bundle))
    for key, value in tokenizer_metadata(bundle.vocabulary, kinds.SIZE).items():
        writer.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = ["-m", tmp_path / "vocabulary.gguf", "--stdin", "--ids", "--no-escape", "--log-disable"]
    command = [tiny.program("llama-tokenize"), *options]
    return json.loads(subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout)


def all_probes(made):
    return "<s>".join(text for texts in probe_texts(made, kinds.SIZE).values() for text in texts) + "a</s>a"


@pytest.mark.parametrize("name", SOUND)
def test_sound_tokenizer_gives_the_same_ids_and_no_report(name, tmp_path):
    made = SOUND[name]()
    bundle = kinds.bundle_with(made)
    assert llama_tokenize(bundle, all_probes(made), tmp_path) == made.encode(all_probes(made)).ids
    assert text_differences(bundle, tmp_path) == []


@pytest.mark.parametrize("name", UNSOUND)
def test_what_llama_cpp_tokenizes_otherwise_is_foreseen_and_named(name, tmp_path):
    make, words = UNSOUND[name]
    made = make()
    bundle = kinds.bundle_with(made)
    text = all_probes(made)
    ids = llama_tokenize(bundle, text, tmp_path)
    assert ids != made.encode(text).ids
    assert ids == Emulator(convert_vocabulary(made.to_str(), kinds.SIZE), named_phi3=False).encode(text)
    assert any(words in difference for difference in text_differences(bundle, tmp_path))


@pytest.mark.parametrize("name", ["merged", "from-PHI3", "Phi-3.5-mini", "modern-bert"])
@pytest.mark.parametrize("make", [kinds.byte_level, phi3, tiny.tokenizer])
def test_name_does_not_change_the_ids(make, name, tmp_path):
    made = Tokenizer.from_str(make().to_str())
    made.add_special_tokens(["[MASK]"])
    text = "<|user|>\nthe fox [MASK]<|end|> a"
    assert llama_tokenize(kinds.bundle_with(made, name=name), text, tmp_path) == made.encode(text).ids


@pytest.mark.parametrize(
    ("single", "template", "words"),
    [
        ("<s> $A </s>", tiny.TEMPLATE, "the start or end of a plain prompt"),
        ("<s> $A", "<|user|>{{ messages[0].content }}", "it reads ['<s>', '<|user|>'"),
        ("$A", "{{ messages[0].content | center(20) }}", "the filter `center`"),
        (
            "$A",
            "{{ 'think' if enable_thinking else 'answer' }}",
            "since it sets enable_thinking: 'think', not 'answer'",
        ),
    ],
)
def test_another_prompt_is_named(single, template, words, tmp_path):
    [difference] = text_differences(kinds.bundle_with(with_template(kinds.byte_level(), single), template), tmp_path)
    assert words in difference


def test_llama_cpp_renders_the_originals_prompt(export, tmp_path):
    """The model has no BOS token, for which llama.cpp would give the template one of its own."""
    model = tiny.save_model(tmp_path / "model")
    made = with_template(Tokenizer.from_str(tiny.tokenizer().to_str()), "$A")
    template = (
        "\n{% for message in messages %}\n  {% if true %}\n{{ bos_token }}{{ message.content }}{{ pad_token }}\n"
        "  {% endif %}\n{% endfor %}{{ '\\u00e9' }}{% raw %}{{}}{% endraw %}"
    )
    original = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="</s>", pad_token="<|end|>", chat_template=template
    )
    original.save_pretrained(model)
    summary = export(model, target="llama.cpp", bits=16)
    options = [
        "-m",
        summary["path"],
        "--jinja",
        "-cnv",
        "-st",
        "-p",
        "the fox",
        "-n",
        "1",
        "-t",
        "1",
        "--verbose-prompt",
    ]
    command = [tiny.program("llama-completion"), *options]
    log = subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stderr
    ids = [int(token) for token in re.findall(rb"(\d+) -> '", log)]
    assert ids == original.apply_chat_template([{"role": "user", "content": "the fox"}])["input_ids"]
    assert summary["text_differences"] == []
