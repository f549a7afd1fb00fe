"""Keep a batch busy writing documents until there are enough, and pack them into windows."""

import random
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from exporter.data.calibration import WINDOW
from exporter.data.self_written.documents import Author, Document, Kind
from exporter.data.self_written.generation import Batch, Model
from exporter.data.self_written.languages import known_languages
from exporter.data.self_written.repetition import DuplicateFilter
from exporter.job import cluster, memory
from exporter.job.devices import seeded
from exporter.job.progress import track
from runtime_cpu.ir.decoder import Decoder
from runtime_cpu.text.vocabulary import Vocabulary

_CACHE_SHARE = 0.25  # of the memory budget
_MAX_CPU_ROWS = 128  # matrix products gain no speed from more
_MAX_GPU_ROWS = 1024
_MIN_ROWS = 16
_LONGEST_CONTEXT = 320  # reading the KV cache is a large part of a step
_TYPICAL_DOCUMENT = 200  # tokens
_LEAST_CHARGE = 32  # tokens, so that a kind at which the model fails still yields its turn
_MAX_DISCARDED_SHARE = 0.5  # a model that can only repeat itself must still finish


class _Writer:
    """Collects documents of each kind in proportion to its share."""

    def __init__(self, model: Model, vocabulary: Vocabulary, tokens: int, chooser: random.Random) -> None:
        self.documents: list[Sequence[int]] = []
        self._model = model
        self._vocabulary = vocabulary
        self._wanted = tokens
        self._generator = seeded(chooser.getrandbits(63))
        self._author = Author(vocabulary, known_languages(model, vocabulary), model.length, chooser)
        self._kinds = self._author.kinds()
        self._charged = dict.fromkeys(self._kinds, 0)
        self._duplicates = DuplicateFilter(tokens)
        self._kept = 0
        self._discarded = 0

    def write(self) -> Iterator[int]:
        """Yields about how many tokens there are, after each step."""
        while self._kept < self._wanted:
            yield from self._run_batch()

    def _run_batch(self) -> Iterator[int]:
        """Every row works to the last step, at which all are cut short. Duplicates may then leave too few tokens."""
        rows = self._row_count()
        batch = Batch(self._model, self._vocabulary, self._generator, self._author.chat_start())
        kinds = sorted((self._next_kind() for _ in range(rows)), key=self._kinds.index)
        running = [(kind, kind.write()) for kind in kinds]
        for row, (_, script) in enumerate(running):
            batch.submit(row, next(script))

        while (tokens := self._kept + batch.unfinished_tokens()) < self._wanted:
            yield tokens
            for row in batch.step():
                kind, script = running[row]
                try:
                    request = script.send(batch.reply(row))
                except StopIteration as end:
                    self._collect(kind, end.value)
                    kind = self._next_kind(after=kind)
                    script = kind.write()
                    running[row] = kind, script
                    request = next(script)
                batch.submit(row, request)

        for row, (kind, script) in enumerate(running):
            self._collect(kind, _cut_short(script, batch.reply(row)))

    def _row_count(self) -> int:
        """As many as have room for their KV caches, but few enough that each has time for a long document."""
        room = _CACHE_SHARE * memory.budget() / self._model.cache_bytes_per_row()
        useful = max(_MIN_ROWS, (self._wanted - self._kept) // self._model.length)
        most = _MAX_CPU_ROWS if torch.get_default_device().type == "cpu" else _MAX_GPU_ROWS
        return max(1, int(min(room, useful, most)))

    def _next_kind(self, after: Kind | None = None) -> Kind:
        """The one furthest behind its share. An unfinished document counts as a typical one.

        A row keeps its kind while that is not ahead, so that short contexts stay among short ones.
        """
        progress = {kind: (charge + _TYPICAL_DOCUMENT / 2) / kind.share for kind, charge in self._charged.items()}
        average = (sum(self._charged.values()) + _TYPICAL_DOCUMENT) / sum(kind.share for kind in self._kinds)
        kind = after if after and progress[after] <= average else min(progress, key=progress.__getitem__)
        self._charged[kind] += _TYPICAL_DOCUMENT
        return kind

    def _collect(self, kind: Kind, ids: list[int]) -> None:
        ids = self._model.known(ids)
        self._charged[kind] += max(len(ids), _LEAST_CHARGE) - _TYPICAL_DOCUMENT
        if not self._duplicates.admit(ids) and self._discarded < _MAX_DISCARDED_SHARE * self._wanted:
            self._discarded += len(ids)
        elif ids:
            self.documents.append(array("i", ids))
            self._kept += len(ids)


def _cut_short(script: Document, reply: list[int]) -> list[int]:
    try:
        script.send(reply)
        while True:
            script.send([])
    except StopIteration as end:
        return end.value


def pack(documents: Sequence[Sequence[int]], count: int, length: int) -> Iterator[list[int]]:
    """Each window starts where a document does, as a prompt would. What overflowed the last one comes second."""
    remaining = iter(documents)
    overflow: list[int] = []
    for _ in range(count):
        window = [*next(remaining, ()), *overflow] if len(overflow) < length else overflow
        while len(window) < length:
            window += next(remaining)
        overflow = window[length:]
        yield window[:length]


def write_windows(original: Decoder, vocabulary: Vocabulary, count: int, seed: int) -> Tensor:
    """Token ids [count, length]. This is the one stage that needs the whole original in memory."""
    length = min(WINDOW, original.config.max_positions)
    own_windows = range(cluster.rank(), count, cluster.world())
    chooser = random.Random(f"{seed} {cluster.rank()}")
    model = Model(original, min(length, _LONGEST_CONTEXT))
    writer = _Writer(model, vocabulary, len(own_windows) * length, chooser)

    progress = writer.write()
    for done in track(range(1, len(own_windows) + 1), "Writing calibration text"):
        for tokens in progress:
            if tokens >= done * length and done < len(own_windows):
                break

    chooser.shuffle(writer.documents)
    windows = torch.zeros(count, length, dtype=torch.long)
    for index, window in zip(own_windows, pack(writer.documents, len(own_windows), length), strict=True):
        windows[index] = torch.tensor(window)
    return cluster.total(windows)
