"""A model's tensors under the names that its family uses, whichever layout the files have."""

import re
from collections.abc import Set
from functools import cached_property
from pathlib import Path
from typing import Protocol

from torch import Tensor

from exporter.models.families.family import Family
from exporter.models.tensor_files import StoredTensor, list_tensors
from runtime_cpu.errors import require


class Weights(Protocol):
    @property
    def names(self) -> Set[str]: ...

    def read(self, name: str) -> Tensor:
        """On the CPU. The caller must not write to it."""


def index_tensors(files: list[Path], family: Family, prefix: str = "") -> dict[str, StoredTensor]:
    """By the family's names, without `prefix`, and without the tensors that the family ignores."""
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        for stored in list_tensors(path):
            name = stored.name.removeprefix(prefix)
            for pattern, replacement in family.renamed:
                name = re.sub(pattern, replacement, name)
            if re.search(family.ignored, name):
                continue
            first = tensors.setdefault(name, stored)
            agree = first is stored or first.read().equal(stored.read())
            require(agree, f"{name} is stored twice with different values, in {first.path} and {path}")
    return tensors


class CheckpointWeights:
    """Those of a whole model. If it is tied, the one matrix that it stores is both its embedding and its head."""

    def __init__(self, files: list[Path], family: Family, tied: bool) -> None:
        self.tensors = index_tensors(files, family)
        self._declared_tied = tied
        self._embedding = f"{family.embedding}.weight"
        self._head = f"{family.head}.weight"
        shared = self.tensors.get(self._embedding) or self.tensors.get(self._head)
        if tied and shared:
            self.tensors.setdefault(self._embedding, shared)
            self.tensors.setdefault(self._head, shared)

    @property
    def names(self) -> Set[str]:
        return self.tensors.keys()

    @cached_property
    def tied(self) -> bool:
        """As in transformers, two stored matrices that differ overrule config.json."""
        return self._declared_tied and self.read(self._embedding).equal(self.read(self._head))

    def read(self, name: str) -> Tensor:
        require(name in self.tensors, f"the checkpoint has no tensor {name}")
        return self.tensors[name].read()
