"""Write a model with float factors as a folder that transformers loads. Each block is a shard, in float32."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from quant.formats import FLOAT16
from quant.formats.matrix import Matrix, round_up
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.checksums import digests_bytes, write_digests
from runtime_cpu.io.failures import opening
from runtime_cpu.io.figures import Figures
from runtime_cpu.io.hf_folder import (
    CONFIG_FILE,
    FORMAT_VERSION,
    GENERATION_FILE,
    INDEX_FILE,
    MODEL_TYPE,
    PLAIN_FORMAT_VERSION,
    About,
    CompactRank,
    Ranks,
    StoredConfig,
    hf_figures,
    is_hf_folder,
    is_saved_again,
    read_config,
)
from runtime_cpu.io.onnx_folder import TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_FILES
from runtime_cpu.ir.decoder import Block, Decoder, ThinFactor
from runtime_cpu.ir.flat_config import FlatConfig
from targets.replacing import is_untouched_folder
from targets.target import Capabilities, Target

type Weight = Matrix | NDArray
type Shard = dict[str, Weight]

_SHARD_METADATA = {"format": "pt"}
_BITS_BELOW_FLOAT16 = 0x1FFF
"""Those of a float32's mantissa that a float16 lacks."""


def _present(weights: Mapping[str, Weight | None], prefix: str = "") -> Shard:
    return {prefix + name: weight for name, weight in weights.items() if weight is not None}


def _embedding_shard(decoder: Decoder) -> Shard:
    weights = {
        "embed_tokens.weight": decoder.embedding[0],
        "positions.weight": decoder.positions,
        "lm_head.weight": decoder.head[0] if decoder.head else None,
        "lm_head.bias": decoder.head_bias,
        "outlet": decoder.embedding_transform.gain,
        "final": decoder.head_transform.gain,
    }
    return _present(weights)


def _thin_factor_shard(thin: ThinFactor | None, name: str) -> Shard:
    return {f"{name}.factor.weight": thin.matrix, f"{name}.rest": thin.rest} if thin else {}


def _block_shard(block: Block, prefix: str) -> Shard:
    weights: dict[str, Weight | None] = {}
    weights |= {f"gains.{name}": transform.gain for name, transform in block.transforms.items()}
    for name, transform in block.transforms.items():
        weights |= _thin_factor_shard(transform.thin, f"thin.{name}")
    weights |= {f"norms.{name}": weight for name, weight in block.norms.items()}
    for name, linear in block.linears.items():
        (factors,) = linear.segments
        weights |= {f"{name}.{index}.weight": matrix for index, matrix in enumerate(factors)}
        weights |= _thin_factor_shard(linear.thin, f"{name}.1")
        last = 1 if linear.thin else len(factors) - 1
        rows = linear.thin.width if linear.thin else factors[-1].rows
        weights[f"{name}.{last}.bias"] = np.zeros(rows, np.float16) if linear.bias is None else linear.bias
    cache = block.low_rank_cache
    if cache:
        weights |= {"pairs": cache.pairs, "mix": cache.mix, "blend": cache.blend, "expansion": cache.expansion}
    return _present(weights, prefix)


def _shard_names(blocks: int) -> list[str]:
    return [f"model-{number:05}-of-{blocks + 1:05}.safetensors" for number in range(1, blocks + 2)]


def _shards(decoder: Decoder) -> Iterator[tuple[str, Shard]]:
    """Each with its file's name."""
    names = _shard_names(len(decoder.blocks))
    yield names[0], _embedding_shard(decoder)
    for index, block in enumerate(decoder.blocks):
        yield names[index + 1], _block_shard(block, f"layers.{index}.")


def _is_integer(weight: Weight) -> bool:
    return not isinstance(weight, Matrix) and weight.dtype.kind == "i"


def _as_stored(weight: Weight) -> NDArray:
    if isinstance(weight, Matrix):
        return np.ascontiguousarray(weight.dense())
    return weight.astype(np.int32 if _is_integer(weight) else np.float32)


def _shard_bytes(shard: Shard) -> int:
    """From shapes alone. safetensors writes a length, a padded JSON header, then floats before integers, by name."""
    header: dict[str, object] = {"__metadata__": _SHARD_METADATA}
    end = 0
    for name in sorted(shard, key=lambda name: (_is_integer(shard[name]), name)):
        weight = shard[name]
        shape = (weight.rows, weight.columns) if isinstance(weight, Matrix) else weight.shape
        start = end
        end += 4 * math.prod(shape)
        header[name] = {"dtype": "I32" if _is_integer(weight) else "F32", "shape": shape, "data_offsets": (start, end)}
    header_text = json.dumps(header, separators=(",", ":"))
    return 8 + round_up(len(header_text), 8) + end


