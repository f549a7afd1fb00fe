"""A loaded model: text in, logits or tokens out, on any engine."""

import operator
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.backends.engine import Engine
from runtime_cpu.errors import InputError, require
from runtime_cpu.kernels.records import DEFAULT_CONTEXT
from runtime_cpu.native.forks import after_fork
from runtime_cpu.sampling import Sampler
from runtime_cpu.text.messages import Message
from runtime_cpu.text.vocabulary import Vocabulary


def context_length(requested: int | None, limit: int) -> int:
    require(requested is None or 0 < requested <= limit, f"the context must be 1 to {limit} tokens, not {requested}")
    return requested or min(limit, DEFAULT_CONTEXT)


class Model:
    """Calls may interleave or come from several threads. The cache is reused as far as it matches."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary) -> None:
        self.engine = engine
        self.vocabulary = vocabulary
        self._start_afresh()
        after_fork(self, Model._start_afresh)  # a thread that the child lacks may have been in the middle of a step

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._cached: list[int] = []
        self._last_fed: list[int] | None = None  # a generation that still has the cache need not compare its ids

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def encode_chat(self, messages: Sequence[Message], template: Mapping[str, Any] | None = None) -> list[int]:
        """`template` holds the template's variables, such as `tools`. What a message spells stays text."""
        require(messages, "the chat has no messages")
        return self.vocabulary.encode_chat(messages, template=template)

    def decode(self, ids: Iterable[int]) -> str:
        return self.vocabulary.decode(self._in_range(ids))

    def logits(self, ids: Iterable[int], last: int | None = None, reuse: bool = False) -> NDArray[np.float32]:
        """[len(ids), vocab], or only the `last` rows of that. From an empty cache, unless told to `reuse` it."""
        prompt = self._prompt(ids)
        require(last is None or 0 < last <= len(prompt), f"cannot keep the last {last} of {len(prompt)} positions")
        keep = last or len(prompt)
        with self._lock:
            reused = self._common_prefix(prompt[:-keep]) if reuse else 0
            return self._feed(prompt, reused, keep)

    def generate(
        self,
        ids: Iterable[int],
        max_new_tokens: int = 256,
        temperature: float = 0.7,
        top_k: int = 40,
        top_p: float = 0.95,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Yield tokens until a stop id (which is not yielded), `max_new_tokens` or the end of the context.

        `repeat_penalty` divides the positive logits, and multiplies the negative ones, of the context's last 64 tokens.
        """
        require(max_new_tokens >= 0, f"the number of new tokens must be 0 or more, not {max_new_tokens}")
        history = self._prompt(ids)
        sampler = Sampler(temperature, top_k, top_p, repeat_penalty, seed)
        stops = set(self.vocabulary.stop_ids if stop_ids is None else stop_ids)
        room = self.engine.context + 1 - len(history)  # the last token is never fed
        return self._generate(history, min(max_new_tokens, room), sampler, stops)

    def chat(
        self, messages: Sequence[Message], template: Mapping[str, Any] | None = None, **options: Any
    ) -> Iterator[str]:
        """Stream the assistant's reply as text. The options are those of `generate`."""
        ids = self.encode_chat(messages, template)
        return self.vocabulary.stream(self.generate(ids, **options))

    def reply(self, prompt: str, raw: bool = False, **options: Any) -> Iterator[str]:
        """Stream the answer to one message, or the text's continuation if `raw` or there is no chat template."""
        if self.vocabulary.chat_template and not raw:
            return self.chat([{"role": "user", "content": prompt}], **options)
        ids = self.encode(prompt)
        return self.vocabulary.stream(self.generate(ids, **options), after=ids)

    @contextmanager
    def borrowed_cache(self) -> Iterator[None]:
        """For calling the engine directly."""
        with self._lock:
            self._cached = []
            self._last_fed = None
            yield

    def _generate(self, history: list[int], count: int, sampler: Sampler, stops: set[int]) -> Iterator[int]:
        for _ in range(count):
            with self._lock:
                reused = len(history) - 1 if self._last_fed is history else self._common_prefix(history[:-1])
                logits = self._feed(history, reused, 1)
            token = sampler(logits[0], history)
            if token in stops:
                return
            history.append(token)
            yield token

    def _common_prefix(self, ids: list[int]) -> int:
        """How many of these ids are in the cache already."""
        for position, (cached, wanted) in enumerate(zip(self._cached, ids, strict=False)):
            if cached != wanted:
                return position
        return min(len(self._cached), len(ids))

    def _feed(self, history: list[int], position: int, keep: int) -> NDArray[np.float32]:
        self._last_fed = None
        del self._cached[position:]  # first, so that an interrupted step leaves nothing stale
        logits = self.engine.feed(history[position:], position, keep)
        self._cached += history[position:]
        self._last_fed = history
        return logits

    def _in_range(self, ids: Iterable[int]) -> list[int]:
        try:
            checked = [operator.index(token) for token in ids]
        except TypeError as error:
            raise InputError("token ids must be a flat list of integers") from error
        wrong = next((token for token in checked if not 0 <= token < self.engine.vocab), None)
        require(wrong is None, f"token id {wrong} is out of range: the vocabulary has {self.engine.vocab} tokens")
        return checked

    def _prompt(self, ids: Iterable[int]) -> list[int]:
        prompt = self._in_range(ids)
        context = self.engine.context
        require(prompt, "the prompt is empty")
        require(len(prompt) <= context, f"the prompt has {len(prompt)} tokens, but the context holds {context}")
        return prompt
