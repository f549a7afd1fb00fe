"""Run a file of `--target llama.cpp` on llama.cpp itself, with its own tokenizer."""

import codecs
import ctypes
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_cpu.backends.engine import Engine
from runtime_cpu.errors import require
from runtime_cpu.extras import extra
from runtime_cpu.io.manifest import Manifest
from runtime_cpu.native.forks import after_fork
from runtime_cpu.text.provenance import is_trusted, plain
from runtime_cpu.text.tokenizer import to_utf8
from runtime_cpu.text.vocabulary import Vocabulary

BATCH = 512
_llama = extra("llama_cpp", "llama-cpp")
_silence = _llama.llama_log_callback(lambda *_: None)
_SPECIAL = _llama.LLAMA_TOKEN_ATTR_CONTROL | _llama.LLAMA_TOKEN_ATTR_UNKNOWN
_SPACES = " \t\n\v\f\r"


def _free(batch: Any, context: Any, model: Any) -> None:
    _llama.llama_batch_free(batch)
    _llama.llama_free(context)
    _llama.llama_model_free(model)


class LlamaCppEngine(Engine):
    def __init__(self, path: Path, kv_bytes_per_token: int, threads: int, context: int) -> None:
        self.name = f"llama.cpp (llama-cpp-python {_llama.__version__})"
        self.threads = threads
        self.context = context
        self.kv_bytes_per_token = kv_bytes_per_token
        _llama.llama_log_set(_silence, None)
        _llama.llama_backend_init()
        self._model = _llama.llama_model_load_from_file(os.fsencode(path), _llama.llama_model_default_params())
        require(self._model, f"cannot open {path}: llama.cpp refuses it, so it is truncated or damaged")
        settings = _llama.llama_context_default_params()
        settings.n_ctx = context
        settings.n_batch = BATCH
        settings.n_threads = threads
        settings.n_threads_batch = threads
        self._context = _llama.llama_init_from_model(self._model, settings)
        require(self._context, f"llama.cpp cannot make a context of {context} tokens")
        self._batch = _llama.llama_batch_init(BATCH, 0, 1)
        self._finalizer = weakref.finalize(self, _free, self._batch, self._context, self._model)
        self.vocab_handle = _llama.llama_model_get_vocab(self._model)
        self.vocab = _llama.llama_vocab_n_tokens(self.vocab_handle)
        self._is_running = False
        after_fork(self, LlamaCppEngine._check_fork)

    def _check_fork(self) -> None:
        """OpenMP waits forever for the threads that a forked child lacks, and a half-done step cannot be undone."""
        if self.threads > 1 or self._is_running:
            self._finalizer.detach()

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        require(self._finalizer.alive, "llama.cpp cannot run after this fork: use multiprocessing's spawn method")
        logits = np.empty((keep, self.vocab), np.float32)
        first_kept = len(ids) - keep
        self._is_running = True
        try:
            _llama.llama_memory_seq_rm(_llama.llama_get_memory(self._context), 0, position, -1)
            for start in range(0, len(ids), BATCH):
                stop = min(start + BATCH, len(ids))
                out = logits[max(start - first_kept, 0) : max(stop - first_kept, 0)]
                self._run(ids[start:stop], position + start, out)
        finally:
            self._is_running = False
        return logits

    def _run(self, ids: Sequence[int], position: int, out: NDArray[np.float32]) -> None:
        """Run one batch, and write the logits of its last tokens to `out` [tokens, vocab]."""
        batch = self._batch
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index] = token
            batch.pos[index] = position + index
            batch.logits[index] = index >= len(ids) - len(out)
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = 0
        require(_llama.llama_decode(self._context, batch) == 0, "llama.cpp failed to run the model")
        if len(out):
            out[:] = np.ctypeslib.as_array(_llama.llama_get_logits(self._context), out.shape)

    def vocabulary(self, manifest: Manifest) -> Vocabulary:
        template = _llama.llama_model_chat_template(self._model, None)
        return _LlamaCppVocabulary(
            tokenizer_json="",
            stop_ids=tuple(manifest["stop_ids"]),
            chat_template=template.decode() if template else None,
            special_tokens=manifest["special_tokens"],
            engine=self,
        )


@dataclass(frozen=True)
class _LlamaCppVocabulary(Vocabulary):
    engine: LlamaCppEngine = field(kw_only=True)

    @cached_property
    def prefix(self) -> list[int]:
        return self.encode("")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenize(text, add_special_tokens, parse_special=True)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self._piece(token, special=True) for token in ids).decode(errors="replace")

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((self._piece(token, special=False) for token in ids), "utf-8", "replace")

    def _encode_prompt(self, prompt: str) -> list[int]:
        """llama.cpp tokenizes the text between control tokens piece by piece, so this can do the same."""
        text = plain(prompt)
        found = list(self._control_pattern.finditer(text))
        marks = [match for match in found if is_trusted(prompt, *match.span())]
        if len(marks) == len(found):
            return self.encode(text, add_special_tokens=False)
        ids = []
        position = 0
        for mark in marks:
            token = self._controls[mark[0]]
            attributes = self._attributes(token)
            before = text[position : mark.start()]
            if attributes & _llama.LLAMA_TOKEN_ATTR_LSTRIP:
                before = before.rstrip(_SPACES)
            ids += [*self._encode_as_text(before), token]
            position = mark.end()
            while attributes & _llama.LLAMA_TOKEN_ATTR_RSTRIP and position < len(text) and text[position] in _SPACES:
                position += 1
        return ids + self._encode_as_text(text[position:])

    def _encode_as_text(self, text: str) -> list[int]:
        control_ids = set(self._controls.values())
        ids = []
        for token in self._tokenize(text, add_special=False, parse_special=False):
            if token in control_ids:  # llama.cpp always matches the added tokens that are not special
                ids += [self._byte_ids[byte] for byte in self._piece(token, special=True)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _controls(self) -> dict[str, int]:
        """The id of each special token, and of each added token that the template uses as a mark."""
        controls = {}
        for token in range(self.engine.vocab):
            attributes = self._attributes(token)
            if attributes & (_SPECIAL | _llama.LLAMA_TOKEN_ATTR_USER_DEFINED):
                spelling = self.decode([token])
                if spelling and (attributes & _SPECIAL or self._template.uses_as_mark(spelling)):
                    controls[spelling] = token
        return controls

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._controls, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        pieces = (self._piece(token, special=False) for token in range(self.engine.vocab))
        return {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = to_utf8(text)
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # a space can take three byte tokens
        handle = self.engine.vocab_handle
        count = _llama.llama_tokenize(handle, data, len(data), ids, len(ids), add_special, parse_special)
        return ids[:count]

    def _attributes(self, token: int) -> int:
        return _llama.llama_vocab_get_attr(self.engine.vocab_handle, token)

    def _piece(self, token: int, special: bool) -> bytes:
        buffer = ctypes.create_string_buffer(1024)
        size = _llama.llama_token_to_piece(self.engine.vocab_handle, token, buffer, len(buffer), 0, special)
        return buffer.raw[: max(size, 0)]
