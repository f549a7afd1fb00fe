"""Cut text into windows of tokens: some to fit and train on, and some held out for scoring."""

import random
import re
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from exporter.data.passages import PIECE, Passage, read_passages
from exporter.job.devices import seeded
from exporter.job.options import EFFORTS, Location
from runtime_cpu.errors import InputError, require
from runtime_cpu.ir.config import Config
from runtime_cpu.text.vocabulary import Vocabulary

WINDOW = 512
HELD_OUT_WINDOWS = 8
MIN_TOKENS = 128
_MOST_CHARACTERS = 1024 * PIECE  # more is sampled
_AT_ONCE = 64
_CHAT_EVERY, _MOST_USED = 8, max(effort.steps for effort in EFFORTS.values())


@dataclass(frozen=True)
class Corpus:
    """Token ids [windows, length]. The training windows are in random order."""

    training: Tensor
    held_out: Tensor


def split(windows: Tensor, seed: int) -> Corpus:
    held_out = min(HELD_OUT_WINDOWS, max(1, len(windows) // 4))
    shuffled = windows[torch.randperm(len(windows), generator=seeded(seed))]
    return Corpus(shuffled[held_out:], shuffled[:held_out])


def read_corpus(source: Location, vocabulary: Vocabulary, config: Config, seed: int) -> Corpus:
    passages = read_passages(source)
    excess = sum(len(str(passage)) for passage in passages) / _MOST_CHARACTERS
    if excess > 1:
        passages = random.Random(seed).sample(passages, max(1, round(len(passages) / excess)))
    texts, parts = [_text(passage, source, vocabulary) for passage in passages], [np.zeros(0, np.int64)]
    for at in range(0, len(texts), _AT_ONCE):
        encodings = vocabulary.tokenizer.encode_batch_fast(texts[at : at + _AT_ONCE], add_special_tokens=False)
        parts.append(np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.int64))
    ids = torch.as_tensor(np.concatenate(parts))
    ids = ids[ids < config.vocab]
    require(len(ids) >= MIN_TOKENS, f"{source} has {len(ids)} tokens, and calibration needs at least {MIN_TOKENS}")
    length = min(WINDOW, config.max_positions, len(ids) // 4)
    windows = ids[: len(ids) // length * length].view(-1, length)
    windows[:, : len(vocabulary.prefix)] = torch.tensor(vocabulary.prefix)
    corpus = split(windows, seed)
    if vocabulary.chat_template and all(isinstance(passage, str) for passage in passages):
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


def _text(passage: Passage, source: Location, vocabulary: Vocabulary) -> str:
    if isinstance(passage, str):
        return passage
    if not vocabulary.chat_template:
        return "".join(turn["content"] + "\n\n" for turn in passage)
    try:
        return vocabulary.render(passage, reply=False)
    except InputError as error:
        raise InputError(f"{source}, the chat that begins {passage[0]['content'][:40]!r}: {error}") from error
