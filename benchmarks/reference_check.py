"""Compare an exported GGUF with PyTorch: with its own weights there, and with the original in transformers.

python benchmarks/reference_check.py model.gguf --text wikitext2-test.txt [--original MODEL]
"""

import argparse
from pathlib import Path

import torch

import runtime_cpu
from exporter.evaluate.quality import perplexity, scored_positions, text_windows
from exporter.job.reading import read_text
from exporter.nn.embedding import EmbeddingNet, final_features
from runtime_cpu.io.gguf_file import read_gguf
from targets.bench.latency import logit_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--original", help="a hub id or folder")
    args = parser.parse_args()
    model, ends = runtime_cpu.load(args.file), EmbeddingNet(read_gguf(args.file).decoder, torch.float32)
    windows = text_windows(model, read_text(args.text), 512, args.windows)
    ids, scored = torch.tensor(windows), scored_positions(512)
    losses = [
        torch.nn.functional.cross_entropy(ends.logits(features[scored]), window[scored.start + 1 :])
        for features, window in zip(final_features(ends, ids, "PyTorch"), ids, strict=True)
    ]
    print(f"perplexity: file {perplexity(model, windows):.3f}, PyTorch {torch.stack(losses).mean().exp():.3f}")
    if args.original:
        from transformers import AutoModelForCausalLM

        original = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32).requires_grad_(False)
        error = logit_error(model.logits(windows[0]), original(ids[:1]).logits[0].numpy())
        print(f"logit error against transformers: {error:.2g}")


if __name__ == "__main__":
    main()
