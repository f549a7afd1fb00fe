"""Find a model's files in a folder or on the Hugging Face hub."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import disable_progress_bars

from exporter.job.options import Location
from exporter.job.reading import reading
from exporter.models.tensor_files import files_or_shards
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.files import user_path

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SMALL_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.*"]
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


def is_folder(model: Location) -> bool:
    return os.path.isdir(user_path(model))  # noqa: PTH112  (false for an impossible path too)


class Repository:
    """A folder, or a model on the hub whose weights are fetched only when they are needed."""

    def __init__(self, model: Location, revision: str | None = None) -> None:
        self.model = os.fspath(model)
        self._revision = revision
        self._local = is_folder(model)
        require(self.model, "the model's name is empty")
        if self._local:
            require(revision is None, f"--revision is for a hub id, and {model} is a folder")
            self.folder = user_path(model)
            self.name = _name_of(self.folder)
        else:
            is_path = self.model.startswith((".", "/", "~")) or os.path.lexists(self.model)
            require(not is_path, f"the model {model} is not a folder")
            self.folder = self._download(_SMALL_FILES, show_progress=False)
            self.name = self.model.rpartition("/")[2]

    def has(self, name: str) -> bool:
        """Of the files beside the weights."""
        return (self.folder / name).is_file()

    def find_weights(self, names: tuple[str, ...]) -> list[Path]:
        """The first of these files that it has, whole or in shards, or nothing."""
        for name in names:
            folder = self.folder
            if not self._local:
                stem, _, suffix = name.partition(".")
                patterns = [name, f"{stem}-*.{suffix}", f"{name}.index.json"]
                folder = self._download(patterns, show_progress=sys.stderr.isatty())
            if files := files_or_shards(folder / name):
                return files
        return []

    def weight_files(self, names: tuple[str, ...]) -> list[Path]:
        files = self.find_weights(names)
        require(files, f"{self.model} has no {' or '.join(names)}")
        return files

    def _download(self, patterns: list[str], show_progress: bool) -> Path:
        progress = nullcontext() if show_progress else disable_progress_bars()
        with reading(f"{self.model}, which is no folder here, from the Hugging Face hub"), progress:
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


def _name_of(folder: Path) -> str:
    """As text that a file can store. The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT."""
    folder = folder.resolve()
    name = folder.name
    if folder.match("models--*/snapshots/*"):
        name = folder.parent.parent.name.rpartition("--")[2]
    return os.fsencode(name).decode(errors="replace")
