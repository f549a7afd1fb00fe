"""Models of a given shape with random weights, which take as long to export and to run as real ones."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

_SCALE_OFFSETS = {"Q4_0": [0], "Q2_K": [80, 82], "IQ2_XXS": [0]}
"""Where a block of each type keeps its float16 scales. Random bytes there would overflow."""


def write_checkpoint(shape: Path, folder: Path, blocks: int | None, tokenizer_model: str) -> None:
    """In bfloat16, with a shard for each block, so that the whole model is never in memory."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.from_pretrained(shape)
    config.num_hidden_layers = blocks or config.num_hidden_layers
    config.save_pretrained(folder)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_model)
    if len(tokenizer) > config.vocab_size:
        words = " ".join(tokenizer.get_vocab()).replace("Ġ", "")
        tokenizer = tokenizer.train_new_from_iterator([words], config.vocab_size)
    tokenizer.save_pretrained(folder)

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    shard_of_tensor = {}
    by_block = groupby(model.named_parameters(), lambda named: named[0].split(".")[:3])
    for index, (_, parameters) in enumerate(by_block):
        tensors = {}
        for name, parameter in parameters:
            mean = 1.0 if parameter.ndim == 1 else 0.0
            tensors[name] = torch.normal(mean, 0.02, parameter.shape, generator=generator).bfloat16()
        shard = f"model-{index}.safetensors"
        save_file(tensors, folder / shard)
        shard_of_tensor |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of_tensor}))


def write_llama_cpp_file(shape: Path, tensor_type: str, path: Path) -> None:
    """Every linear layer has the one type, as with `llama-quantize --pure`, and the tied embedding is Q4_0."""
    config = json.loads(shape.read_bytes())
    hidden = config["hidden_size"]
    intermediate = config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer_shapes = {
        "attn_q": (hidden, hidden),
        "attn_k": (kv_width, hidden),
        "attn_v": (kv_width, hidden),
        "attn_output": (hidden, hidden),
        "ffn_gate": (intermediate, hidden),
        "ffn_up": (intermediate, hidden),
        "ffn_down": (hidden, intermediate),
    }

    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(intermediate)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    _add_matrix(writer, "token_embd", "Q4_0", config["vocab_size"], hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    for block in range(config["num_hidden_layers"]):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{norm}.weight", np.ones(hidden, np.float32))
        for name, (rows, columns) in layer_shapes.items():
            _add_matrix(writer, f"blk.{block}.{name}", tensor_type, rows, columns)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_matrix(writer: GGUFWriter, name: str, tensor_type: str, rows: int, columns: int) -> None:
    block_weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor_type]]
    blocks = np.random.default_rng(0).integers(256, size=(rows, columns // block_weights, block_bytes), dtype=np.uint8)
    for offset in _SCALE_OFFSETS[tensor_type]:
        blocks[..., offset : offset + 2] = np.float16([2e-4]).view(np.uint8)
    writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=GGMLQuantizationType[tensor_type])
