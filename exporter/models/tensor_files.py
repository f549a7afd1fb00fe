"""Tensors in safetensors or PyTorch files, mapped and read one at a time. No object is ever unpickled."""

from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from exporter.job.reading import read_json, reading
from runtime_cpu.errors import InputError, require

_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MAX_IN_MATRIX = 2.0**24
"""Far above any trained weight, and far below what a flipped exponent bit makes of one."""
_MAX_IN_VECTOR = torch.finfo(torch.float16).max
"""Norms and biases are stored in float16, with no scale."""
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """On the CPU, in its stored type."""
        with reading(f"{self.name} in {self.path}"):
            if self.path.suffix == ".safetensors":
                with safe_open(self.path, "pt") as file:
                    tensor = file.get_tensor(self.name)
            else:
                tensor = _load_pytorch_file(self.path)[self.name].detach()
            self._check(tensor)
        return tensor

    def _check(self, tensor: Tensor) -> None:
        quantized = f"{self.name} is stored as {tensor.dtype}; quantized checkpoints are not supported"
        require(tensor.dtype in _FLOAT_TYPES, quantized)
        damaged = f"{self.path} is damaged: {self.name}"
        require(tensor.numel() and not tensor.is_meta, f"{damaged} holds no values")
        largest = torch.stack(tensor.aminmax()).abs().max()
        require(largest.isfinite(), f"{damaged} holds values that are not finite")
        limit = _MAX_IN_MATRIX if tensor.ndim > 1 else _MAX_IN_VECTOR
        require(float(largest) <= limit, f"{damaged} holds a value of size {largest:.3g}, which would overflow")


def files_or_shards(path: Path) -> list[Path]:
    """The file itself, or else the shards that its index lists, or else nothing."""
    if path.is_file():
        return [path]
    index = path.with_name(f"{path.name}.index.json")
    if not index.is_file():
        return []
    with reading(str(index)):
        shards = sorted({Path(name) for name in read_json(index)["weight_map"].values()})
    for shard in shards:
        require(not shard.is_absolute() and ".." not in shard.parts, f"{index} lists {shard}, outside its folder")
    return [path.parent / shard for shard in shards]


def list_tensors(path: Path) -> list[StoredTensor]:
    with reading(str(path)):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = file.keys()
                return [StoredTensor(path, name, tuple(file.get_slice(name).get_shape())) for name in names]
        return [StoredTensor(path, name, tuple(tensor.shape)) for name, tensor in _load_pytorch_file(path).items()]


def _load_pytorch_file(path: Path) -> dict[str, Tensor]:
    if not is_zipfile(path):
        with path.open("rb") as file:
            require(_LEGACY_MAGIC in file.read(32), f"{path} is damaged or is not a PyTorch file")
        raise InputError(
            f"{path} is in the format from before PyTorch 1.6, which cannot be loaded safely. If you trust the file, "
            "convert it in Python: torch.save(torch.load(FILE, 'cpu', weights_only=False), FILE)"
        )
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError as error:
        raise InputError(f"{path} is damaged or holds more than tensors, and objects are never loaded") from error
    require(isinstance(tensors, dict), f"{path} holds a {type(tensors).__name__}, not tensors by name")
    for name, tensor in tensors.items():
        require(isinstance(name, str) and isinstance(tensor, Tensor), f"{path} is damaged: {name} is no named tensor")
    return tensors
