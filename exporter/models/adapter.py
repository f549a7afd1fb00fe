"""A PEFT LoRA adapter's settings and tensors, sorted by the module that they change. `merging` applies them."""

import math
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from exporter.job.reading import read_json, reading
from exporter.models.families.family import Family
from exporter.models.tensor_files import StoredTensor
from exporter.models.weights import index_tensors
from runtime_cpu.errors import InputError, require

ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_UNSUPPORTED_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Those that leave the base model's weights as they are."""

_ROLES = {
    "weight": "weight",
    "bias": "bias",
    "base_layer.weight": "base_weight",
    "base_layer.bias": "bias",
    "lora_A.weight": "lora_a",
    "lora_B.weight": "lora_b",
    "lora_B.bias": "lora_bias",
    "lora_embedding_A": "lora_a",
    "lora_embedding_B": "lora_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.base_layer.weight": "base_weight",
    "token_adapter.trainable_tokens_delta": "token_rows",
}
"""How PEFT's tensor names end, and the field of `ModuleChanges` that each fills."""
_TENSOR_NAME = re.compile(rf"(?P<module>.+?)\.(?P<ending>{'|'.join(map(re.escape, _ROLES))})")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_FROZEN_COPY = ".original_module"


@dataclass(frozen=True)
class AdapterSettings:
    """The keys of adapter_config.json that matter once training is over, with PEFT's defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: list[str] | str = ""
    exclude_modules: list[str] | str = ""
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = field(default_factory=list)
    trainable_token_indices: list[int] | dict[str, list[int]] = field(default_factory=list)
    ensure_weight_tying: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        stored = read_json(folder / ADAPTER_CONFIG)
        require(stored.get("peft_type") == "LORA", f"adapters of type {stored.get('peft_type')} are not supported")
        for key in _UNSUPPORTED_VARIANTS:
            require(not stored.get(key), f"the adapter's setting {key} = {stored.get(key)!r} is not supported")
        initialization = stored.get("init_lora_weights")
        require(
            initialization in _INITIALIZATIONS,
            f"the adapter's setting init_lora_weights = {initialization!r} changes its base model and is not "
            "supported; export the result of PEFT's merge_and_unload()",
        )
        return cls(**{key.name: stored[key.name] for key in fields(cls) if stored.get(key.name) is not None})

    def scale(self, module: str, rank: int) -> float:
        """alpha / rank, or alpha / √rank for rsLoRA. The first pattern that matches the module gives its alpha."""
        own = (alpha for pattern, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self.lora_alpha)
        require(math.isfinite(alpha), f"the adapter's lora_alpha is {alpha}")
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def trains_a_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save))

    def token_ids(self, module: str) -> list[int]:
        """The rows of this embedding or head that were trained one by one."""
        if isinstance(self.trainable_token_indices, list):
            return self.trainable_token_indices
        return next((ids for name, ids in self.trainable_token_indices.items() if module.endswith(name)), [])

    def surely_targets(self, module: str) -> bool:
        """Whether `target_modules` lists the module, and no other setting could take it off the list."""
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        if any(saved in module for saved in self.modules_to_save):
            return False
        return any(f".{module}".endswith(f".{target}") for target in self.target_modules)


@dataclass
class ModuleChanges:
    """What an adapter holds for one module of its base."""

    weight: StoredTensor | None = None
    """A trained copy, which belongs to this module alone even where the base is tied."""
    base_weight: StoredTensor | None = None
    """The base's own weight, saved again because it was resized. Tied modules share it."""
    bias: StoredTensor | None = None
    lora_a: StoredTensor | None = None
    """[rank, inputs]. An embedding's inputs are its tokens."""
    lora_b: StoredTensor | None = None
    """[outputs, rank]"""
    lora_bias: StoredTensor | None = None
    magnitude: StoredTensor | None = None
    """[outputs], for DoRA."""
    token_rows: StoredTensor | None = None
    """[len(token_ids), hidden], in place of those rows."""
    token_ids: list[int] = field(default_factory=list)
    scale: float = 0.0


