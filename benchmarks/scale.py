"""Time and peak RAM of exports of random models.

python benchmarks/scale.py calibration.txt --shape CONFIG [--blocks N]   # one export
python benchmarks/scale.py calibration.txt --growth                      # ten times the blocks, and the text
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from alternate import output_of

SMALL = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 49152, "tie_word_embeddings": True, "num_hidden_layers": 4}


def export(shape: Path, blocks: int | None, text: Path, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        model, some = Path(folder, "model"), ["--blocks", blocks] if blocks else []
        output_of(sys.executable, Path(__file__).with_name("random_model.py"), shape, model, *some)
        options = ["--bits", "2", "--effort", "none", "--calibration", text, "-o", Path(folder, "model.gguf")]
        began, program = time.monotonic(), Path(sys.executable).with_name("svdllm-export")
        _, status, usage = os.wait4(subprocess.Popen([program, model, *options], stdout=subprocess.DEVNULL).pid, 0)
    seconds, peak = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9
    size = text.stat().st_size / 1e6
    print(
        f"{shape.stem}, {blocks or 'all'} blocks, {size:.1f} MB of text: {seconds:.0f} s, {peak:.2f} GB, exit {status}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--shape", type=Path)
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--growth", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if args.shape:
            export(args.shape, args.blocks, args.text, scratch)
        if args.growth:
            (shape := scratch / "small.json").write_text(json.dumps(SMALL))
            (longer := scratch / "longer.txt").write_bytes(10 * args.text.read_bytes())
            for blocks, text in ((4, args.text), (40, args.text), (4, longer)):
                export(shape, blocks, text, scratch)


if __name__ == "__main__":
    main()
