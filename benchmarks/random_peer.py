"""Write a llama.cpp model of a given shape with random blocks, for timing only.

    python benchmarks/random_peer.py config.json Q2_K peer.gguf

Every linear layer has the one type, as with `llama-quantize --pure`, and the tied embedding is Q4_0.
"""

import json
import sys
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter

# Where a block keeps its float16 scales. Random bytes there would overflow.
SCALE_BYTES = {"Q4_0": [0], "Q2_K": [80, 82], "IQ2_XXS": [0]}


def add_matrix(writer: GGUFWriter, name: str, kind: str, rows: int, columns: int) -> None:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(256, size=(rows, columns // weights, size), dtype=np.uint8)
    for at in SCALE_BYTES[kind]:
        blocks[..., at : at + 2] = np.float16([2e-4]).view(np.uint8)
    writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=GGMLQuantizationType[kind])


def main() -> None:
    config, kind, writer = json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2], GGUFWriter(sys.argv[3], "llama")
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    cached = hidden // heads * config["num_key_value_heads"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_matrix(writer, "token_embd", "Q4_0", config["vocab_size"], hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    shapes = {"attn_q": (hidden, hidden), "attn_k": (cached, hidden), "attn_v": (cached, hidden)}
    shapes |= {"attn_output": (hidden, hidden), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden)}
    for block in range(config["num_hidden_layers"]):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{norm}.weight", np.ones(hidden, np.float32))
        for name, shape in (shapes | {"ffn_down": (hidden, inner)}).items():
            add_matrix(writer, f"blk.{block}.{name}", kind, *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
