"""The ways to split text before byte-level BPE that llama.cpp has built in. A file names one."""

from dataclasses import dataclass

from runtime_cpu.errors import InputError
from targets.tokenizer_steps import GPT2_PATTERN, Step


@dataclass(frozen=True)
class Splitter:
    name: str
    """The value of `tokenizer.ggml.pre`."""
    rules: tuple[str, ...]
    """The pre-tokenizers that it stands for: each one's pattern or, where it has none, its type."""
    patterns: tuple[str, ...]
    """What llama.cpp splits by, one after another."""
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+"
_UNICODE_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"  # llama.cpp's stand-in, which leaves combining marks out


def _pattern(words: str, digits: str, after_symbols: str = "") -> str:
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(upper: str, lower: str, ending: str = "") -> str:
    return f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"


def _gpt4o(upper: str, lower: str) -> str:
    return _pattern(_cased_words(upper, lower, f"{_CONTRACTION}?"), r"\p{N}{1,3}", "/")


def _tekken(upper: str, lower: str) -> str:
    return _pattern(_cased_words(upper, lower), r"\p{N}", "/")


_LLAMA3 = _pattern(_WORDS, r"\p{N}{1,3}")
_QWEN2 = _pattern(_WORDS, r"\p{N}")
SPLITTERS = (
    Splitter("gpt-2", ("ByteLevel",), (GPT2_PATTERN,)),
    Splitter("smollm", ("Digits", "ByteLevel"), (r"\p{N}", GPT2_PATTERN)),
    Splitter("llama-bpe", (_LLAMA3,), (_LLAMA3,), ignores_merges=True),
    Splitter("qwen2", (_QWEN2,), (_QWEN2,)),
    Splitter("gpt-4o", (_gpt4o(*_UNICODE_CASES),), (_gpt4o(*_ASCII_CASES),)),
    Splitter("tekken", (_tekken(*_UNICODE_CASES),), (_tekken(*_ASCII_CASES),), ignores_merges=True),
)


def find_splitter(pre_tokenizers: list[Step]) -> Splitter:
    splitting = [step for step in pre_tokenizers if step.get("use_regex", True)]
    rules = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in splitting)
    unusual = any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in pre_tokenizers)
    for splitter in SPLITTERS:
        if rules in (splitter.rules, splitter.patterns) and not unusual:
            return splitter
    raise InputError(f"llama.cpp has no match for this tokenizer's splitting rules: {rules}")
