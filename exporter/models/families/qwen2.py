"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from exporter.models.families.family import FULL_ROPE, SILU, Family

FAMILY = Family(settings=SILU | FULL_ROPE | {"use_mrope": (None, False)})
