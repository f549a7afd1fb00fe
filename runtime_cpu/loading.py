"""Open an exported model on the engine that runs it."""

from pathlib import Path

from runtime_cpu.cores import thread_count
from runtime_cpu.description import Bundle
from runtime_cpu.engine import KernelEngine
from runtime_cpu.gguf_file import read_gguf
from runtime_cpu.model import Model, context_length


def open_bundle(bundle: Bundle, threads: int | None = None, context: int | None = None) -> Model:
    context = context_length(context, bundle.decoder.config.max_positions)
    return Model(KernelEngine(bundle.decoder, thread_count(threads), context), bundle.vocabulary)


def open_model(path: Path, threads: int | None, context: int | None) -> Model:
    return open_bundle(read_gguf(path), threads, context)
