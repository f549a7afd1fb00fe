"""svdllm run"""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import runtime_cpu
from exporter.cli.shared import File, Threads, printable

if TYPE_CHECKING:
    from runtime_cpu.model import Model


def command(
    file: File,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="Answer this and exit. Without it, chat.")] = None,
    tokens: Annotated[int, Option("--tokens", "-n", help="The most tokens in a reply.")] = 512,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_k: int = 40,
    top_p: float = 0.95,
    repeat_penalty: Annotated[float, Option(help="Taken off the logits of the last 64 tokens drawn.")] = 1.5,
    seed: int | None = None,
    context: Annotated[int | None, Option(help="Default: the model's, at most 8,192.")] = None,
    threads: Threads = None,
) -> None:
    """Stream a reply, or chat a line at a time."""
    model = runtime_cpu.load(file, threads, context)
    options: dict[str, Any] = {"max_new_tokens": tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"repeat_penalty": repeat_penalty, "seed": seed}
    chatting = system is not None or (bool(model.vocabulary.chat_template) and not raw)
    messages = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None:
        _converse(model, messages if chatting else None, options)
    elif chatting:
        _stream(model.chat([*messages, {"role": "user", "content": prompt}], **options), [])
    else:
        _stream(model.reply(prompt, raw=True, **options), [])


def _stream(pieces: Iterable[str], seen: list[str]) -> None:
    try:
        for piece in pieces:
            seen.append(piece)
            print(printable(piece), end="", flush=True)
    finally:
        print()


def _lines() -> Iterable[str]:
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _converse(model: Model, messages: list[dict[str, str]] | None, options: dict[str, Any]) -> None:
    """Ctrl-C stops a reply, and Ctrl-D the chat. Without messages, each line is continued by itself."""
    for line in _lines():
        reply: list[str] = []
        if messages is not None:
            messages.append({"role": "user", "content": line})
            _forget_to_fit(model, messages, options["max_new_tokens"])
        with suppress(KeyboardInterrupt):
            _stream(model.chat(messages, **options) if messages else model.reply(line, raw=True, **options), reply)
        if messages is not None:
            messages.append({"role": "assistant", "content": "".join(reply)})


def _forget_to_fit(model: Model, messages: list[dict[str, str]], reply_tokens: int) -> None:
    first, context = int(messages[0]["role"] == "system"), model.engine.context
    while len(messages) > first + 1 and len(model.encode_chat(messages)) > context - min(reply_tokens, context // 2):
        del messages[first : first + 2]
        print("(The context is full, so the oldest exchange is forgotten.)", file=sys.stderr)