class Adapter:
    def __init__(self, settings: AdapterSettings, files: list[Path], family: Family) -> None:
        self.settings = settings
        self.files = files
        self.modules: dict[str, ModuleChanges] = {}
        self._family = family
        tensors = index_tensors(files, family, _PREFIX)
        require(tensors, f"{files[0]} holds no tensors of the language model")
        with reading(f"the adapter's {ADAPTER_CONFIG}"):
            for name, stored in tensors.items():
                self._add(name, stored)
            for module, changes in self.modules.items():
                self._complete_lora(module, changes)
                self._complete_token_rows(changes)

    def changes(self, module: str) -> ModuleChanges:
        return self.modules.get(module) or ModuleChanges()

    def vocab(self, base_vocab: int) -> int:
        """The number of tokens that the adapter was trained with."""
        embedding = self.changes(self._family.embedding)
        head = self.changes(self._family.head)
        for stored in (embedding.weight, embedding.base_weight, head.weight, head.base_weight, head.lora_b):
            if stored:
                return stored.shape[0]
        if embedding.lora_a:
            return embedding.lora_a.shape[1]
        return max([base_vocab - 1, *embedding.token_ids, *head.token_ids]) + 1

    @property
    def unties(self) -> bool:
        """Whether it trains a tied embedding or head without the other."""
        embedding = self.changes(self._family.embedding)
        head = self.changes(self._family.head)
        if head.token_ids and head.token_ids != embedding.token_ids:
            return True
        trained = embedding.weight or embedding.lora_a or head.weight or head.lora_a
        return bool(trained) and not self.settings.ensure_weight_tying

    def _add(self, name: str, stored: StoredTensor) -> None:
        plain_name = _TRAINED_COPY.sub("", name).replace(_FROZEN_COPY, "")
        match = _TENSOR_NAME.fullmatch(plain_name)
        if match is None:
            raise InputError(f"the adapter's tensor {stored.name} belongs to no feature that we implement")
        require(stored.shape and all(stored.shape), f"{stored.path} is damaged: {stored.name} is {list(stored.shape)}")
        module = match["module"]
        role = _ROLES[match["ending"]]
        if _FROZEN_COPY in name and role == "bias":
            return  # the trained copy's bias is used instead
        if role == "weight" and not _TRAINED_COPY.search(name):
            listed = self.settings.trains_a_copy_of(_as_trained(stored, ".weight"))
            if _FROZEN_COPY in name or not listed:
                role = "base_weight"
        setattr(self.modules.setdefault(module, ModuleChanges()), role, stored)

    def _complete_lora(self, module: str, changes: ModuleChanges) -> None:
        if not (changes.lora_a or changes.lora_b or changes.lora_bias or changes.magnitude):
            return
        if not (changes.lora_a and changes.lora_b):
            raise InputError(f"the adapter is damaged: {module} has no lora_A or no lora_B")
        for factor in (changes.lora_a, changes.lora_b):
            require(len(factor.shape) == 2, f"{factor.path} is damaged: {factor.name} is not a matrix")
        require(
            bool(changes.magnitude) == bool(self.settings.use_dora),
            f"the adapter is damaged: use_dora and the lora_magnitude_vector of {module} disagree",
        )
        changes.scale = self.settings.scale(_as_trained(changes.lora_a, ".lora_"), rank=changes.lora_a.shape[0])

    def _complete_token_rows(self, changes: ModuleChanges) -> None:
        if not changes.token_rows:
            return
        ids = self.settings.token_ids(_as_trained(changes.token_rows, ".token_adapter"))
        ids = ids or self.settings.token_ids(self._family.embedding)  # a tied head has the embedding's
        valid = all(isinstance(token, int) and token >= 0 for token in ids)
        require(
            valid and len(ids) == changes.token_rows.shape[0],
            f"the adapter's trainable_token_indices do not fit {changes.token_rows.name}",
        )
        changes.token_ids = ids


def _as_trained(stored: StoredTensor, ending: str) -> str:
    """The tensor's module as the adapter's settings name it, which may differ from the family's name for it."""
    return stored.name.removeprefix(_PREFIX).rpartition(ending)[0]
