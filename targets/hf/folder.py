"""Write a model with float factors as a folder that transformers loads. Each block is a shard, in float32."""

import json
from collections.abc import Iterator
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from quant.formats import FLOAT16
from quant.formats.matrix import Matrix
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.hf_folder import CONFIG_FILE, FORMAT_VERSION, INDEX_FILE, MODEL_TYPE, hf_figures, is_hf_folder
from runtime_cpu.io.onnx_folder import TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from runtime_cpu.ir.decoder import Block, Decoder
from runtime_cpu.ir.flat_config import FlatConfig
from targets.target import Capabilities, Target

Shard = dict[str, Matrix | NDArray | None]
_GENERATION_FILE = "generation_config.json"
_SMALL_FILES = (CONFIG_FILE, INDEX_FILE, _GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE)
_ENTRY_BYTES = 150  # in a shard's header and the index


def _block(block: Block) -> Shard:
    shard: Shard = {f"gains.{key}": inlet.gain for key, inlet in block.transforms.items()}
    shard |= {f"norms.{key}": weight for key, weight in block.norms.items()}
    for name, linear in block.linears.items():
        (factors,) = linear.segments
        shard |= {f"{name}.{place}.weight": matrix for place, matrix in enumerate(factors)}
        shard[f"{name}.{len(factors) - 1}.bias"] = (
            np.zeros(factors[-1].rows, "f2") if linear.bias is None else linear.bias
        )
    if latent := block.low_rank_cache:
        shard |= {"pairs": latent.pairs, "mix": latent.mix, "blend": latent.blend, "expansion": latent.expansion}
    return shard


def _shards(decoder: Decoder) -> Iterator[dict[str, Matrix | NDArray]]:
    ends: Shard = {"embed_tokens.weight": decoder.embedding[0], "positions.weight": decoder.positions}
    ends |= {"lm_head.weight": decoder.head[0] if decoder.head else None, "lm_head.bias": decoder.head_bias}
    ends |= {"outlet": decoder.embedding_transform.gain, "final": decoder.head_transform.gain}
    yield {name: part for name, part in ends.items() if part is not None}
    for index, block in enumerate(decoder.blocks):
        yield {f"layers.{index}.{name}": part for name, part in _block(block).items() if part is not None}


def _texts(bundle: Bundle) -> dict[str, bytes]:
    decoder, vocabulary, first = bundle.decoder, bundle.vocabulary, bundle.decoder.blocks[0]
    stops = {"eos_token_id": vocabulary.stop_ids or None, "pad_token_id": next(iter(vocabulary.stop_ids), None)}
    about = {"name": bundle.name, "parameters": bundle.original_parameters, "settings": bundle.settings}
    config = {
        "model_type": MODEL_TYPE,
        "architectures": ["SvdllmForCausalLM"],
        "format_version": FORMAT_VERSION,
        "dtype": "float32",
        "tie_word_embeddings": decoder.head is None,
        **stops,
        "shape": asdict(FlatConfig.of(decoder.config)),
        "cache": first.low_rank_cache and astuple(first.cache_shape),
        "ranks": [
            {name: linear.segments[0][0].rows * linear.factored for name, linear in block.linears.items()}
            for block in decoder.blocks
        ],
        "about": about | {"stop_ids": vocabulary.stop_ids, "special_tokens": vocabulary.special_tokens},
    }
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", **vocabulary.special_tokens}
    documents = {CONFIG_FILE: config, _GENERATION_FILE: stops, TOKENIZER_CONFIG_FILE: tokenizer}
    texts = {name: json.dumps(document, indent=1) for name, document in documents.items()}
    texts |= {TOKENIZER_FILE: vocabulary.tokenizer_json, TEMPLATE_FILE: vocabulary.chat_template or ""}
    return {name: text.encode() for name, text in texts.items() if text}


def write(bundle: Bundle, folder: Path) -> None:
    def stored(part: Matrix | NDArray) -> NDArray:
        if isinstance(part, Matrix):
            return np.ascontiguousarray(part.dense())
        return part.astype(np.int32 if part.dtype.kind == "i" else np.float32)

    folder.mkdir()
    places: dict[str, str] = {}
    for number, shard in enumerate(_shards(bundle.decoder), 1):
        name = f"model-{number:05}-of-{len(bundle.decoder.blocks) + 1:05}.safetensors"
        (folder / name).write_bytes(save({key: stored(part) for key, part in shard.items()}, {"format": "pt"}))
        places |= dict.fromkeys(shard, name)
    for name, text in (
        _texts(bundle) | {INDEX_FILE: json.dumps({"metadata": {}, "weight_map": places}).encode()}
    ).items():
        (folder / name).write_bytes(text)


def predict(bundle: Bundle) -> dict[str, Any]:
    parts = [part for shard in _shards(bundle.decoder) for part in shard.values()]
    numbers = sum(part.rows * part.columns if isinstance(part, Matrix) else part.size for part in parts)
    return hf_figures(bundle, 4 * numbers + _ENTRY_BYTES * len(parts) + sum(map(len, _texts(bundle).values())))


def holds_only_an_export(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    ours = all(entry.name in _SMALL_FILES or entry.match("model-*.safetensors") for entry in folder.iterdir())
    return ours and (is_hf_folder(folder) or not any(folder.iterdir()))


TARGET = Target("-hf", write, predict, holds_only_an_export, Capabilities(formats=(FLOAT16,)))
