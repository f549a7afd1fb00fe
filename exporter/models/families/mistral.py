"""Mistral: Llama with a sliding window."""

from exporter.models.families.family import FULL_ROPE, SILU, Family

FAMILY = Family(settings=SILU | FULL_ROPE)
