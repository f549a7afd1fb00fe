"""From a Hugging Face model to a compressed one."""

import os
from typing import Any

from exporter.options import DEFAULT_MODEL, Location, Options

__all__ = ["GateError", "export"]


class GateError(RuntimeError):
    """The export finished, but its model collapsed or missed `max_kl`. `summary` has the figures."""

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


def export(model: Location = DEFAULT_MODEL, **options: Any) -> dict[str, Any]:
    """Compress a model and write it. Takes the options of `svdllm-export` and returns its `--json` summary."""
    checked = Options(model, **options)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # Apple's GPUs lack some decompositions
    from exporter.pipeline import run  # PyTorch takes seconds to import, and only exporting needs it

    return run(checked)
