"""Cut text into windows of tokens: some to fit and train on, and some held out for scoring."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from exporter.options import EFFORTS, Location
from exporter.text import read_text
from runtime_cpu.errors import InputError, require
from runtime_cpu.vocabulary import Vocabulary

WINDOW = 512
HELD_OUT_WINDOWS = 8
MIN_TOKENS = 128
_PIECE, _MAX_PIECES = 8192, 1024  # characters; a larger file is sampled
_CHAT_EVERY, _MOST_USED = 8, max(effort.steps for effort in EFFORTS.values())
_OTHER_FORMATS = (".json", ".csv", ".tsv", ".parquet", ".arrow")


@dataclass(frozen=True)
class Corpus:
    """Token ids [windows, length]. The training windows are in random order."""

    training: Tensor
    held_out: Tensor


def split(windows: Tensor, seed: int) -> Corpus:
    held_out = min(HELD_OUT_WINDOWS, max(1, len(windows) // 4))
    shuffled = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]
    return Corpus(shuffled[held_out:], shuffled[:held_out])


def read_corpus(source: Location, vocabulary: Vocabulary, max_positions: int, seed: int) -> Corpus:
    path = Path(source)
    suffix = path.suffix.lower()
    require(suffix not in _OTHER_FORMATS, f"{path}: {suffix} files are not supported; give plain text or chat JSONL")
    text, is_chat = read_text(path), suffix == ".jsonl"
    pieces = (
        _chats(text, path, vocabulary) if is_chat else [text[at : at + _PIECE] for at in range(0, len(text), _PIECE)]
    )
    excess = len(text) / (_PIECE * _MAX_PIECES)
    if excess > 1:
        pieces = random.Random(seed).sample(pieces, max(1, round(len(pieces) / excess)))
    encodings = vocabulary.tokenizer.encode_batch_fast(pieces, add_special_tokens=False)
    ids = torch.tensor([token for encoding in encodings for token in encoding.ids], dtype=torch.long)
    require(len(ids) >= MIN_TOKENS, f"{path} has {len(ids)} tokens, and calibration needs at least {MIN_TOKENS}")
    length = min(WINDOW, max_positions, len(ids) // 4)
    windows = ids[: len(ids) // length * length].view(-1, length)
    windows[:, : len(vocabulary.prefix)] = torch.tensor(vocabulary.prefix)
    corpus = split(windows, seed)
    if vocabulary.chat_template and not is_chat:
        for window in corpus.training[_CHAT_EVERY // 2 : _MOST_USED : _CHAT_EVERY]:
            window.copy_(torch.tensor(_as_chats(window.tolist(), vocabulary)))
    return corpus


def _as_chats(window: list[int], vocabulary: Vocabulary) -> list[int]:
    """Plain text recast as short exchanges. Without any, a chat model would be fitted blind to its own template."""
    sentences = re.findall(r".+?(?:[.!?]\s|[。！？\n]|$)", vocabulary.tokenizer.decode(window), re.DOTALL)
    exchanges = [
        [
            {"role": "user", "content": sentences[at].strip()},
            {"role": "assistant", "content": "".join(sentences[at + 1 : at + 4]).strip()},
        ]
        for at in range(0, len(sentences), 4)
    ]
    ids = [token for exchange in exchanges for token in vocabulary.encode_chat(exchange, reply=False)]
    return (ids + window)[: len(window)]


def _chats(text: str, path: Path, vocabulary: Vocabulary) -> list[str]:
    chats = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                turns = json.loads(line)["messages"]
                if not (turns and all(isinstance(turn[key], str) for turn in turns for key in ("role", "content"))):
                    raise TypeError
                chats.append(vocabulary.render(turns, reply=False))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            form = '{"messages": [{"role": ..., "content": ...}]}'
            raise InputError(f"{path}, line {number}: expected {form}") from error
    return chats
