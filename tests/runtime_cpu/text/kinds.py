"""One small tokenizer of each kind, with marks that are special and marks that are only added."""

from functools import cache

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from runtime_cpu.text.vocabulary import Vocabulary
from tests import tiny

KINDS = ["bytes", "metaspace", "prepend", "unigram"]
PLAIN_MARKS = ["<think>", "</think>", "<|tool|>"]
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@cache
def tokenizer_json(kind):
    letters = ["▁", *map(chr, range(33, 127))]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "▁f", "ox", "▁fox"]
    if kind == "bytes":
        made = Tokenizer.from_str(tiny.tokenizer().to_str())
        made.normalizer = normalizers.NFKC()
    else:
        if kind == "unigram":
            model = models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True)
        else:
            vocab = {piece: index for index, piece in enumerate(pieces)}
            model = models.BPE(vocab, [("▁", "f"), ("o", "x"), ("▁f", "ox")], unk_token="<unk>", byte_fallback=True)
        made = Tokenizer(model)
        if kind == "prepend":
            made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        made.decoder = decoders.Sequence(steps)
        made.add_special_tokens([AddedToken(token, rstrip=token == "<|end|>") for token in ["<unk>", *tiny.SPECIAL]])
    made.add_tokens([AddedToken(token, normalized=kind == "bytes") for token in [*PLAIN_MARKS, "<b>"]])
    return made.to_str()


def vocabulary(template=tiny.TEMPLATE, kind="bytes"):
    return Vocabulary(tokenizer_json(kind), (), template, SPECIAL_TOKENS)


def reference(template=tiny.TEMPLATE, kind="bytes"):
    backend = Tokenizer.from_str(tokenizer_json(kind))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **SPECIAL_TOKENS)
