"""Write a folder past protobuf's 2 GB limit, with random weights, and run it.

python benchmarks/large_onnx.py llama-7b.json FOLDER
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

import runtime_cpu
from exporter.evaluate.benchmark import random_bundle
from exporter.job.options import Options
from runtime_cpu.loading import inspect
from runtime_cpu.text.vocabulary import Vocabulary
from targets.onnx import folder

if __name__ == "__main__":
    config, path = map(Path, sys.argv[1:])
    vocabulary = Vocabulary(Tokenizer(models.BPE()).to_str())
    folder.write(replace(random_bundle(config, Options(bits=4, ratio=0.4)), vocabulary=vocabulary), path)
    logits = runtime_cpu.load(path, context=64).logits([1, 2, 3])
    print(f"{inspect(path)['file_bytes'] / 1e9:.2f} GB; logits {logits.shape}, finite: {np.isfinite(logits).all()}")
