"""Open an exported model on the engine that runs it."""

from pathlib import Path
from typing import Any

from runtime_cpu.cores import thread_count
from runtime_cpu.description import Bundle
from runtime_cpu.engine import KernelEngine
from runtime_cpu.figures import gguf_figures
from runtime_cpu.gguf_file import read_gguf
from runtime_cpu.hf_folder import hf_figures, is_hf_folder, read_hf_folder
from runtime_cpu.model import Model, context_length
from runtime_cpu.onnx_folder import read_folder
from runtime_cpu.stock_file import stock_figures, stock_manifest


def open_bundle(bundle: Bundle, threads: int | None = None, context: int | None = None) -> Model:
    context = context_length(context, bundle.decoder.config.max_positions)
    return Model(KernelEngine(bundle.decoder, thread_count(threads), context), bundle.vocabulary)


def open_model(path: Path, threads: int | None, context: int | None) -> Model:
    if is_hf_folder(path):
        return open_bundle(read_hf_folder(path), threads, context)
    if path.is_dir():
        figures, vocabulary = read_folder(path)
        from runtime_cpu.onnx_engine import OnnxEngine  # GGUF files start faster without ONNX Runtime

        context = context_length(context, figures["max_context"])
        return Model(OnnxEngine(path, figures, thread_count(threads), context), vocabulary)
    if manifest := stock_manifest(path):
        from runtime_cpu.stock_engine import StockEngine

        model = manifest["model"]  # llama.cpp chooses LongRoPE's frequencies by the size of the context
        context = context_length(context or model["long_threshold"] or None, model["max_context"])
        engine = StockEngine(path, manifest["kv_bytes_per_token"], thread_count(threads), context)
        return Model(engine, engine.vocabulary(manifest))
    return open_bundle(read_gguf(path), threads, context)


def inspect(path: Path) -> dict[str, Any]:
    if is_hf_folder(path):
        return hf_figures(read_hf_folder(path), sum(file.stat().st_size for file in path.iterdir()))
    if path.is_dir():
        return read_folder(path)[0]
    if manifest := stock_manifest(path):
        return stock_figures(manifest, path.stat().st_size)
    return gguf_figures(read_gguf(path), path.stat().st_size)
