"""Open an exported model on the engine that runs it."""

from pathlib import Path
from typing import Any

from runtime_cpu.cores import thread_count
from runtime_cpu.description import Bundle
from runtime_cpu.engine import KernelEngine
from runtime_cpu.figures import gguf_figures
from runtime_cpu.gguf_file import read_gguf
from runtime_cpu.model import Model, context_length
from runtime_cpu.onnx_folder import read_folder


def open_bundle(bundle: Bundle, threads: int | None = None, context: int | None = None) -> Model:
    context = context_length(context, bundle.decoder.config.max_positions)
    return Model(KernelEngine(bundle.decoder, thread_count(threads), context), bundle.vocabulary)


def open_model(path: Path, threads: int | None, context: int | None) -> Model:
    if not path.is_dir():
        return open_bundle(read_gguf(path), threads, context)
    figures, vocabulary = read_folder(path)
    from runtime_cpu.onnx_engine import OnnxEngine  # GGUF files start faster without ONNX Runtime

    context = context_length(context, figures["max_context"])
    return Model(OnnxEngine(path, figures, thread_count(threads), context), vocabulary)


def inspect(path: Path) -> dict[str, Any]:
    return read_folder(path)[0] if path.is_dir() else gguf_figures(read_gguf(path), path.stat().st_size)
