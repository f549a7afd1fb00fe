"""Merge a PEFT LoRA or DoRA adapter into its model's tensors as they are read."""

import re
from typing import Any

from torch import Tensor

from exporter.models.weights import Weights
from runtime_cpu.errors import require

ADAPTER_CONFIG = "adapter_config.json"
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters", "arrow_config")
_MERGEABLE = dict.fromkeys(_UNMERGEABLE, ()) | {"init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""What each setting may be, if it is set. Other initializations change the base model."""
_PARTS = r"\.(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(\.weight)?)$"


class Adapted(Weights):
    def __init__(self, base: Weights, changes: Weights, settings: dict[str, Any]) -> None:
        self._base, self._changes, self._settings = base, changes, settings
        self.files, self.family = base.files + changes.files, base.family
        self.names = base.names | {re.sub(_PARTS, ".weight", name).replace(".base_layer", "") for name in changes.names}
        if f"{self.family.embedding}.lora_embedding_A" in changes.names:
            self.names.add(f"{self.family.head}.weight")  # a tied head does not follow it

    @staticmethod
    def check(settings: dict[str, Any]) -> None:
        require(settings.get("peft_type") == "LORA", f"adapters of type {settings.get('peft_type')} are not supported")
        require(settings.get("base_model_name_or_path"), f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        for key, allowed in _MERGEABLE.items():
            value = settings.get(key)
            require(not value or value in allowed, f"the adapter's setting {key} = {value!r} is not supported")

    def read(self, name: str) -> Tensor:
        module, _, kind = name.rpartition(".")
        weight, part = self._unmerged(module, kind), self._part
        if kind != "weight":
            return weight
        if (down := part(f"{module}.lora_embedding_A")) is not None:
            weight, up = weight.T, self._changes.read(f"{module}.lora_embedding_B")
        elif (down := part(f"{module}.lora_A.weight")) is not None:
            up = self._changes.read(f"{module}.lora_B.weight")
        else:
            return weight
        require(weight.shape == (len(up), down.shape[1]), f"the adapter of {module} does not fit its base model")
        weight = weight.float().addmm(up.float(), down.float(), alpha=self._scale(module, len(down)))
        for suffix in ("", ".weight"):
            if (lengths := part(f"{module}.lora_magnitude_vector{suffix}")) is not None:
                weight *= (lengths / weight.norm(dim=1))[:, None]
        return weight.T if f"{module}.lora_embedding_A" in self._changes.names else weight

    def _part(self, name: str) -> Tensor | None:
        return self._changes.read(name) if name in self._changes.names else None

    def _unmerged(self, module: str, kind: str) -> Tensor:
        for name in (f"{module}.{kind}", f"{module}.base_layer.{kind}"):
            if name in self._changes.names:
                return self._changes.read(name)
        tied = module == self.family.head and f"{module}.{kind}" not in self._base.names
        return self._base.read(f"{self.family.embedding if tied else module}.{kind}")

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self._settings.get("lora_alpha", 8)) / rank ** (0.5 if self._settings.get("use_rslora") else 1)
