"""Llama 1 to 3.2, Vicuna and SmolLM2."""

from exporter.models.families.family import FULL_ROPE, SILU, Family

FAMILY = Family(settings=SILU | FULL_ROPE | {"sliding_window": (None,)})
