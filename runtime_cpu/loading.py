"""Tell which target wrote a path, and describe, verify or open it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from runtime_cpu.backends.kernels import KernelEngine
from runtime_cpu.errors import InputError
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.figures import Figures, gguf_figures
from runtime_cpu.io.gguf_file import read_gguf, verify_gguf
from runtime_cpu.io.hf_folder import hf_figures, is_hf_folder, read_hf_folder, verify_hf_folder
from runtime_cpu.io.llama_cpp_file import is_llama_cpp_file, llama_cpp_figures, read_manifest, verify_llama_cpp_file
from runtime_cpu.io.onnx_folder import MANIFEST_FILE, is_onnx_folder, read_folder, verify_onnx_folder, verify_weights
from runtime_cpu.model import Model, context_length
from runtime_cpu.native.cores import thread_count


@dataclass(frozen=True)
class Reader:
    recognizes: Callable[[Path], bool]
    figures: Callable[[Path], Figures]
    verify: Callable[[Path], str]
    """Reads every byte. It refuses a damaged export, and otherwise says what its checksums gave."""
    open: Callable[[Path, int | None, int | None], Model]
    """Given the threads and the context."""


def open_bundle(bundle: Bundle, threads: int | None = None, context: int | None = None) -> Model:
    context = context_length(context, bundle.decoder.config.max_positions)
    decoder = replace(bundle.decoder, blocks=list(bundle.decoder.blocks))  # lazy blocks are read only once
    return Model(KernelEngine(decoder, thread_count(threads), context), bundle.vocabulary)


def _open_onnx(path: Path, threads: int | None, context: int | None) -> Model:
    from runtime_cpu.backends.onnx import OnnxEngine  # other files start faster without ONNX Runtime

    figures, vocabulary = read_folder(path)
    context = context_length(context, figures["max_context"])
    verify_weights(path)
    return Model(OnnxEngine(path, figures, thread_count(threads), context), vocabulary)


def _open_llama_cpp(path: Path, threads: int | None, context: int | None) -> Model:
    from runtime_cpu.backends.llama_cpp import LlamaCppEngine  # it needs an extra

    manifest = read_manifest(path)
    if context is None:  # llama.cpp chooses LongRoPE's frequencies by the size of the context
        context = manifest["model"].get("long_threshold") or None
    context = context_length(context, manifest["model"]["max_context"])
    engine = LlamaCppEngine(path, manifest["kv_bytes_per_token"], thread_count(threads), context)
    return Model(engine, engine.vocabulary(manifest))


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.is_file())


READERS = {
    "hf": Reader(
        recognizes=is_hf_folder,
        figures=lambda path: hf_figures(read_hf_folder(path, outline=True), _folder_bytes(path)),
        verify=verify_hf_folder,
        open=lambda path, threads, context: open_bundle(read_hf_folder(path), threads, context),
    ),
    "onnx": Reader(
        recognizes=is_onnx_folder,
        figures=lambda path: read_folder(path)[0],
        verify=verify_onnx_folder,
        open=_open_onnx,
    ),
    "llama.cpp": Reader(
        recognizes=is_llama_cpp_file,
        figures=lambda path: llama_cpp_figures(read_manifest(path), path.stat().st_size),
        verify=verify_llama_cpp_file,
        open=_open_llama_cpp,
    ),
    "gguf": Reader(
        recognizes=lambda path: not path.is_dir(),  # its reader says what is wrong with any other file
        figures=lambda path: gguf_figures(read_gguf(path), path.stat().st_size),
        verify=verify_gguf,
        open=lambda path, threads, context: open_bundle(read_gguf(path), threads, context),
    ),
}
"""By the name of the target. The first that recognizes a path reads it."""


def is_export(path: Path) -> bool:
    """As opposed to a checkpoint's folder or a hub id."""
    return path.exists() and any(reader.recognizes(path) for reader in READERS.values())


def target_of(path: Path) -> str:
    for name, reader in READERS.items():
        if reader.recognizes(path):
            return name
    raise InputError(f"{path} has no {MANIFEST_FILE}, so svdllm-export did not write it")


def open_model(path: Path, threads: int | None, context: int | None) -> Model:
    return READERS[target_of(path)].open(path, threads, context)


def read_figures(path: Path) -> Figures:
    """Without reading the weights."""
    return READERS[target_of(path)].figures(path)


def inspect(path: Path) -> Figures:
    """The figures of an export that passes its checksums."""
    reader = READERS[target_of(path)]
    checksums = reader.verify(path)
    figures = reader.figures(path)
    figures["checksums"] = checksums
    return figures
