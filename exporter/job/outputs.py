"""Where an export writes, checked before any work starts."""

import os
import shutil
from itertools import count
from pathlib import Path

from exporter.job.options import DEFAULT_BITS, Options
from runtime_cpu.errors import require
from targets.registry import get_target


def output_paths(options: Options, model_name: str) -> dict[str, Path]:
    """A path for each target. With several targets, `-o` is the folder that holds them."""
    given = None if options.output is None else Path(options.output).expanduser()
    if given and len(options.targets) == 1:
        return {options.targets[0]: given}
    label = f"{options.bits or DEFAULT_BITS}bit"
    if options.planned:
        label = f"{options.size_bytes / 1e6:g}MB" if options.size_bytes else "auto"
    labels = {name: f"ratio{options.removed:g}" if name == "hf" else label for name in options.targets}
    return {name: (given or Path()) / f"{model_name}-{own}{get_target(name).suffix}" for name, own in labels.items()}


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def _check_writable(path: Path) -> None:
    folder = _nearest_folder(path)
    require(folder.is_dir() and os.access(folder, os.W_OK), f"cannot write {path}: {folder} is no writable folder")


def check_report(options: Options, paths: dict[str, Path]) -> None:
    if options.report is None:
        return
    _check_writable(path := Path(options.report).expanduser())
    clash = path.is_dir() or any(path.resolve().is_relative_to(output.resolve()) for output in paths.values())
    require(not clash, f"--report {path} must be a file of its own, outside the model")
    require(
        options.overwrite or not os.path.lexists(path), f"{path} exists; choose another --report, or pass --overwrite"
    )


def check_free(paths: dict[str, Path], overwrite: bool) -> None:
    for name, path in paths.items():
        _check_writable(path)
        if os.path.lexists(path):
            require(
                get_target(name).replaces(path), f"{path} exists and is not an earlier {name} export; choose another -o"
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
    suffix = path.suffix if path.suffix in (".gguf", ".html") else ""
    names = (f"{path.name.removesuffix(suffix)}.{label}{number or ''}{suffix}" for number in count())
    return next(other for other in map(path.with_name, names) if not os.path.lexists(other))
