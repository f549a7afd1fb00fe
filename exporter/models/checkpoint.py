"""Find a Hugging Face model's files, and read its config, tokenizer and tensors. No remote code runs."""

import os
import sys
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from exporter.job.options import Location
from exporter.job.reading import read_json, reading
from exporter.models.adapter import ADAPTER_CONFIG, Adapted
from exporter.models.architecture import read_architecture
from exporter.models.weights import Weights, weight_files
from runtime_cpu.errors import InputError, require
from runtime_cpu.text.vocabulary import Vocabulary

_SMALL_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.*"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Repository:
    """A folder, or a model on the hub whose files are fetched when they are needed."""

    def __init__(self, model: Location, revision: str | None = None) -> None:
        self.model, self._revision, path = os.fspath(model), revision, Path(model).expanduser()
        self._local = path.is_dir()
        if self._local:
            require(revision is None, f"--revision is for a hub id, and {model} is a folder")
        else:
            require(not (self.model.startswith((".", "/", "~")) or path.exists()), f"the model {model} is not a folder")
        self.name = path.resolve().name if self._local else self.model.rpartition("/")[2]
        self.folder = self._fetch(_SMALL_FILES)

    def _fetch(self, patterns: list[str]) -> Path:
        if self._local:
            return Path(self.model).expanduser()
        quiet = nullcontext() if patterns is not _SMALL_FILES and sys.stderr.isatty() else disable_progress_bars()
        with reading(f"{self.model}, which is no folder here, from the Hugging Face hub"), quiet:
            try:
                return Path(snapshot_download(self.model, revision=self._revision, allow_patterns=patterns))
            except errors.GatedRepoError as error:
                raise InputError(f"{self.model} is gated: accept its terms on its hub page, then {_LOG_IN}") from error
            except errors.RevisionNotFoundError as error:
                raise InputError(f"{self.model} has no revision {self._revision}") from error
            except errors.RepositoryNotFoundError as error:
                raise InputError(f"{self.model} is no folder and no public hub model; if private, {_LOG_IN}") from error
            except errors.LocalEntryNotFoundError as error:
                raise InputError(
                    f"{self.model} is no folder here and is not cached, and the Hugging Face hub is out of reach: "
                    "connect and unset HF_HUB_OFFLINE, or give a folder that `hf download` filled"
                ) from error

    def weight_files(self, safe: str, pickled: str) -> list[Path]:
        """The files of the first of these two stems that the repository has."""
        for stem, suffix in ((safe, ".safetensors"), (pickled, ".bin")):
            folder = self._fetch([stem + suffix, f"{stem}-*{suffix}", f"{stem}{suffix}.index.json"])
            if files := weight_files(folder / (stem + suffix)):
                return files
        raise InputError(f"{self.model} has no {safe}.safetensors or {pickled}.bin")


class Checkpoint:
    """A model, or a PEFT adapter together with the model that it names."""

    def __init__(self, repository: Repository) -> None:
        self._base, self._adapter, self.name = repository, None, repository.name
        self.adapter_settings: dict[str, Any] = {}
        if (repository.folder / ADAPTER_CONFIG).is_file():
            self._adapter, settings = repository, read_json(repository.folder / ADAPTER_CONFIG)
            Adapted.check(settings)
            self.adapter_settings = settings
            if not any(repository.folder.glob("model*.safetensors*")):
                self._base = Repository(settings["base_model_name_or_path"], settings.get("revision"))
        require((self._base.folder / "config.json").is_file(), f"{self._base.model} has no config.json")
        self.architecture = read_architecture(self._base.folder / "config.json")

    def vocabulary(self) -> Vocabulary:
        holders = [each for each in (self._adapter, self._base) if each and _has_tokenizer(each.folder)]
        require(holders, f"{self._base.model} has no tokenizer.json")
        return read_vocabulary(holders[0].folder, self._base.folder, self.architecture.source)

    @cached_property
    def weights(self) -> Weights:
        family = self.architecture.family
        weights = Weights(self._base.weight_files("model", "pytorch_model"), family)
        if self._adapter is None:
            return weights
        changes = Weights(self._adapter.weight_files("adapter_model", "adapter_model"), family, "base_model.model.")
        return Adapted(weights, changes, self.adapter_settings)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZERS)


def read_vocabulary(folder: Path, model_folder: Path, source: Any) -> Vocabulary:
    from transformers import AutoTokenizer

    with reading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, config=source, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    # Gemma's text models list one image token more than they have rows.
    ordinary = backend.get_vocab(with_added_tokens=False).values()
    added = [token for token, entry in backend.get_added_tokens_decoder().items() if not entry.special]
    require(
        max([*ordinary, *added]) < source.vocab_size,
        f"the tokenizer has more tokens than the model's {source.vocab_size}",
    )
    configs = [
        read_json(path)
        for path in (model_folder / "generation_config.json", model_folder / "config.json")
        if path.is_file()
    ]
    stops: list[Any] = [*(each.get("eos_token_id") for each in configs), source.eos_token_id, tokenizer.eos_token_id]
    stops = [token for ids in stops for token in (ids if type(ids) is list else [ids])]
    template = tokenizer.chat_template
    return Vocabulary(
        backend.to_str(),
        tuple(dict.fromkeys(token for token in stops if token in range(source.vocab_size))),
        template.get("default") if isinstance(template, dict) else template,
        {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )
