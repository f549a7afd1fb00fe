"""A Hugging Face model, or a PEFT adapter together with its base. No remote code runs."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from exporter.job.options import Location
from exporter.models.adapter import ADAPTER_CONFIG, Adapter, AdapterSettings
from exporter.models.architecture import Architecture, read_architecture
from exporter.models.merging import MergedWeights
from exporter.models.repository import ADAPTER_FILES, MODEL_FILES, Repository, is_folder
from exporter.models.weights import CheckpointWeights, Weights
from runtime_cpu.errors import InputError, require

_TRAINING_WORDS = (
    "adapters?|best|checkpoints?|ckpt|default|dora|dpo|epoch|final|fine|finetuned?|global|last|latest|lora|models?|my|"
    "out|outputs?|peft|qlora|results?|runs?|saved?|sft|step|trained|tuned|v|weights"
)
_GENERIC_NAME = re.compile(rf"({_TRAINING_WORDS}|[\d\W_])*", re.IGNORECASE)
"""Folder names that say nothing of the model, such as adapter, lora_model or checkpoint-500."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folders: tuple[Path, ...]
    """The adapter's, if there is one, and then the model's."""
    model: Repository
    model_architecture: Architecture
    adapter: Adapter | None = None

    @cached_property
    def architecture(self) -> Architecture:
        """With the adapter merged."""
        base = self.model_architecture
        if self.adapter is None:
            return base
        return base.with_embedding(self.adapter.vocab(base.exact.vocab), tied=base.tied and not self.adapter.unties)

    @cached_property
    def _model_files(self) -> list[Path]:
        return self.model.weight_files(MODEL_FILES)

    def files(self) -> list[Path]:
        """Those that hold the weights, fetched if need be."""
        return self._model_files + (self.adapter.files if self.adapter else [])

    def weights(self) -> Weights:
        weights = CheckpointWeights(self._model_files, self.model_architecture.family, self.model_architecture.tied)
        return MergedWeights(weights, self.adapter, self.architecture) if self.adapter else weights

    def biased_layers(self) -> list[set[str]]:
        """For each block, the layers that have a bias tensor, the adapter's included."""
        names = self.weights().names
        family = self.architecture.family
        prefixes = (family.block.format(index) for index in range(self.architecture.blocks))
        return [
            {layer for layer, module in family.linears.items() if f"{prefix}.{module}.bias" in names}
            for prefix in prefixes
        ]


def open_checkpoint(repository: Repository, base: Location | None) -> Checkpoint:
    """`base` replaces the model that an adapter names."""
    if not repository.has(ADAPTER_CONFIG):
        return Checkpoint(repository.name, (repository.folder,), repository, _architecture_of(repository))

    settings = AdapterSettings.read(repository.folder)
    try:
        model = _base_of(repository, settings) if base is None else Repository(base)
        require(model is repository or not model.has(ADAPTER_CONFIG), f"{model.model} is an adapter itself")
        architecture = _architecture_of(model)
    except InputError as error:
        if base is not None:
            raise InputError(f"--base: {error}") from error
        raise InputError(f"the adapter's base cannot be used, so name another with --base: {error}") from error
    adapter = Adapter(settings, repository.weight_files(ADAPTER_FILES), architecture.family)

    if model is repository:
        return Checkpoint(repository.name, (repository.folder,), model, architecture, adapter)
    name = f"{model.name}-{repository.name}" if _GENERIC_NAME.fullmatch(repository.name) else repository.name
    return Checkpoint(name, (repository.folder, model.folder), model, architecture, adapter)


def _base_of(adapter: Repository, settings: AdapterSettings) -> Repository:
    """As in transformers, a whole model in the adapter's own folder comes before the one that it names."""
    if adapter.has("config.json") and adapter.find_weights(MODEL_FILES):
        return adapter
    named = str(settings.base_model_name_or_path)
    require(named, f"{ADAPTER_CONFIG} has no base_model_name_or_path")
    return Repository(named, None if is_folder(named) else settings.revision)


def _architecture_of(model: Repository) -> Architecture:
    require(model.has("config.json"), f"{model.model} has no config.json")
    return read_architecture(model.folder / "config.json")
