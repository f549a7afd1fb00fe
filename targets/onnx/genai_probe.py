"""A program that tokenizes texts and renders chats with GenAI: `python -m targets.onnx.genai_probe FOLDER REQUEST`.

It has its own process, so that a tokenizer that crashes GenAI cannot end an export. No weight is read.
"""

import json
import os
import sys
from pathlib import Path
from typing import TypedDict


class ChatArguments(TypedDict):
    """Of GenAI's `apply_chat_template`, which takes messages and tools as JSON."""

    messages: str
    tools: str
    add_generation_prompt: bool


class Request(TypedDict):
    texts: list[str]
    chats: list[ChatArguments]


class Rendering(TypedDict, total=False):
    prompt: str
    error: str


class Response(TypedDict):
    error: str | None
    """Why the tokenizer does not work at all."""
    ids: dict[str, list[int]]
    """By text."""
    chats: list[Rendering]


def _probe(folder: str, request: Request) -> Response:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime_genai as genai

    try:
        tokenizer = genai.Tokenizer(folder)
        ids = {text: tokenizer.encode(text).tolist() for text in request["texts"]}
    except RuntimeError as error:
        return Response(error=str(error), ids={}, chats=[])
    chats = []
    for arguments in request["chats"]:
        try:
            chats.append(Rendering(prompt=tokenizer.apply_chat_template(**arguments)))
        except (RuntimeError, UnicodeDecodeError) as error:  # its templates slice strings by bytes
            chats.append(Rendering(error=str(error)))
    return Response(error=None, ids=ids, chats=chats)


if __name__ == "__main__":
    folder, request_path = sys.argv[1:]
    print(json.dumps(_probe(folder, json.loads(Path(request_path).read_bytes()))))
