"""Calibration text that the original model writes itself: prose, and chats in which it plays both sides."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.data.calibration import WINDOW
from exporter.job import cluster, memory
from exporter.job.devices import fast_dtype, seeded
from exporter.job.progress import track
from exporter.nn.block import BlockNet
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.sampling import draw
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary

_CACHE_BYTES = 2 * 10**9
_SEQUENCES_PER_WINDOW = 2  # shorter sequences are quicker to write, and more varied
_PROSE_TEMPERATURE = 1.0
_CHAT_TEMPERATURE = 0.8
_CHAT_SHARE = 0.4
_UNWRITTEN = -1
_PLACEHOLDER = "\ue000"
_PROSE = (
    "The|In 19|In 18|On the|After the|According to|A new|When I|It was|We|Born in|During the|Last week,|If you|"
    "The city of|The film|The album|The team|The species|The war|The company|Researchers|Once upon a|Chapter|Dear|"
    "Welcome to|Officials said|One of the|There are|She|He|Although|By the end of|Our|This|def|Step 1"
).split("|")
_QUESTIONS = (
    "What is|What are|How do I|How does|Why do|Why is|Who was|Where|When did|Can you|Could you suggest|Write a|"
    "Write a short|Explain|Give me|List|Tell me about|Describe|Which|Is it|I need|I'm|Hi|Help me|Should I|Name"
).split("|")


@dataclass(frozen=True)
class _Opening:
    ids: list[int]
    is_chat: bool
    """A chat opens in the middle of the user's turn."""


def _openings(vocabulary: Vocabulary, count: int, chooser: random.Random) -> list[_Opening]:
    openings = []
    for index in range(count):
        if vocabulary.chat_template and index * _CHAT_SHARE % 1 < _CHAT_SHARE:
            chat = vocabulary.render([{"role": "user", "content": _PLACEHOLDER}])
            text = chat.partition(_PLACEHOLDER)[0] + chooser.choice(_QUESTIONS)
            openings.append(_Opening(vocabulary.encode(text, add_special_tokens=False), is_chat=True))
        else:
            openings.append(_Opening(vocabulary.encode(chooser.choice(_PROSE)), is_chat=False))
    return openings


def _batches(rows: Tensor, original: Decoder, length: int) -> tuple[Tensor, ...]:
    """As many sequences at once as have room for their KV caches."""
    cache = original.config.attention.full_cache
    sequence_bytes = 2 * len(original.blocks) * length * cache.heads * cache.width * fast_dtype().itemsize
    return rows.chunk(math.ceil(len(rows) * sequence_bytes / min(_CACHE_BYTES, memory.budget() / 4)))


def write_windows(original: Decoder, vocabulary: Vocabulary, count: int, seed: int) -> Tensor:
    """Token ids [count, length]. This is the one stage that needs the whole original in memory."""
    config = original.config
    dtype = fast_dtype()
    embedding = EmbeddingNet(original, dtype)
    blocks = [BlockNet(original, index, dtype) for index in range(len(original.blocks))]

    length = min(WINDOW, config.max_positions) // _SEQUENCES_PER_WINDOW
    openings = _openings(vocabulary, _SEQUENCES_PER_WINDOW * count, random.Random(seed))
    sequences = torch.full((len(openings), length), _UNWRITTEN)
    for row, opening in enumerate(openings):
        sequences[row, : len(opening.ids)] = torch.tensor(opening.ids[:length])
    is_chat = torch.tensor([opening.is_chat for opening in openings])
    temperatures = torch.where(is_chat, _CHAT_TEMPERATURE, _PROSE_TEMPERATURE)[:, None].to(dtype)
    added_tokens = vocabulary.tokenizer.get_added_tokens_decoder()
    special = [token for token, entry in added_tokens.items() if entry.special and token < config.vocab]

    own_rows = cluster.mine(torch.arange(len(openings)))
    steps = [(rows, position) for rows in _batches(own_rows, original, length) for position in range(length - 1)]
    generator = seeded(seed + cluster.rank())
    for rows, position in track(steps, "Writing calibration text"):
        hidden = embedding.embed(sequences[rows, position, None], position)
        for block in blocks:
            if position == 0:
                block.mixer.start_decoding(len(rows), length)
            hidden = block(hidden)
        logits = embedding.logits(embedding.features(hidden[:, 0]))
        logits[:, special] -= torch.where(is_chat[rows, None], 0, torch.inf)  # prose never turns into a chat
        drawn = draw((logits / temperatures[rows]).softmax(-1), generator)
        given = sequences[rows, position + 1]
        sequences[rows, position + 1] = torch.where(given == _UNWRITTEN, drawn, given)

    own_part = torch.zeros_like(sequences).index_copy_(0, own_rows, sequences[own_rows])
    return cluster.total(own_part).view(count, -1)
