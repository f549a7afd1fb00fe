"""Small tokenizers of each kind that models have, and bundles that hold them."""

import json
from dataclasses import replace
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from runtime_cpu.text.vocabulary import Vocabulary
from targets.llama_cpp.splitters import SPLITTERS
from targets.probes import probe_texts
from tests import tiny

SPECIAL = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<|endoftext|>"}
SIZE = 2048


@cache
def _training_texts():
    """With the probes among them, so that merges cross the places where runtimes may split."""
    probes = [text for texts in probe_texts(tiny.tokenizer(), 0).values() for text in texts if len(text) < 99]
    return [*tiny.text(100).splitlines(), *probes]


def _trained(made, vocab_size, **options):
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=SPECIAL, show_progress=False, **options)
    made.train_from_iterator(_training_texts(), trainer)
    return made


def byte_level(name="gpt-2"):
    """Split as by llama.cpp's `tokenizer.ggml.pre` of this name."""
    splitter = next(splitter for splitter in SPLITTERS if splitter.name == name)
    made = Tokenizer(models.BPE(ignore_merges=splitter.ignores_merges))
    made.decoder = decoders.ByteLevel()
    if name == "gpt-2":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    elif name == "smollm":
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    else:
        split = pre_tokenizers.Split(Regex(splitter.rules[0]), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return _trained(made, 1200, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentencepiece(prefix="always"):
    """BPE with byte fallback. A space goes before each text between added tokens, only the "first", or "never"."""
    made = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    spec = json.loads(_trained(made, 400, limit_alphabet=70).to_str())
    first_byte = len(spec["model"]["vocab"])
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": first_byte + byte for byte in range(256)}
    made = Tokenizer.from_str(json.dumps(spec))
    made.pre_tokenizer = None
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", 1, 0)])
    if prefix == "always":
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    return made


def with_metaspace_decoder():
    made = sentencepiece()
    made.decoder = decoders.Metaspace()
    return made


def unigram():
    made = Tokenizer(models.Unigram())
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer(vocab_size=100, special_tokens=SPECIAL, unk_token="<unk>", show_progress=False)
    made.train_from_iterator(tiny.text(300).splitlines(), trainer)
    return made


def with_flags(made, tokens, **flags):
    made.add_special_tokens([AddedToken(token, special=True, normalized=False, **flags) for token in tokens])
    return made


def with_normalizer(made, normalizer):
    made.normalizer = normalizer
    return made


@cache
def _bundle():
    return tiny.random_bundle("int8")


def bundle_with(made, template=tiny.TEMPLATE, special_tokens=NAMED, name="model"):
    """Only its tokenizer's files can be used, since its weights have fewer rows than it says."""
    bundle = _bundle()
    decoder = replace(bundle.decoder, config=replace(bundle.decoder.config, vocab=SIZE))
    return replace(
        bundle, name=name, decoder=decoder, vocabulary=Vocabulary(made.to_str(), (1,), template, special_tokens)
    )
