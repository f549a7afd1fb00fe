"""Check a `--target llama.cpp` file with llama.cpp's own programs: perplexity, token ids, and a chat over loopback.

python benchmarks/stock_check.py FILE.gguf --programs FOLDER --text wikitext2-test.txt [--original MODEL]
"""

import argparse
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from alternate import output_of

from exporter.job.options import DEFAULT_MODEL
from exporter.models.source import open_source

MIXED = "Naïve café, 猫と犬 🙂👩‍💻 3.14159 12345 don't\n\n\ttabs  and   spaces"


def chat(server: Path, file: Path) -> dict:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body | {"max_tokens": 400}).encode()
    )
    process = subprocess.Popen(
        [server, "-m", file, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.DEVNULL
    )
    try:
        while process.poll() is None:
            with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return json.load(reply)["choices"][0]
            time.sleep(0.5)
        raise SystemExit("llama-server stopped")
    finally:
        process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--programs", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--original", default=DEFAULT_MODEL)
    args = parser.parse_args()
    command = [args.programs / "llama-perplexity", "-m", args.file, "-f", args.text, "-c", "512", "--chunks", "24"]
    report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    print(f"{args.file.stat().st_size / 1e6:.2f} MB, perplexity", re.search(r"PPL = (\S+)", report)[1])
    vocabulary = open_source(args.original).vocabulary
    turns = [{"role": role, "content": MIXED} for role in ("user", "assistant", "user")]
    for name, text in (("text", args.text.read_text()[:100_000]), ("mixed", MIXED), ("chat", vocabulary.render(turns))):
        with tempfile.NamedTemporaryFile("w") as file:
            Path(file.name).write_text(text)
            options = ["-m", args.file, "-f", file.name, "--ids", "--no-escape", "--log-disable"]
            ids = json.loads(output_of(args.programs / "llama-tokenize", *options))
        print(f"{name}: {len(ids)} ids,", "as Hugging Face's" if ids == vocabulary.encode(text) else "DIFFERENT")
    choice = chat(args.programs / "llama-server", args.file)
    print(f"llama-server ends with {choice['finish_reason']!r}: {choice['message']['content']!r}")


if __name__ == "__main__":
    main()
