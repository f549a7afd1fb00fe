"""svdllm run"""

import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

import runtime_cpu
from exporter.cli.shared import File, Threads, printable
from runtime_cpu.errors import InputError, require

if TYPE_CHECKING:
    from runtime_cpu.model import Model

_MAX_TOKEN_LENGTH = 256
"""Characters. A text that cannot fit even at this rate is refused without being tokenized."""


def command(
    file: File,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="Answer this and exit. Without it, chat.")] = None,
    tokens: Annotated[int, Option("--tokens", "-n", help="The most tokens in a reply.")] = 512,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    template: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="A variable of the chat template, as JSON or else as text. May be repeated."),
    ] = None,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.7,
    top_k: int = 40,
    top_p: float = 0.95,
    repeat_penalty: Annotated[
        float, Option(help="Scales down the logits of the last 64 tokens, as in llama.cpp. 1 is off; try 1.1.")
    ] = 1.0,
    seed: int | None = None,
    context: Annotated[int | None, Option(help="Default: the model's, at most 8,192.")] = None,
    threads: Threads = None,
) -> None:
    """Stream a reply, or chat a line at a time."""
    variables = dict(map(_read_variable, template or []))
    require(not (raw and variables), "--template has no effect with --raw, which uses no chat template")
    model = runtime_cpu.load(file, threads, context)
    is_chat = system is not None or bool(variables) or (bool(model.vocabulary.chat_template) and not raw)
    require(model.vocabulary.chat_template or not is_chat, "this model has no chat template")
    conversation = _Conversation(model, system, variables, tokens) if is_chat else None
    generate = partial(
        model.generate,
        max_new_tokens=tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repeat_penalty=repeat_penalty,
        seed=seed,
    )
    generate([0])  # checks the options before anything is typed; nothing runs until a token is asked for

    def start_reply(text: str) -> Iterator[str]:
        room = model.engine.context
        require(len(text) <= room * _MAX_TOKEN_LENGTH, f"the prompt is far longer than the context of {room} tokens")
        if conversation:
            return conversation.recorded(model.vocabulary.stream(generate(conversation.ask(text))))
        ids = model.encode(text)
        return model.vocabulary.stream(generate(ids), after=ids)

    if prompt is not None:
        _print_reply(start_reply(prompt))
    else:
        _converse(start_reply)


def _read_variable(assignment: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    require(equals and name.isidentifier(), f"--template takes KEY=VALUE, not {assignment}")
    try:
        return name, json.loads(text)
    except ValueError, RecursionError:
        return name, text


class _Conversation:
    """The turns so far, of which the oldest are forgotten when the context is full."""

    def __init__(self, model: Model, system: str | None, variables: dict[str, Any], reply_tokens: int) -> None:
        self._encode = partial(model.encode_chat, template=variables)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._context = model.engine.context
        self._prompt_room = self._context - min(reply_tokens, self._context // 2)

    def ask(self, text: str) -> list[int]:
        """Add a user's turn and return the prompt's ids. A turn that is refused changes nothing."""
        question = {"role": "user", "content": text}
        count = len(self._encode([*self._system, question]))
        require(count <= self._context, f"the prompt has {count} tokens, but the context holds {self._context}")
        turns = [*self._turns, question]
        ids = self._encode(self._system + turns)
        while len(ids) > self._prompt_room and len(turns) > 1:
            print("(The context is full, so the oldest exchange is forgotten.)", file=sys.stderr)
            del turns[:2]
            ids = self._encode(self._system + turns)
        self._turns = [*turns, {"role": "assistant", "content": ""}]
        return ids

    def recorded(self, reply: Iterable[str]) -> Iterator[str]:
        """Keep as much of the reply as is read."""
        for piece in reply:
            self._turns[-1]["content"] += piece
            yield piece


def _print_reply(reply: Iterable[str]) -> None:
    try:
        for piece in reply:
            print(printable(piece), end="", flush=True)
    finally:
        print()


def _read_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # the tokenizer then refuses only the line with the bad bytes
    with suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line.strip():
                yield line


def _converse(start_reply: Callable[[str], Iterator[str]]) -> None:
    """Ctrl-C stops a reply, and Ctrl-D the chat. It fails only if every line was refused."""
    has_answered = False
    has_refused = False
    for line in _read_lines():
        try:
            reply = start_reply(line)
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            has_refused = True
            continue
        has_answered = True
        with suppress(KeyboardInterrupt):
            _print_reply(reply)
    if has_refused and not has_answered:
        raise Exit(2)
