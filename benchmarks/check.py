"""Whether other programs agree with ours about a real model's file."""

import json
import re
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import runtime_cpu
from benchmarks.programs import run
from exporter.job.options import DEFAULT_MODEL
from runtime_cpu.io.gguf_file import read_gguf
from targets.bench.reference import logit_error

app = Typer()

_LOOPBACK = "127.0.0.1"
_MIXED_TEXT = "Naïve café, 猫と犬 🙂👩‍💻 3.14159 12345 don't\n\n\ttabs  and   spaces"
_QUESTION = {"role": "user", "content": "What is the capital of France?"}

Text = Annotated[Path, Option(help="To score, such as WikiText-2's test set.")]


@app.command()
def pytorch(
    file: Path,
    text: Text,
    original: Annotated[str | None, Option(help="Also compare logits with this model's in transformers.")] = None,
    context: int = 512,
    windows: int = 24,
) -> None:
    """A GGUF file's perplexity in our runtime, and that of its weights in PyTorch."""
    import torch
    from transformers import AutoModelForCausalLM

    from exporter.evaluate.quality import perplexity, read_windows, scored_positions
    from exporter.nn.embedding import EmbeddingNet, final_features

    model = runtime_cpu.load(file)
    ids, _ = read_windows(model, text, context, windows)
    tokens = torch.tensor(ids, dtype=torch.long)  # [windows, context]
    embedding = EmbeddingNet(read_gguf(file).decoder, torch.float32)
    scored = scored_positions(context)
    losses = [
        torch.nn.functional.cross_entropy(embedding.logits(features[scored]), window[scored.start + 1 :])
        for features, window in zip(final_features(embedding, tokens, "PyTorch"), tokens, strict=True)
    ]
    print(f"perplexity: file {perplexity(model, ids):.3f}, PyTorch {torch.stack(losses).mean().exp():.3f}")
    if original:
        reference = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32).requires_grad_(False)
        error = logit_error(model.logits(ids[0].tolist()), reference(tokens[:1]).logits[0].numpy())
        print(f"logit error against transformers: {error:.2g}")


@app.command()
def llama_cpp(
    file: Path,
    programs: Annotated[Path, Option(help="The folder of llama.cpp's programs.")],
    text: Text,
    original: str = DEFAULT_MODEL,
    context: int = 512,
    windows: int = 24,
) -> None:
    """A `--target llama.cpp` file in llama.cpp's own programs: its perplexity, its token ids, and a chat."""
    from exporter.models.source import open_source

    command = [programs / "llama-perplexity", "-m", file, "-f", text, "-c", str(context), "--chunks", str(windows)]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout
    perplexity = float(re.search(rb"PPL = (\S+)", log)[1])
    print(f"{file.stat().st_size / 1e6:.2f} MB, perplexity {perplexity}")

    vocabulary = open_source(original).vocabulary
    chat = [{"role": role, "content": _MIXED_TEXT} for role in ("user", "assistant", "user")]
    samples = {"text": text.read_text("utf-8")[:100_000], "mixed": _MIXED_TEXT, "chat": vocabulary.render(chat)}
    for name, sample in samples.items():
        ids = _tokenize(programs / "llama-tokenize", file, sample)
        verdict = "as Hugging Face's" if ids == vocabulary.tokenizer.encode(sample).ids else "DIFFERENT"
        print(f"{name}: {len(ids)} ids, {verdict}")

    reply, finish_reason = _ask_server(programs / "llama-server", file)
    print(f"llama-server ends with {finish_reason!r}: {reply!r}")


def _tokenize(program: Path, file: Path, text: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        text_file = Path(folder, "text.txt")
        text_file.write_text(text, encoding="utf-8")
        return run(program, "-m", file, "-f", text_file, "--ids", "--no-escape", "--log-disable").json()


def _ask_server(program: Path, file: Path) -> tuple[str, str]:
    """Start a server on a free local port. Returns its reply to one question, and why the reply ended."""
    with socket.create_server((_LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    body = json.dumps({"messages": [_QUESTION], "temperature": 0, "max_tokens": 400})
    command = [program, "-m", file, "--host", _LOOPBACK, "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                time.sleep(0.5)
                with suppress(ConnectionError), closing(HTTPConnection(_LOOPBACK, port)) as connection:
                    connection.request("POST", "/v1/chat/completions", body)
                    response = connection.getresponse()
                    if response.status == 503:  # it is still loading the model
                        continue
                    if response.status != 200:
                        raise SystemExit(f"llama-server answered {response.status}: {response.read().decode()}")
                    choice = json.load(response)["choices"][0]
                    return choice["message"]["content"], choice["finish_reason"]
            raise SystemExit("llama-server stopped")
        finally:
            server.terminate()
