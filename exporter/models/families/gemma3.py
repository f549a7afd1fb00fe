"""Gemma 3 with its vision tower, which is left out."""

from dataclasses import replace

from exporter.models.families import gemma3_text

FAMILY = replace(gemma3_text.FAMILY, text_model_type="gemma3_text")
