"""Find a Hugging Face model's files, and read its config, tokenizer and tensors. No remote code runs."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from torch import Tensor

from exporter.families import FAMILIES, Family
from exporter.options import Location
from runtime_cpu.errors import InputError, require
from runtime_cpu.vocabulary import Vocabulary

_SMALL_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """The libraries raise many kinds of error, some over many lines, for one cause: an unusable file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {what}: {str(error)[:300]}") from error


def _json(path: Path) -> dict[str, Any]:
    with _reading(str(path)):
        return dict(json.loads(path.read_bytes()))


def parse_config(path: Path) -> tuple[Family, Any]:
    """A config.json as transformers reads it, with its family. Refuses what we do not implement."""
    raw = _json(path)
    kind = str(raw.get("model_type"))
    require(kind in FAMILIES, f"model type {kind!r} is not supported; supported types: {', '.join(FAMILIES)}")
    require("AutoModelForCausalLM" not in raw.get("auto_map", ()), "this model needs its own code, which is never run")
    for key, allowed in FAMILIES[kind].required.items():
        require(key not in raw or raw[key] in allowed, f"the setting {key} = {raw.get(key)!r} is not supported")
    from transformers import CONFIG_MAPPING

    with _reading(str(path)):
        return FAMILIES[kind], CONFIG_MAPPING[kind].from_dict(raw)


class Checkpoint:
    """A model on the hub or in a folder. Weights are fetched when they are first needed."""

    def __init__(self, model: Location) -> None:
        self._model = os.fspath(model)
        self._local = Path(model).expanduser().is_dir()
        self.folder = self._fetch(_SMALL_FILES)
        self.name = self.folder.resolve().name if self._local else self._model.rpartition("/")[2]
        require((self.folder / "config.json").is_file(), f"{self._model} has no config.json")
        self.family, self.config = parse_config(self.folder / "config.json")
        self._files: dict[str, Path] = {}

    def _fetch(self, patterns: list[str]) -> Path:
        if self._local:
            return Path(self._model).expanduser()
        hub_id = not self._model.startswith((".", "/", "~")) and not Path(self._model).exists()
        require(hub_id, f"the model {self._model} is not a folder")
        quiet = nullcontext() if patterns is _WEIGHT_FILES and sys.stderr.isatty() else disable_progress_bars()
        with _reading(f"{self._model}, which is no folder here, from the Hugging Face hub"), quiet:
            return Path(snapshot_download(self._model, allow_patterns=patterns))

    def vocabulary(self) -> Vocabulary:
        from transformers import AutoTokenizer

        files = ("tokenizer.json", "tokenizer.model", "vocab.json")
        require(any((self.folder / name).is_file() for name in files), f"{self._model} has no tokenizer.json")
        with _reading(f"the tokenizer of {self._model}"):
            tokenizer = AutoTokenizer.from_pretrained(self.folder, config=self.config, trust_remote_code=False)
            backend = tokenizer.backend_tokenizer
        require(
            max(backend.get_vocab().values()) < self.config.vocab_size,
            f"the tokenizer has more tokens than the model's {self.config.vocab_size}",
        )
        generation = self.folder / "generation_config.json"
        stops: list[Any] = [
            _json(generation).get("eos_token_id") if generation.is_file() else None,
            self.config.eos_token_id,
        ]
        stops = [token for ids in [*stops, tokenizer.eos_token_id] for token in (ids if type(ids) is list else [ids])]
        template = tokenizer.chat_template
        return Vocabulary(
            backend.to_str(),
            tuple(dict.fromkeys(token for token in stops if token in range(self.config.vocab_size))),
            template.get("default") if isinstance(template, dict) else template,
            {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        )

    @property
    def files(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        if not self._files:
            folder = self._fetch(_WEIGHT_FILES)
            paths, index = [folder / "model.safetensors"], folder / "model.safetensors.index.json"
            if not paths[0].is_file():
                require(index.is_file(), f"{self._model} has no model.safetensors; other weight files are not read")
                with _reading(str(index)):
                    paths = [folder / name for name in set(_json(index)["weight_map"].values())]
            for path in paths:
                with _reading(str(path)), safe_open(path, "pt") as file:
                    self._files.update(dict.fromkeys(file.keys(), path))
        return self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        require(name in self.files, f"the checkpoint has no tensor {name}")
        with _reading(name), safe_open(self.files[name], "pt") as file:
            tensor = file.get_tensor(name)
        require(tensor.shape == shape, f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}")
        plain = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64)
        require(plain, f"{name} is stored as {tensor.dtype}; quantized checkpoints are not supported")
        require(all(map(torch.isfinite, tensor.aminmax())), f"{name} holds values that are not finite")
        return tensor.float()
