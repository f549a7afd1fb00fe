"""Read a folder of `--target hf`, as we wrote it or as transformers saved it again. docs/format.md has the names."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from quant.formats import FLOAT16, STEP_COLUMNS, TILE_ROWS, bfloat16
from quant.formats.matrix import Matrix
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import cached_numbers, describe, with_sizes
from runtime_cpu.io.onnx_folder import read_vocabulary
from runtime_cpu.ir.config import Config
from runtime_cpu.ir.decoder import Block, Decoder, InputTransform, Linear, LowRankCache
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.ir.validation import validate
from runtime_cpu.native.threads import pages

MODEL_TYPE, FORMAT_VERSION = "svdllm", 1
CONFIG_FILE, INDEX_FILE = "config.json", "model.safetensors.index.json"


def is_hf_folder(path: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((path / CONFIG_FILE).read_bytes()).get("model_type") == MODEL_TYPE
    return False


def decoder_config(stored: dict[str, Any], blocks: int) -> Config:
    lists: dict[str, Any] = {key: tuple(value) for key, value in stored.items() if isinstance(value, list)}
    return FlatConfig(**stored | lists).with_blocks(blocks)


def hf_figures(bundle: Bundle, file_bytes: int) -> dict[str, Any]:
    runtime = "transformers, after `import exporter`; svdllm-export takes it as MODEL"
    cache = 4 * cached_numbers(bundle.decoder)
    return with_sizes(describe(bundle), file_bytes, cache, weights_ram_bytes=file_bytes, runtime=runtime)


class _Tensors(Sequence[Block]):
    def __init__(self, folder: Path, stored: dict[str, Any], outline: bool) -> None:
        self._outline = outline
        self.config, self._stored, self.files = (
            decoder_config(stored["shape"], len(stored["ranks"])),
            stored,
            dict[str, Path](),
        )
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "np") as file:
                self.files |= dict.fromkeys(file.keys(), path)

    def _holder(self, name: str) -> Any:
        require(name in self.files, f"it has no tensor {name}")
        return safe_open(self.files[name], "np")

    def read(self, name: str, dtype: type) -> NDArray:
        with self._holder(name) as file:
            values = file.get_tensor(name).astype(dtype)
        require(np.isfinite(values).all(), f"{name} holds values that are not finite")
        return values

    def optional(self, name: str, dtype: type) -> NDArray | None:
        return self.read(name, dtype) if name in self.files else None

    def matrix(self, name: str) -> Matrix:
        if not self._outline:
            return Matrix.from_floats(self.read(name, np.float32))
        with self._holder(name) as file:
            rows, columns = file.get_slice(name).get_shape()
        require(rows % TILE_ROWS == 0 and columns % STEP_COLUMNS == 0, f"{name} has a bad shape")
        shape = FLOAT16.codes_shape(rows, columns)
        return Matrix(FLOAT16, pages(math.prod(shape)).reshape(shape), np.zeros(rows, bfloat16.DTYPE))

    def __len__(self) -> int:
        return len(self._stored["ranks"])

    def __getitem__(self, index: Any) -> Any:
        prefix, config, linears, latent = f"layers.{range(len(self))[index]}.", self.config, {}, None
        for name, rank in self._stored["ranks"][index].items():
            factors = [f"{prefix}{name}.{place}" for place in range(2 if rank else 1)]
            matrices = tuple(self.matrix(f"{factor}.weight") for factor in factors)
            linears[name] = Linear((matrices,), self.optional(f"{factors[-1]}.bias", np.float16))
        if cache := self._stored["cache"]:
            pairs, mix = self.read(f"{prefix}pairs", np.int32), self.read(f"{prefix}mix", np.float32)
            blend = self.optional(f"{prefix}blend", np.float32)
            latent = LowRankCache(cache[0], pairs, mix, self.matrix(f"{prefix}expansion"), blend)
        inlets = {key: InputTransform(self.read(f"{prefix}gains.{key}", np.float16)) for key in config.readers}
        norms = {key: self.read(f"{prefix}norms.{key}", np.float16) for key in config.output_norms}
        return Block.from_names(config.blocks[index], inlets, linears, latent, norms)

    def decoder(self) -> Decoder:
        return Decoder(
            self.config,
            (self.matrix("embed_tokens.weight"),),
            InputTransform(self.read("outlet", np.float16)),
            list(self) if self._outline else self,
            InputTransform(self.read("final", np.float16)),
            None if self._stored["tie_word_embeddings"] else (self.matrix("lm_head.weight"),),
            self.optional("lm_head.bias", np.float16),
            self.matrix("positions.weight") if self.config.learned_positions else None,
        )


def read_hf_folder(folder: Path, outline: bool = False) -> Bundle:
    """Each block is read whenever it is used. In an `outline`, the matrices have their shapes but are never read."""
    try:
        stored = json.loads((folder / CONFIG_FILE).read_bytes())
        version = stored["format_version"]
        require(version == FORMAT_VERSION, f"its format version is {version}; this release reads {FORMAT_VERSION}")
        validate(decoder := _Tensors(folder, stored, outline=True).decoder())
        if not outline:
            decoder = _Tensors(folder, stored, outline=False).decoder()
        about = stored["about"]
        return Bundle(about["name"], decoder, read_vocabulary(folder, about), about["parameters"], about["settings"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError) as error:
        raise InputError(f"cannot open {folder}: {error}") from error