def _ranks(block: Block) -> Ranks:
    ranks: Ranks = {}
    for group in block.groups.values():
        for name, linear in group.linears.items():
            if group.transform.thin:
                ranks[name] = CompactRank(rank=group.transform.thin.rank, side="input")
            elif linear.thin:
                ranks[name] = CompactRank(rank=linear.thin.rank, side="output")
            else:
                ranks[name] = linear.rank or 0
    return ranks


def _config(bundle: Bundle) -> StoredConfig:
    decoder = bundle.decoder
    stop_ids = list(bundle.vocabulary.stop_ids)
    cache = decoder.blocks[0].low_rank_cache
    ranks = [_ranks(block) for block in decoder.blocks]
    is_compact = any(isinstance(rank, dict) for block in ranks for rank in block.values())
    return StoredConfig(
        model_type=MODEL_TYPE,
        architectures=["SvdllmForCausalLM"],
        format_version=FORMAT_VERSION if is_compact else PLAIN_FORMAT_VERSION,
        dtype="float32",
        tie_word_embeddings=decoder.head is None,
        eos_token_id=stop_ids or None,
        pad_token_id=stop_ids[0] if stop_ids else None,
        shape=asdict(FlatConfig.of(decoder.config)),
        cache=[cache.shape.heads, cache.shape.width] if cache else None,
        ranks=ranks,
        about=About(
            name=bundle.name,
            parameters=bundle.original_parameters,
            settings=bundle.settings,
            stop_ids=stop_ids,
            special_tokens=bundle.vocabulary.special_tokens,
        ),
    )


def _small_files(bundle: Bundle) -> dict[str, bytes]:
    vocabulary = bundle.vocabulary
    config = _config(bundle)
    generation = {"eos_token_id": config["eos_token_id"], "pad_token_id": config["pad_token_id"]}
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", **vocabulary.special_tokens}
    weight_map = {name: file_name for file_name, shard in _shards(bundle.decoder) for name in shard}
    texts = {
        CONFIG_FILE: json.dumps(config, indent=1),
        GENERATION_FILE: json.dumps(generation, indent=1),
        INDEX_FILE: json.dumps({"metadata": {}, "weight_map": weight_map}),
        TOKENIZER_CONFIG_FILE: json.dumps(tokenizer_config, indent=1),
        TOKENIZER_FILE: vocabulary.tokenizer_json,
        TEMPLATE_FILE: vocabulary.chat_template,
    }
    return {name: text.encode() for name, text in texts.items() if text}


def write(bundle: Bundle, folder: Path) -> None:
    folder.mkdir()
    for file_name, shard in _shards(bundle.decoder):
        arrays = {name: _as_stored(weight) for name, weight in shard.items()}
        (folder / file_name).write_bytes(save(arrays, _SHARD_METADATA))
    for file_name, content in _small_files(bundle).items():
        (folder / file_name).write_bytes(content)
    write_digests(folder)


def predict(bundle: Bundle) -> Figures:
    sizes = {name: _shard_bytes(shard) for name, shard in _shards(bundle.decoder)}
    sizes |= {name: len(content) for name, content in _small_files(bundle).items()}
    return hf_figures(bundle, sum(sizes.values()) + digests_bytes(sizes))


def _has_exported_precision(name: str, array: NDArray) -> bool:
    """All but indices and the cache's tensors are float16 values widened to float32. Training fills their low bits."""
    if name.endswith((".rest", ".pairs", ".mix", ".blend")):
        return True
    return array.dtype == np.float32 and not (array.view(np.uint32) & _BITS_BELOW_FLOAT16).any()


def _looks_untouched(folder: Path) -> bool:
    """It has only our files, transformers has not saved it, and its weights show no training."""
    shard_names = _shard_names(len(read_config(folder)["ranks"]))
    our_names = {CONFIG_FILE, GENERATION_FILE, INDEX_FILE, *TOKENIZER_FILES, *shard_names}
    if is_saved_again(folder) or any(file.name not in our_names for file in folder.iterdir()):
        return False
    with opening(folder):
        tensors = (tensor for name in shard_names for tensor in load_file(folder / name).items())
        return all(_has_exported_precision(name, array) for name, array in tensors)


def replaces(path: Path) -> bool:
    return is_untouched_folder(path, is_hf_folder, _looks_untouched)


TARGET = Target("-hf", write, predict, replaces, Capabilities(formats=(FLOAT16,)))
