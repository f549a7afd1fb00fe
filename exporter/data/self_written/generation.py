"""Continuous batching: every step feeds one token to each row, whether of its prompt or of its reply."""

import re
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from exporter.data.self_written.repetition import LOOP_TOKENS, ends_in_loop
from exporter.job.devices import fast_dtype
from exporter.nn.attention import DecodingStep, KvCache
from exporter.nn.block import BlockNet
from exporter.nn.embedding import EmbeddingNet
from exporter.nn.sampling import draw
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary

_LOOP_CHECK_EVERY = 8  # tokens
_HEAD_ROWS = 32  # oneDNN builds a kernel for each new number of rows, so the head sees only multiples of this


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float
    may_end: bool = False
    """Whether a special token ends the reply. Otherwise none is drawn."""
    until: re.Pattern[str] | None = None
    """The reply ends once its text holds a match."""
    is_note: bool = False
    """Whether the reply only prepares the document, as a list of subjects does."""
    written: int = 0
    """How many tokens the document has without this reply."""


type Script[Result] = Generator[Request, list[int], Result]
"""Yields requests and is sent their replies. It must end even if all of them are empty."""


class Model:
    """The whole original in memory."""

    def __init__(self, original: Decoder, length: int) -> None:
        self.dtype = fast_dtype()
        self.length = length
        self._vocab = original.config.vocab
        self.embedding = EmbeddingNet(original, self.dtype)
        self.blocks = [BlockNet(original, index, self.dtype) for index in range(len(original.blocks))]

    def known(self, ids: Iterable[int]) -> list[int]:
        """Without the tokens that the tokenizer has and the embedding lacks."""
        return [token for token in ids if token < self._vocab]

    def cache_bytes_per_row(self) -> int:
        return sum(block.mixer.cache_bytes(self.length) for block in self.blocks)

    def new_caches(self, prefix: list[int]) -> list[KvCache]:
        """One for each block."""
        caches = [KvCache() for _ in self.blocks]
        if prefix:
            hidden = self.embedding.embed(torch.tensor([prefix]))
            for block, cache in zip(self.blocks, caches, strict=True):
                hidden = block(hidden, mixer=partial(block.mixer.cache_prefix, cache))
        return caches

    def decode(self, ids: list[int], step: DecodingStep, caches: list[KvCache]) -> Tensor:
        """The last block's output [rows, hidden] for one token of each row."""
        hidden = self.embedding.embed(torch.tensor(ids)[:, None], step.positions[:, None])
        for block, cache in zip(self.blocks, caches, strict=True):
            hidden = block(hidden, mixer=partial(block.mixer.decode, cache, step))
        return hidden[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.embedding.logits(self.embedding.features(hidden))

    def surprisals(self, texts: list[list[int]]) -> list[float]:
        """The negative log-likelihood of each text after its first token, in nats."""
        texts = [self.known(text)[: self.length] for text in texts]
        longest = max(map(len, texts))
        ids = torch.tensor([text + [0] * (longest - len(text)) for text in texts])
        hidden = self.embedding.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        surprisals = []
        for row, text in enumerate(texts):
            logits = self.logits(hidden[row, : len(text) - 1]).float()
            surprisals.append(float(functional.cross_entropy(logits, ids[row, 1 : len(text)], reduction="sum")))
        return surprisals


@dataclass
class _Row:
    request: Request
    ids: list[int]
    """The prompt and the reply so far."""
    cached: int
    """How many of the ids are in the KV cache."""
    reply: list[int] = field(default_factory=list)

    def document_tokens(self) -> int:
        if self.request.is_note or not self.reply:
            return self.request.written
        return max(self.request.written + len(self.reply), len(self.ids))


class Batch:
    """Rows are numbered from 0. All must have a request before the first step, and a new one when their reply ends."""

    def __init__(self, model: Model, vocabulary: Vocabulary, generator: torch.Generator, prefix: list[int]) -> None:
        """`prefix` is computed once for all prompts that start with it."""
        self._model = model
        self._vocabulary = vocabulary
        self._generator = generator
        self._prefix = model.known(prefix)[: model.length]
        self._caches = model.new_caches(self._prefix)
        self._prefixed: list[int] = []
        self._rows: dict[int, _Row] = {}
        added = vocabulary.tokenizer.get_added_tokens_decoder()
        special = {token for token, entry in added.items() if entry.special} | set(vocabulary.stop_ids)
        self._special = set(model.known(special))
        self._special_ids = torch.tensor(sorted(self._special), dtype=torch.long)

    def submit(self, index: int, request: Request) -> None:
        """What the prompt has in common with the row's last text is not computed again."""
        ids = self._model.known(request.prompt)[1 - self._model.length :]
        cached = 0
        if index in self._rows:
            last = self._rows[index]
            reusable = min(last.cached, len(ids) - 1)
            while cached < reusable and ids[cached] == last.ids[cached]:
                cached += 1
        if cached < len(self._prefix) < len(ids) and ids[: len(self._prefix)] == self._prefix:
            cached = len(self._prefix)
            self._prefixed.append(index)
        self._rows[index] = _Row(request, ids, cached)

    def reply(self, index: int) -> list[int]:
        return self._rows[index].reply

    def unfinished_tokens(self) -> int:
        """About how long the rows' documents would be if they ended now."""
        return sum(row.document_tokens() for row in self._rows.values())

    def step(self) -> list[int]:
        """Returns the rows whose replies have ended."""
        rows = [self._rows[index] for index in range(len(self._rows))]
        step = DecodingStep([row.cached for row in rows], self._prefixed)
        self._prefixed = []
        hidden = self._model.decode([row.ids[row.cached] for row in rows], step, self._caches)
        for row in rows:
            row.cached += 1
        replying = [index for index, row in enumerate(rows) if row.cached == len(row.ids)]
        if not replying:
            return []
        padded = replying + replying[:1] * min(-len(replying) % _HEAD_ROWS, len(rows) - len(replying))
        tokens = self._sample(hidden[padded], [rows[index].request for index in padded])
        return [index for index, token in zip(replying, tokens, strict=False) if self._extend(rows[index], token)]

    def _sample(self, hidden: Tensor, requests: list[Request]) -> list[int]:
        logits = self._model.logits(hidden)
        logits /= torch.tensor([[request.temperature] for request in requests], dtype=logits.dtype)
        bans = torch.tensor([[0 if request.may_end else torch.inf] for request in requests], dtype=logits.dtype)
        logits[:, self._special_ids] -= bans
        return draw(logits.softmax(-1), self._generator).tolist()

    def _extend(self, row: _Row, token: int) -> bool:
        """Returns whether the reply has ended."""
        if token in self._special:
            return True
        row.ids.append(token)
        row.reply.append(token)
        if len(row.reply) % _LOOP_CHECK_EVERY == 0 and ends_in_loop(row.reply):
            del row.reply[-LOOP_TOKENS:]
            return True
        if len(row.reply) >= row.request.max_tokens or len(row.ids) >= self._model.length:
            return True
        return bool(row.request.until and row.request.until.search(self._vocabulary.decode(row.reply)))
