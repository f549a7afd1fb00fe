"""Cut text into windows of tokens: some to fit and train on, and some held out for scoring."""

import random
import re
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np
import torch
from torch import Tensor

from exporter.data.passages import MAX_CHARACTERS, Passage, read_passages
from exporter.data.summary import Summary, Tally
from exporter.data.tokens import encode_separately
from exporter.job.devices import seeded
from exporter.job.options import EFFORTS, Location
from runtime_cpu.errors import require
from runtime_cpu.io.files import user_path
from runtime_cpu.ir.config import Config
from runtime_cpu.text.vocabulary import Vocabulary

WINDOW = 512
HELD_OUT_WINDOWS = 8
MIN_TOKENS = 128
_SAMPLE_CHARACTERS = 1 << 23
_CHAT_EVERY = 8  # windows
_MOST_WINDOWS_USED = max(effort.steps for effort in EFFORTS.values())
_SENTENCE = re.compile(r".+?(?:[.!?]\s|[。！？\n]|$)", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    """Token ids [windows, length]. The training windows are in random order."""

    training: Tensor
    held_out: Tensor
    summary: Summary


def split(windows: Tensor, seed: int, summary: Summary | None = None) -> Corpus:
    """Shuffle the windows and hold some out. Without a summary, they are taken to be the model's own writing."""
    held_out = min(HELD_OUT_WINDOWS, max(1, len(windows) // 4))
    shuffled = windows[torch.randperm(len(windows), generator=seeded(seed))]
    summary = summary or Tally("the model's own writing").report(windows.numel())
    return Corpus(shuffled[held_out:], shuffled[:held_out], summary)


def read_corpus(source: Location, vocabulary: Vocabulary, config: Config, seed: int) -> Corpus:
    tally = Tally(str(source))
    passages = _read_sample(source, tally, seed)
    all_ids = np.fromiter(chain.from_iterable(encode_separately(passages, vocabulary, tally)), np.int64)
    ids = torch.as_tensor(all_ids[all_ids < config.vocab])
    tally.skip("tokens that the model has no embedding for", len(all_ids) - len(ids))
    require(len(ids) >= MIN_TOKENS, f"{source} has {len(ids)} tokens, and calibration needs at least {MIN_TOKENS}")

    length = min(WINDOW, config.max_positions, len(ids) // 4)
    windows = ids[: len(ids) // length * length].view(-1, length)
    windows[:, : len(vocabulary.prefix)] = torch.tensor(vocabulary.prefix)
    corpus = split(windows, seed, tally.report(windows.numel()))
    if vocabulary.chat_template and not tally.chats:
        for window in corpus.training[_CHAT_EVERY // 2 : _MOST_WINDOWS_USED : _CHAT_EVERY]:
            window.copy_(torch.tensor(_as_chats(window.tolist(), vocabulary)))
    return corpus


def _read_sample(source: Location, tally: Tally, seed: int) -> list[Passage]:
    """Every passage, or as many drawn at random as hold about _SAMPLE_CHARACTERS."""
    kept = []
    count = 0
    for passage in read_passages(source, tally):
        count += 1
        if tally.characters <= 2 * MAX_CHARACTERS:
            kept.append(passage)
    tally.check()
    excess = tally.characters / _SAMPLE_CHARACTERS
    if excess <= 1:
        return kept

    drawn = random.Random(seed).sample(range(count), max(1, round(count / excess)))
    tally.skip(f"passages outside a random sample of {_SAMPLE_CHARACTERS:,} characters", count - len(drawn))
    if len(kept) == count:
        return [kept[index] for index in drawn]
    # The text was too long to hold, so it is read again for the passages that were drawn.
    require(not user_path(source).is_fifo(), f"{source} is too long to sample from a pipe; save it as a file")
    wanted = set(drawn)
    again = enumerate(read_passages(source, Tally(str(source))))
    by_index = {index: passage for index, passage in again if index in wanted}
    require(len(by_index) == len(drawn), f"{source} changed while it was being read")
    return [by_index[index] for index in drawn]


def _as_chats(window: list[int], vocabulary: Vocabulary) -> list[int]:
    """Plain text recast as short exchanges. Without any, a chat model would be fitted blind to its own template."""
    sentences = _SENTENCE.findall(vocabulary.tokenizer.decode(window))
    ids = []
    for question, *answer in batched(sentences, 4, strict=False):
        exchange = [
            {"role": "user", "content": question.strip()},
            {"role": "assistant", "content": "".join(answer).strip()},
        ]
        ids += vocabulary.encode_chat(exchange, reply=False)
    return (ids + window)[: len(window)]
