"""From a Hugging Face model to a compressed one."""

import os
from importlib import import_module
from typing import Any

import wrapt

from exporter.job.options import DEFAULT_MODEL, Location, Options

__all__ = ["GateError", "export"]

# Both libraries would otherwise send requests that only count their users.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
wrapt.register_post_import_hook(lambda config: setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False), "datasets.config")

_LONGEST_TIMEOUT = 10**6  # seconds; the hub's HTTP client overflows at 24 days


def _bound_timeouts(constants: Any) -> None:
    """Users set these to a huge number to mean "never"."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _LONGEST_TIMEOUT))


wrapt.register_post_import_hook(_bound_timeouts, "huggingface_hub.constants")


class GateError(RuntimeError):
    """The work finished, but its result missed a gate, such as `max_kl`. `summary` has the figures."""

    def __init__(self, message: str, summary: dict[str, Any]) -> None:
        super().__init__(message)
        self.summary = summary


def export(model: Location = DEFAULT_MODEL, **options: Any) -> dict[str, Any]:
    """Compress a model and write it. Takes the options of `svdllm-export` and returns its `--json` summary."""
    checked = Options(model, **options)
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # Apple's GPUs lack some decompositions
    from exporter.pipeline import run  # PyTorch takes seconds to import, and only exporting needs it

    return run(checked)


# Whenever transformers is imported, before or after us, it learns to load the folders of `--target hf`.
wrapt.register_post_import_hook(lambda _: import_module("exporter.nn.hf_model"), "transformers")
