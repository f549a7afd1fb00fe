"""Write a checkpoint of a given shape with random bfloat16 weights, a shard for each block, to time exports on.

python benchmarks/random_model.py config.json FOLDER [--blocks N] [--tokenizer MODEL]
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from exporter.job.options import DEFAULT_MODEL


def write_random_model(shape: Path, folder: Path, blocks: int | None = None, tokenizer: str = DEFAULT_MODEL) -> Path:
    config = transformers.AutoConfig.from_pretrained(shape)
    config.num_hidden_layers = blocks or config.num_hidden_layers
    config.save_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    if len(words) > config.vocab_size:
        words = words.train_new_from_iterator([" ".join(words.get_vocab()).replace("Ġ", "")], config.vocab_size)
    words.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    places, generator = {}, torch.Generator().manual_seed(0)
    for number, (_, group) in enumerate(groupby(model.named_parameters(), lambda item: item[0].split(".")[:3])):
        tensors = {
            name: torch.randn(empty.shape, generator=generator).mul_(0.02).add_(empty.ndim == 1).bfloat16()
            for name, empty in group
        }
        save_file(tensors, folder / f"model-{number}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    write_random_model(**vars(parser.parse_args()))
