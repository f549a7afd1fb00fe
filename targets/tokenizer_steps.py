"""The normalizers, pre-tokenizers and decoders of a tokenizer.json."""

from typing import Any

type Step = dict[str, Any]
"""One of them as the file has it: its "type", and that type's settings."""

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""What a ByteLevel pre-tokenizer splits by, unless its `use_regex` is off."""


def steps_of(stage: Step | None) -> list[Step]:
    """In their order, with sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("decoders") or []
    return [step for member in members for step in steps_of(member)]
