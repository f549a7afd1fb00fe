"""Qwen3: Llama with a norm on each head's query and key."""

from exporter.models.families.family import FULL_ROPE, QK_NORMS, SILU, Family

FAMILY = Family(settings=SILU | FULL_ROPE, output_norms=QK_NORMS)
