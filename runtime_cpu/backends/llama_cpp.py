"""Run a file of `--target llama.cpp` on llama.cpp itself, with its own tokenizer."""

import codecs
import ctypes
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.errors import InputError, require
from runtime_cpu.extras import extra
from runtime_cpu.text.vocabulary import Vocabulary

BATCH = 512
_llama = extra("llama_cpp", "llama-cpp")
_silence = _llama.llama_log_callback(lambda *_: None)


def _free(batch: Any, context: Any, model: Any) -> None:
    _llama.llama_batch_free(batch)
    _llama.llama_free(context)
    _llama.llama_model_free(model)


class LlamaCppEngine:
    def __init__(self, path: Path, kv_bytes_per_token: int, threads: int, context: int) -> None:
        _llama.llama_log_set(_silence, None)
        _llama.llama_backend_init()
        self._model = _llama.llama_model_load_from_file(os.fsencode(path), _llama.llama_model_default_params())
        require(self._model, f"cannot open {path}: llama.cpp refuses it, so it is truncated or damaged")
        settings = _llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_threads, settings.n_threads_batch = (
            context,
            BATCH,
            threads,
            threads,
        )
        self._context = _llama.llama_init_from_model(self._model, settings)
        require(self._context, f"llama.cpp cannot make a context of {context} tokens")
        self._batch, self.tokens = _llama.llama_batch_init(BATCH, 0, 1), _llama.llama_model_get_vocab(self._model)
        weakref.finalize(self, _free, self._batch, self._context, self._model)
        self.name, self.vocab = (
            f"llama.cpp (llama-cpp-python {_llama.__version__})",
            _llama.llama_vocab_n_tokens(self.tokens),
        )
        self.threads, self.context, self.kv_bytes_per_token = threads, context, kv_bytes_per_token

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        batch, logits, first = self._batch, np.empty((keep, self.vocab), np.float32), len(ids) - keep
        _llama.llama_memory_seq_rm(_llama.llama_get_memory(self._context), 0, position, -1)
        for start in range(0, len(ids), BATCH):
            batch.n_tokens = count = min(BATCH, len(ids) - start)
            for at in range(count):
                batch.token[at], batch.pos[at], batch.logits[at] = (
                    ids[start + at],
                    position + start + at,
                    start + at >= first,
                )
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            require(_llama.llama_decode(self._context, batch) == 0, "llama.cpp failed to run the model")
            if len(rows := logits[max(start - first, 0) : max(start + count - first, 0)]):
                rows[:] = np.ctypeslib.as_array(_llama.llama_get_logits(self._context), rows.shape)
        return logits

    def vocabulary(self, manifest: dict[str, Any]) -> Vocabulary:
        template = _llama.llama_model_chat_template(self._model, None)
        stops, special = tuple(manifest["stop_ids"]), manifest["special_tokens"]
        return _StockVocabulary("", stops, template.decode() if template else None, special, self)


@dataclass(frozen=True)
class _StockVocabulary(Vocabulary):
    engine: Any = None

    @cached_property
    def prefix(self) -> list[int]:
        return self.encode("")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            data = text.encode()
        except UnicodeError as error:
            raise InputError("the text is not valid Unicode") from error
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        return ids[
            : _llama.llama_tokenize(self.engine.tokens, data, len(data), ids, len(ids), add_special_tokens, True)
        ]

    def _piece(self, token: int, special: bool) -> bytes:
        buffer = ctypes.create_string_buffer(1024)
        size = _llama.llama_token_to_piece(self.engine.tokens, token, buffer, len(buffer), 0, special)
        return buffer.raw[: max(size, 0)]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._piece(token, True) for token in ids).decode(errors="replace")

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((self._piece(token, False) for token in ids), "utf-8", "replace")
