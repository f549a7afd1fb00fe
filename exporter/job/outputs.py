"""Where an export writes. It replaces only its own earlier outputs, and none that it reads."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from itertools import count
from pathlib import Path

from exporter.job.options import DEFAULT_BITS, Options
from runtime_cpu.errors import InputError, require
from runtime_cpu.io.files import user_path
from targets.registry import get_target

_HUB_CACHE_FOLDERS = ("models--", "datasets--")
_LARGEST_REPORT = 1 << 26  # bytes
_LONGEST_STEM = 200  # bytes, which leaves room for a label within a name's 255


def output_paths(options: Options, model_name: str) -> dict[str, Path]:
    """A path for each target. With several targets, `-o` is the folder that holds them."""
    given = user_path("." if options.output is None else options.output)
    if options.output is not None and len(options.targets) == 1:
        paths = {options.targets[0]: given}
    else:
        paths = {name: given / _default_name(options, model_name, name) for name in options.targets}
    for path in paths.values():
        _check_name(path, "-o")
    return paths


def _default_name(options: Options, model_name: str, target_name: str) -> str:
    target = get_target(target_name)
    if not target.capabilities.quantizes:
        label = f"ratio{options.removed:g}"
    elif not options.planned:
        label = f"{options.bits or DEFAULT_BITS:g}bit"
    elif options.size_bytes:
        label = f"{options.size_bytes / 1e6:g}MB"
    else:
        label = "auto"
    return f"{model_name}-{label}{target.suffix}"


def _check_name(path: Path, option: str) -> None:
    require(path.name not in ("", ".."), f"{option} {path} has no name of its own; give one, as in {path / 'model'}")
    try:
        os.fsencode(path).decode("utf-8")
    except UnicodeDecodeError:  # safetensors and ONNX Runtime open no other paths
        raise InputError(f"the path {str(path)!r} is not UTF-8; choose another {option}") from None


def check_outputs(
    paths: dict[str, Path], report: Path | None, overwrite: bool, inputs: Sequence[Path], size: int
) -> None:
    """Refuse, before any work, outputs that could not be written or would replace what must stay.

    `inputs` are the files and folders that the export reads, and `size` is the bytes of all outputs.
    """
    for name, path in paths.items():
        _check_output(path, "-o", f"{name} export", get_target(name).replaces, overwrite, inputs)
    if report is not None:
        _check_name(report, "--report")
        overlaps = any(_within(report, path) or _within(path, report) for path in paths.values())
        require(not overlaps, f"--report {report} must be a file of its own, outside the model")
        _check_output(report, "--report", "report", is_report, overwrite, inputs)
    check_space(next(iter(paths.values())), size, "the output")


def _check_output(
    path: Path, option: str, kind: str, is_ours: Callable[[Path], bool], overwrite: bool, inputs: Sequence[Path]
) -> None:
    check_writable(path)
    if not os.path.lexists(path):
        return
    advice = f"choose another {option}"
    for source in _with_links(inputs):
        require(not _holds(path, source), f"replacing {path} would destroy the input {source}; {advice}")
    require(not path.is_symlink(), f"{path} is a symbolic link; {advice}")
    in_cache = any(folder.name.startswith(_HUB_CACHE_FOLDERS) for folder in _real(path).parents)
    require(not in_cache, f"{path} belongs to the Hugging Face cache; {advice}")
    require(is_ours(path), f"{path} exists and is not an earlier {kind}, or has been changed since; {advice}")
    require(not _within(Path.cwd(), path), f"{path} is the current folder, which cannot be replaced; {advice}")
    require(overwrite, f"{path} exists; {advice}, or pass --overwrite")


def lying_in(folders: Sequence[Path], paths: Sequence[Path]) -> list[Path]:
    """Those of the paths that exist inside one of the folders. All that a folder of data holds is an input."""
    return [path for path in paths if any(_holds(folder, path) for folder in folders)]


def may_write(path: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> bool:
    """Asked again at the end of an export, since anything may have appeared meanwhile."""
    if not os.path.lexists(path):
        return True
    return overwrite and not path.is_symlink() and is_ours(path)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _within(inner: Path, outer: Path) -> bool:
    return _real(inner).is_relative_to(_real(outer))


def _holds(output: Path, source: Path) -> bool:
    """Whether `source` is `output` or lies in it. Inodes see through hard links, mounts and case-blind names."""
    if not (output.exists() and source.exists()):
        return False
    return any(map(output.samefile, (source, *_real(source).parents)))


def _with_links(inputs: Sequence[Path]) -> list[Path]:
    """A folder's links lead to files that are read although they lie elsewhere."""
    links = [entry for source in inputs for entry in source.glob("*") if entry.is_symlink()]
    return [*inputs, *links]


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if os.path.lexists(parent))


def check_writable(path: Path) -> None:
    """That a finished draft can be renamed to `path`."""
    folder = _nearest_folder(path)
    writable = folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)
    require(writable, f"cannot write {path}: {folder} is no writable folder")
    longest = os.pathconf(folder, "PC_NAME_MAX")
    fits = all(len(os.fsencode(part)) <= longest for part in path.parts)
    require(fits, f"cannot write {path}: a name may have at most {longest} bytes")
    if path.is_dir():
        require(not os.path.ismount(path), f"cannot replace {path}, which is a mount point; name a folder inside it")
        require(os.access(path, os.W_OK), f"cannot replace {path}, which is read-only")


def check_space(path: Path, needed: int, purpose: str) -> None:
    folder = _nearest_folder(path)
    free = shutil.disk_usage(folder).free
    shortage = f"{purpose} takes {needed / 1e6:.1f} MB, and {free / 1e6:.1f} are free"
    require(free >= needed, f"no space in {folder}: {shortage}")


def shortened(name: str) -> str:
    """Short enough to take a label, and cut between characters."""
    return os.fsencode(name)[:_LONGEST_STEM].decode("utf-8", "ignore")


def set_aside(path: Path, label: str, reserved: Collection[Path] = ()) -> Path:
    """An unused name beside `path`, for a result that must not go there. `reserved` names are about to be used."""
    suffix = path.suffix if path.suffix in (".gguf", ".html") else ""
    stem = shortened(path.name.removesuffix(suffix))
    taken = {_real(other) for other in reserved}
    candidates = (path.with_name(f"{stem}.{label}{number or ''}{suffix}") for number in count())
    return next(other for other in candidates if not os.path.lexists(other) and _real(other) not in taken)


def report_bytes(page: str) -> bytes:
    """The page and then its checksum, by which `is_report` knows it."""
    body = page.encode("utf-8", "replace")
    return body + b"\n" + _checksum_line(body)


def is_report(path: Path) -> bool:
    """Whether this is a page of `--report`, exactly as it was written."""
    if not path.is_file() or path.stat().st_size > _LARGEST_REPORT:
        return False
    body, _, last_line = path.read_bytes().rpartition(b"\n")
    return last_line == _checksum_line(body)


def _checksum_line(body: bytes) -> bytes:
    return f"<!-- svdllm-export report, SHA-256 {hashlib.sha256(body).hexdigest()} -->".encode()
