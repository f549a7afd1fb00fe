"""The supported architectures. Each `model_type` of transformers has a file of that name, which defines `FAMILY`."""

from importlib import import_module

from exporter.models.families.family import Family
from runtime_cpu.errors import require

MODEL_TYPES = (
    "gemma3",
    "gemma3_text",
    "llama",
    "mistral",
    "opt",
    "phi3",
    "qwen2",
    "qwen3",
)


def family_of(model_type: str) -> Family:
    supported = ", ".join(MODEL_TYPES)
    require(model_type in MODEL_TYPES, f"model type {model_type!r} is not supported; supported types: {supported}")
    return import_module(f"{__name__}.{model_type}").FAMILY
