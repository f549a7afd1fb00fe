"""Read a folder of `--target hf`, as we wrote it or as transformers saved it again. docs/format.md has the names."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from quant.formats import FLOAT16, STEP_COLUMNS, TILE_ROWS, bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.checksums import ABSENT, verify_folder
from runtime_cpu.io.failures import opening
from runtime_cpu.io.figures import Figures, cached_numbers, describe, with_sizes
from runtime_cpu.io.onnx_folder import read_vocabulary
from runtime_cpu.ir.config import Config, Group
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, LowRankCache, ThinFactor
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.ir.validation import MAX_WIDTH, validate
from runtime_cpu.memory import pages

MODEL_TYPE = "svdllm"
FORMAT_VERSION = 2
PLAIN_FORMAT_VERSION = 1
"""That of a folder without compact factors."""
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
INDEX_FILE = "model.safetensors.index.json"
_UNSHARDED_FILE = "model.safetensors"


class About(TypedDict):
    name: str
    parameters: int
    """The original's."""
    settings: dict[str, object]
    stop_ids: list[int]
    special_tokens: dict[str, str]


class CompactRank(TypedDict):
    rank: int
    side: Literal["input", "output"]
    """Where the thin factor is. On the input, the layer's whole group shares it."""


type Ranks = dict[str, int | CompactRank]
"""Of a block's layers. A number is the rank of plain factors, and 0 means a whole matrix."""


class StoredConfig(TypedDict):
    """The content of config.json."""

    model_type: str
    architectures: list[str]
    format_version: int
    dtype: str
    tie_word_embeddings: bool
    eos_token_id: list[int] | None
    pad_token_id: int | None
    shape: dict[str, object]
    """The fields of a `FlatConfig`."""
    cache: list[int] | None
    """The heads and width of a low-rank cache."""
    ranks: list[Ranks]
    about: About
    transformers_version: NotRequired[str]
    """transformers adds it when it saves the model."""


def read_config(folder: Path) -> StoredConfig:
    return json.loads((folder / CONFIG_FILE).read_bytes())


