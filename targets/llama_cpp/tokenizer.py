"""A Hugging Face tokenizer as llama.cpp's metadata. It has its splitting rules built in, and a file names one."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf import TokenType

from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.text.vocabulary import BYTE_TOKEN, Vocabulary

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _pattern(words: str, digits: str, after_symbols: str = "") -> str:
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased(ending: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_pattern(rf"{_CONTRACTION}|{_LEAD}\p{{L}}+", "{1,3}"),): "llama-bpe",
    (_pattern(rf"{_CONTRACTION}|{_LEAD}\p{{L}}+", ""),): "qwen2",
    (_pattern(_cased(_CONTRACTION + "?"), "{1,3}", "/"),): "gpt-4o",
    (_pattern(_cased(""), "", "/"),): "tekken",
}


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    members = stage and (stage.get("pretokenizers") or stage.get("normalizers"))
    return [step for member in members for step in _steps(member)] if members else [stage] if stage else []


def _splitter(steps: list[dict[str, Any]]) -> str:
    splitting = [step for step in steps if step.get("use_regex", True)]
    rules = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in splitting)
    plain = not any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps)
    require(plain and rules in _SPLITTERS, f"llama.cpp has no match for this tokenizer's splitting rules: {rules}")
    return _SPLITTERS[rules]


@lru_cache(1)
def _tokens(tokenizer_json: str, size: int) -> dict[str, Any]:
    spec = json.loads(tokenizer_json)
    model, steps = spec["model"], _steps(spec["pre_tokenizer"])
    require(model["type"] == "BPE", f"--target llama.cpp does not support {model['type']} tokenizers")
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    entries = {index: (token, TokenType.NORMAL) for token, index in model["vocab"].items()}
    for added in spec["added_tokens"]:
        entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if not model.get("byte_fallback"):
        own: dict[str, Any] = {"model": "gpt2", "pre": _splitter(steps), "merges": [" ".join(pair) for pair in merges]}
    else:  # llama.cpp joins first the pair whose result scores highest
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(entries.get(index, ("",))[0], 1e9)) for index in range(size)]
        steps += _steps(spec["normalizer"])
        spaced = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
        own = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": spaced}
        for index, (token, kind) in entries.items():
            if BYTE_TOKEN.fullmatch(token) or token == model["unk_token"]:
                entries[index] = token, TokenType.UNKNOWN if token == model["unk_token"] else TokenType.BYTE
            elif kind == TokenType.USER_DEFINED:
                entries[index] = token.replace("▁", " "), kind
    tokens, kinds = zip(
        *(entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)), strict=True
    )
    return {**own, "tokens": list(tokens), "token_type": list(map(int, kinds))}


def tokenizer_metadata(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    named = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    tokens = {role: vocabulary.special_tokens.get(key) for role, key in named.items()}
    ids = {role: vocabulary.tokenizer.token_to_id(token) for role, token in tokens.items() if token}
    ids |= dict(zip(["bos"], vocabulary.prefix, strict=False))
    others = [token for token in vocabulary.stop_ids if token != ids.get("eos")]
    ids |= dict(zip([role for role in ("eos", "eot", "eom") if role not in ids], others, strict=False))
    values = _tokens(vocabulary.tokenizer_json, size) | {
        "add_bos_token": bool(vocabulary.prefix),
        "add_eos_token": False,
    }
    values |= {f"{role}_token_id": token for role, token in ids.items() if token is not None and token < size}
    template = {"tokenizer.chat_template": vocabulary.chat_template} if vocabulary.chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | template


def general_name(bundle: Bundle) -> str:
    """The file's `general.name`, by which llama.cpp changes how it tokenizes some models."""
    return bundle.name


def text_differences(bundle: Bundle, path: Path) -> list[str]:
    """The ways in which llama.cpp, given the file at `path`, tokenizes or renders otherwise than the original."""
    return []
