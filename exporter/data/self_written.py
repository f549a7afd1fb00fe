"""Calibration text that the original model writes itself: prose, and chats in which it plays both sides."""

import math
import random

import torch
from torch import Tensor

from exporter.data.calibration import WINDOW
from exporter.job import cluster, memory
from exporter.job.devices import fast_dtype, seeded
from exporter.job.progress import track
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.layers import BlockNet
from exporter.nn.sampling import draw
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary

_CACHE_BYTES = 2 * 10**9
_PIECES = 2  # to a window: shorter pieces are quicker to write, and more varied
_PROSE_TEMPERATURE, _CHAT_TEMPERATURE = 1.0, 0.8
_CHAT_SHARE = 0.4
_PROSE = (
    "The|In 19|In 18|On the|After the|According to|A new|When I|It was|We|Born in|During the|Last week,|If you|"
    "The city of|The film|The album|The team|The species|The war|The company|Researchers|Once upon a|Chapter|Dear|"
    "Welcome to|Officials said|One of the|There are|She|He|Although|By the end of|Our|This|def|Step 1"
).split("|")
_QUESTIONS = (
    "What is|What are|How do I|How does|Why do|Why is|Who was|Where|When did|Can you|Could you suggest|Write a|"
    "Write a short|Explain|Give me|List|Tell me about|Describe|Which|Is it|I need|I'm|Hi|Help me|Should I|Name"
).split("|")


def _openings(vocabulary: Vocabulary, count: int, chooser: random.Random) -> list[tuple[list[int], bool]]:
    """The first tokens of each window, and whether it is a chat. A chat opens in the middle of the user's turn."""
    openings = []
    for index in range(count):
        if vocabulary.chat_template and index * _CHAT_SHARE % 1 < _CHAT_SHARE:
            start = chooser.choice(_QUESTIONS)
            before = vocabulary.render([{"role": "user", "content": "\ue000"}]).partition("\ue000")[0]
            openings.append((vocabulary.encode(before + start, add_special_tokens=False), True))
        else:
            openings.append((vocabulary.encode(chooser.choice(_PROSE)), False))
    return openings


def write_windows(original: Decoder, vocabulary: Vocabulary, count: int, seed: int) -> Tensor:
    """Token ids [count, length]. This is the one stage that needs the whole original in memory."""
    config, dtype = original.config, fast_dtype()
    ends, blocks = EmbeddingNet(original, dtype), [BlockNet(original, at, dtype) for at in range(len(original.blocks))]
    count, length = _PIECES * count, min(WINDOW, config.max_positions) // _PIECES
    windows, chats = torch.full((count, length), -1), torch.zeros(count, dtype=torch.bool)
    for row, (ids, is_chat) in enumerate(_openings(vocabulary, count, random.Random(seed))):
        windows[row, : len(ids)], chats[row] = torch.tensor(ids[:length]), is_chat
    special = [token for token, entry in vocabulary.tokenizer.get_added_tokens_decoder().items() if entry.special]
    special = [token for token in special if token < config.vocab]
    temperatures = torch.where(chats, _CHAT_TEMPERATURE, _PROSE_TEMPERATURE)[:, None].to(dtype)
    own = cluster.mine(torch.arange(count))
    window_bytes = 2 * len(blocks) * length * config.kv_heads * config.head_dim * dtype.itemsize
    batches = own.chunk(math.ceil(len(own) * window_bytes / min(_CACHE_BYTES, memory.budget() / 4)))
    generator = seeded(seed + cluster.rank())
    for rows, position in track(
        [(rows, at) for rows in batches for at in range(length - 1)], "Writing calibration text"
    ):
        if position == 0:
            _empty_caches(blocks, len(rows), length)
        hidden = ends.embed(windows[rows, position, None], position)
        for block in blocks:
            hidden = block(hidden)
        logits = ends.logits(ends.features(hidden[:, 0]))
        logits[:, special] -= torch.where(chats[rows, None], 0, torch.inf)  # prose never turns into a chat
        drawn = draw((logits / temperatures[rows]).softmax(-1), generator)
        given = windows[rows, position + 1]
        windows[rows, position + 1] = torch.where(given < 0, drawn, given)
    return cluster.total(torch.zeros_like(windows).index_copy_(0, own, windows[own])).view(count // _PIECES, -1)


def _empty_caches(blocks: list[BlockNet], batch: int, length: int) -> None:
    for block in blocks:
        shape = 2, batch, block.config.kv_heads, length, block.config.head_dim
        block.attend.past, block.attend.position = torch.empty(shape, dtype=block.dtype), 0