def is_hf_folder(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        return read_config(path).get("model_type") == MODEL_TYPE
    return False


def is_saved_again(folder: Path) -> bool:
    return "transformers_version" in read_config(folder)


def check_version(version: object) -> None:
    is_known = version in range(1, FORMAT_VERSION + 1)
    require(is_known, f"its format version is {version}; this release reads up to {FORMAT_VERSION}")


def shared_rank(ranks: Ranks, group: Group) -> int | None:
    """That of the thin factor on a group's input, if it has one."""
    entries = [ranks[name] for name in group.layers]
    shared = next((entry for entry in entries if isinstance(entry, dict) and entry["side"] != "output"), None)
    if shared is None:
        return None
    expected = CompactRank(rank=shared["rank"], side="input")
    require(all(entry == expected for entry in entries), f"the ranks of group {group.name} are inconsistent")
    return shared["rank"]


def decoder_config(shape: Mapping[str, Any], blocks: int) -> Config:
    values: dict[str, Any] = {key: tuple(value) if isinstance(value, list) else value for key, value in shape.items()}
    return FlatConfig(**values).with_blocks(blocks)


def hf_figures(bundle: Bundle, file_bytes: int) -> Figures:
    return with_sizes(
        describe(bundle),
        file_bytes=file_bytes,
        kv_bytes_per_token=4 * cached_numbers(bundle.decoder),
        weights_ram_bytes=file_bytes,
        runtime="transformers, after `import exporter`; svdllm-export takes it as MODEL",
    )


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would load."""
    if (folder / _UNSHARDED_FILE).is_file():
        return [folder / _UNSHARDED_FILE]
    weight_map = dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    return [folder / Path(name).name for name in sorted(set(weight_map.values()))]


class _Tensors:
    """A folder's tensors, by name. In an `outline`, the matrices have their shapes but are never read."""

    def __init__(self, folder: Path, outline: bool) -> None:
        import_module("ml_dtypes")  # gives NumPy the bfloat16 in which a fine-tuned model may be saved
        self._outline = outline
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with safe_open(path, "np") as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def _open(self, name: str) -> safe_open:
        require(name in self._files, f"it has no tensor {name}")
        return safe_open(self._files[name], "np")

    def array(self, name: str, dtype: type) -> NDArray:
        with self._open(name) as file, np.errstate(over="ignore"):
            values = file.get_tensor(name).astype(dtype)
        require(np.isfinite(values).all(), f"{name} holds values that are not finite")
        return values

    def optional(self, name: str, dtype: type) -> NDArray | None:
        return self.array(name, dtype) if name in self._files else None

    def transform(self, name: str) -> InputTransform:
        return InputTransform(self.array(name, np.float16))

    def matrix(self, name: str) -> Matrix:
        if not self._outline:
            return Matrix.from_floats(self.array(name, np.float32))
        with self._open(name) as file:
            rows, columns = file.get_slice(name).get_shape()
        require(rows % TILE_ROWS == 0 and columns % STEP_COLUMNS == 0, f"{name} has a bad shape")
        shape = FLOAT16.codes_shape(rows, columns)
        untouched_codes = pages(math.prod(shape)).reshape(shape)
        return Matrix(FLOAT16, untouched_codes, np.zeros(rows, bfloat16.DTYPE))

    def thin_factor(self, name: str) -> ThinFactor:
        stored = self.array(f"{name}.rest", np.float64)
        rest = stored.clip(-1, MAX_WIDTH).astype(np.int32)
        require(rest.ndim == 1 and np.array_equal(rest, stored), f"the permutation {name}.rest is damaged")
        return ThinFactor(self.matrix(f"{name}.factor.weight"), rest)

    def group_transform(self, prefix: str, group: Group, ranks: Ranks) -> InputTransform:
        gain = self.array(f"{prefix}gains.{group.name}", np.float16)
        thin = self.thin_factor(f"{prefix}thin.{group.name}") if shared_rank(ranks, group) else None
        return InputTransform(gain, thin=thin)

    def linear(self, name: str, rank: int | CompactRank) -> Linear:
        if isinstance(rank, dict) and rank["side"] == "output":
            first = self.matrix(f"{name}.0.weight")
            return Linear(((first,),), self.optional(f"{name}.1.bias", np.float16), self.thin_factor(f"{name}.1"))
        factors = 2 if rank and not isinstance(rank, dict) else 1
        matrices = tuple(self.matrix(f"{name}.{factor}.weight") for factor in range(factors))
        return Linear((matrices,), self.optional(f"{name}.{factors - 1}.bias", np.float16))

    def low_rank_cache(self, prefix: str, heads: int) -> LowRankCache:
        return LowRankCache(
            heads,
            pairs=self.array(f"{prefix}pairs", np.int32),
            mix=self.array(f"{prefix}mix", np.float32),
            expansion=self.matrix(f"{prefix}expansion"),
            blend=self.optional(f"{prefix}blend", np.float32),
        )


class _LazyBlocks(Sequence[Block]):
    """Each block is read whenever it is used."""

    def __init__(self, tensors: _Tensors, config: Config, stored: StoredConfig) -> None:
        self._tensors = tensors
        self._config = config
        self._stored = stored

    def __len__(self) -> int:
        return len(self._config.blocks)

    def __getitem__(self, index: Any) -> Any:
        tensors = self._tensors
        config = self._config.blocks[index]
        prefix = f"layers.{index % len(self)}."
        ranks = self._stored["ranks"][index]
        cache_shape = self._stored["cache"]
        return Block.from_names(
            config,
            transforms={group.name: tensors.group_transform(prefix, group, ranks) for group in config.groups},
            linears={name: tensors.linear(prefix + name, ranks[name]) for name in config.shapes()},
            low_rank_cache=tensors.low_rank_cache(prefix, cache_shape[0]) if cache_shape else None,
            norms={name: tensors.array(f"{prefix}norms.{name}", np.float16) for name in config.output_norms},
        )


def _read_decoder(folder: Path, stored: StoredConfig, outline: bool) -> Decoder:
    tensors = _Tensors(folder, outline)
    config = decoder_config(dict(stored["shape"]), len(stored["ranks"]))
    blocks = _LazyBlocks(tensors, config, stored)
    return Decoder(
        config,
        embedding=(tensors.matrix("embed_tokens.weight"),),
        embedding_transform=tensors.transform("outlet"),
        blocks=[blocks[index] for index in range(len(blocks))] if outline else blocks,
        head_transform=tensors.transform("final"),
        head=None if stored["tie_word_embeddings"] else (tensors.matrix("lm_head.weight"),),
        head_bias=tensors.optional("lm_head.bias", np.float16),
        positions=tensors.matrix("positions.weight") if config.learned_positions else None,
    )


def read_hf_weights(folder: Path) -> Decoder:
    """Of a folder whose outline `read_hf_folder` has checked. Each block is read whenever it is used."""
    with opening(folder):
        return _read_decoder(folder, read_config(folder), outline=False)


def read_hf_folder(folder: Path, outline: bool = False) -> Bundle:
    """Each block is read whenever it is used. In an `outline`, the matrices have their shapes but are never read."""
    with opening(folder):
        stored = read_config(folder)
        check_version(stored["format_version"])
        decoder = _read_decoder(folder, stored, outline=True)
        validate(decoder)
        if not outline:
            decoder = read_hf_weights(folder)
        about = stored["about"]
        require(about["parameters"] > 0, "the count of original parameters is not positive")
        vocabulary = read_vocabulary(folder, about["stop_ids"], about["special_tokens"])
        return Bundle(about["name"], decoder, vocabulary, about["parameters"], dict(about["settings"]))


def verify_hf_folder(folder: Path) -> str:
    with opening(folder):
        if is_saved_again(folder):  # a list of digests may linger, but it is of the weights before fine-tuning
            return ABSENT
        return verify_folder(folder, editable=GENERATION_FILE)
