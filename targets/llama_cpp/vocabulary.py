"""As much of a tokenizer.json as llama.cpp's metadata can hold."""

import json
from dataclasses import dataclass
from functools import lru_cache

from gguf import TokenType

from runtime_cpu.errors import require
from runtime_cpu.text.tokenizer import BYTE_TOKEN
from targets.llama_cpp.splitters import Splitter, find_splitter
from targets.tokenizer_steps import Step, steps_of

_UNMERGED_RANK = 1e9


@dataclass(frozen=True)
class ByteLevelBpe:
    splitter: Splitter
    merges: list[tuple[str, str]]


@dataclass(frozen=True)
class SentencePiece:
    scores: list[float]
    """By id. Of adjacent pieces that make a token, llama.cpp first joins those whose token scores highest."""
    space_prefix: bool
    """Whether a space goes before the text, and after every added token."""


@dataclass(frozen=True)
class GgufVocabulary:
    tokens: list[str]
    types: list[TokenType]
    model: ByteLevelBpe | SentencePiece


@lru_cache(1)  # planning predicts the file's size many times
def convert_vocabulary(tokenizer_json: str, size: int) -> GgufVocabulary:
    """With one token for each of the model's `size` rows."""
    spec = json.loads(tokenizer_json)
    model = spec["model"]
    require(model["type"] == "BPE", f"--target llama.cpp does not support {model['type']} tokenizers")
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [(left, right) for left, right in pairs]
    pre_tokenizers = steps_of(spec["pre_tokenizer"])

    entries = {token_id: (token, TokenType.NORMAL) for token, token_id in model["vocab"].items()}
    for added in spec["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    rows = [entries.get(token_id, (f"[PAD{token_id}]", TokenType.UNUSED)) for token_id in range(size)]
    tokens = [token for token, _ in rows]
    types = [token_type for _, token_type in rows]
    if not model.get("byte_fallback"):
        return GgufVocabulary(tokens, types, ByteLevelBpe(find_splitter(pre_tokenizers), merges))

    first_ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(first_ranks.get(token, _UNMERGED_RANK)) for token in tokens]
    space_prefix = any(map(_prepends_space, pre_tokenizers + steps_of(spec["normalizer"])))
    for token_id, token in enumerate(tokens):
        if token == model["unk_token"]:
            types[token_id] = TokenType.UNKNOWN
        elif BYTE_TOKEN.fullmatch(token):
            types[token_id] = TokenType.BYTE
        elif types[token_id] == TokenType.USER_DEFINED:  # these are matched before spaces become ▁
            tokens[token_id] = token.replace("▁", " ")
    return GgufVocabulary(tokens, types, SentencePiece(scores, space_prefix))


def _prepends_space(step: Step) -> bool:
    return step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never"
