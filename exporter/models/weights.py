"""A checkpoint's tensors, read one at a time from safetensors or PyTorch files."""

import re
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor

from exporter.job.reading import read_json, reading
from exporter.models.families import Family
from runtime_cpu.errors import InputError, require

_PLAIN = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def weight_files(whole: Path) -> list[Path]:
    """The file itself, or the shards that its index lists, or none."""
    index = whole.with_name(f"{whole.name}.index.json")
    if whole.is_file() or not index.is_file():
        return [whole] * whole.is_file()
    with reading(str(index)):
        return sorted({whole.parent / name for name in read_json(index)["weight_map"].values()})


def _open(path: Path) -> dict[str, Tensor]:
    """Mapped, so that only what is used is read. The weights-only loader builds tensors and nothing else."""
    with reading(str(path)):
        if path.suffix == ".safetensors":
            return load_file(path)
        try:
            return dict(torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path)))
        except torch.serialization.pickle.UnpicklingError as error:
            raise InputError(f"{path} is damaged or holds more than tensors, and objects are never loaded") from error


class Weights:
    def __init__(self, files: list[Path], family: Family, prefix: str = "") -> None:
        self.files, self.family = files, family
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            for stored in _open(path):
                name = stored.removeprefix(prefix)
                for pattern, replacement in family.renamed:
                    name = re.sub(pattern, replacement, name)
                if not re.search(family.ignored, name):
                    self._places[name] = path, stored
        self.names = set(self._places)

    def read(self, name: str) -> Tensor:
        """On the CPU, in its stored type."""
        require(name in self._places, f"the checkpoint has no tensor {name}")
        path, stored = self._places[name]
        tensor = _open(path)[stored].detach()
        require(tensor.dtype in _PLAIN, f"{name} is stored as {tensor.dtype}; quantized checkpoints are not supported")
        require(all(map(torch.isfinite, tensor.aminmax())), f"{name} holds values that are not finite")
        return tensor
