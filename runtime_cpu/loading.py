"""Open an exported model on the engine that runs it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.errors import require
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import gguf_figures
from runtime_cpu.io.gguf_file import read_gguf
from runtime_cpu.io.hf_folder import hf_figures, is_hf_folder, read_hf_folder
from runtime_cpu.io.llama_cpp_file import is_llama_cpp_file, llama_cpp_figures, read_manifest
from runtime_cpu.io.onnx_folder import MANIFEST_FILE, read_folder
from runtime_cpu.model import Model, context_length
from runtime_cpu.native.cores import thread_count


def is_export(path: Path) -> bool:
    """As opposed to a checkpoint's folder or a hub id."""
    return path.is_file() or (path / MANIFEST_FILE).is_file() or is_hf_folder(path)


def target_of(path: Path) -> str:
    """The `--target` whose reader is to open the path."""
    if not path.is_dir():
        return "llama.cpp" if is_llama_cpp_file(path) else "gguf"
    require(is_export(path), f"{path} has no {MANIFEST_FILE}, so svdllm-export did not write it")
    return "hf" if is_hf_folder(path) else "onnx"


def open_bundle(bundle: Bundle, threads: int | None = None, context: int | None = None) -> Model:
    context = context_length(context, bundle.decoder.config.max_positions)
    decoder = replace(bundle.decoder, blocks=list(bundle.decoder.blocks))  # lazy blocks are read only once
    return Model(KernelEngine(decoder, thread_count(threads), context), bundle.vocabulary)


def open_model(path: Path, threads: int | None, context: int | None) -> Model:
    match target_of(path):
        case "onnx":
            figures, vocabulary = read_folder(path)
            from runtime_cpu.backends.onnx import OnnxEngine  # GGUF files start faster without ONNX Runtime

            context = context_length(context, figures["max_context"])
            return Model(OnnxEngine(path, figures, thread_count(threads), context), vocabulary)
        case "llama.cpp":
            from runtime_cpu.backends.llama_cpp import LlamaCppEngine

            model = (manifest := read_manifest(path))["model"]
            # llama.cpp chooses LongRoPE's frequencies by the size of the context.
            context = context_length(context or model["long_threshold"] or None, model["max_context"])
            engine = LlamaCppEngine(path, manifest["kv_bytes_per_token"], thread_count(threads), context)
            return Model(engine, engine.vocabulary(manifest))
        case "hf":
            return open_bundle(read_hf_folder(path), threads, context)
    return open_bundle(read_gguf(path), threads, context)


def inspect(path: Path) -> dict[str, Any]:
    match target_of(path):
        case "onnx":
            return read_folder(path)[0]
        case "llama.cpp":
            return llama_cpp_figures(read_manifest(path), path.stat().st_size)
        case "hf":
            return hf_figures(read_hf_folder(path, outline=True), sum(file.stat().st_size for file in path.iterdir()))
    return gguf_figures(read_gguf(path), path.stat().st_size)
