"""Where an export writes, checked before any work starts."""

import os
import shutil
from itertools import count
from pathlib import Path

from exporter.options import DEFAULT_BITS, Options
from runtime_cpu.errors import require
from targets.registry import TARGETS


def output_paths(options: Options, model_name: str) -> dict[str, Path]:
    """A path for each target. With several targets, `-o` is the folder that holds them."""
    given = None if options.output is None else Path(options.output).expanduser()
    if given and len(options.targets) == 1:
        return {options.targets[0]: given}
    label = f"{options.bits or DEFAULT_BITS}bit"
    if options.planned:
        label = f"{options.size_bytes / 1e6:g}MB" if options.size_bytes else "auto"
    return {name: (given or Path()) / f"{model_name}-{label}{TARGETS[name].suffix}" for name in options.targets}


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def check_free(paths: dict[str, Path], overwrite: bool) -> None:
    for name, path in paths.items():
        folder = _nearest_folder(path)
        require(folder.is_dir() and os.access(folder, os.W_OK), f"cannot write {path}: {folder} is no writable folder")
        if os.path.lexists(path):
            require(
                TARGETS[name].replaces(path), f"{path} exists and is not an earlier {name} export; choose another -o"
            )
            require(overwrite, f"{path} exists; choose another -o, or pass --overwrite")


def check_space(path: Path, needed: int, purpose: str) -> None:
    folder = _nearest_folder(path)
    free = shutil.disk_usage(folder).free
    require(
        free >= needed, f"no space in {folder}: {purpose} takes {needed / 1e6:.1f} MB, and {free / 1e6:.1f} are free"
    )


def set_aside(path: Path, label: str) -> Path:
    """An unused name beside `path`, for a result that must not go there."""
    suffix = ".gguf" if path.suffix == ".gguf" else ""
    names = (f"{path.name.removesuffix(suffix)}.{label}{number or ''}{suffix}" for number in count())
    return next(other for other in map(path.with_name, names) if not os.path.lexists(other))
