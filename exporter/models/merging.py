"""Merge an adapter into its base's tensors as they are read, so that they compute what PEFT's unmerged model does."""

from dataclasses import replace

import torch
from torch import Tensor

from exporter.models.adapter import Adapter, ModuleChanges
from exporter.models.architecture import Architecture
from exporter.models.tensor_files import StoredTensor
from exporter.models.weights import CheckpointWeights
from runtime_cpu.errors import InputError, require

_MISFIT = "the adapter does not fit its base model (--base names another)"


class MergedWeights:
    def __init__(self, base: CheckpointWeights, adapter: Adapter, architecture: Architecture) -> None:
        """`architecture` is that of the merged model."""
        self._base = base
        self._family = architecture.family
        self._vocab = architecture.exact.vocab
        self._modules = dict(adapter.modules)
        if self._family.embedding in self._modules or self._family.head in self._modules:
            self._follow_ties(adapter)

        self.names = set(base.names)
        for module, changes in self._modules.items():
            self._check_shapes(module, changes)
            if changes.bias or changes.lora_bias:
                self.names.add(f"{module}.bias")
        for module in self._family.block_modules(architecture.blocks, self._family.linears):
            missing = adapter.settings.surely_targets(module) and not adapter.changes(module).lora_a
            require(not missing, f"{_MISFIT}: it targets {module} but holds no tensors for it")

    def read(self, name: str) -> Tensor:
        module, _, kind = name.rpartition(".")
        changes = self._modules.get(module) or ModuleChanges()
        return self._weight(module, changes) if kind == "weight" else self._bias(module, changes)

    def _follow_ties(self, adapter: Adapter) -> None:
        """A tied embedding and head share the base's weight and any trained rows, but no trained copy and no LoRA."""
        if not self._base.tied:
            return
        embedding = replace(adapter.changes(self._family.embedding))
        head = replace(adapter.changes(self._family.head))
        shared = embedding.base_weight or head.base_weight
        embedding.base_weight = shared
        head.base_weight = head.base_weight or shared
        if adapter.settings.ensure_weight_tying:
            head.weight = head.weight or embedding.weight
        if embedding.token_rows and not head.token_rows:
            require(
                not (head.weight or head.lora_a),
                f"trainable_token_indices on a tied embedding is not supported beside a trained {self._family.head}",
            )
            head.token_rows = embedding.token_rows
            head.token_ids = embedding.token_ids
        self._modules[self._family.embedding] = embedding
        self._modules[self._family.head] = head

    def _has_a_row_per_token(self, module: str) -> bool:
        return module in (self._family.embedding, self._family.head)

    def _is_lookup(self, module: str) -> bool:
        """Whether its weight is [inputs, outputs], the transpose of a linear layer's."""
        return module in (self._family.embedding, self._family.positions)

    def _check_shapes(self, module: str, changes: ModuleChanges) -> None:
        def expect(stored: StoredTensor | None, *shape: int) -> None:
            if stored and stored.shape != shape:
                raise InputError(f"{_MISFIT}: {stored.name} is {list(stored.shape)}, not {list(shape)}")

        require(f"{module}.weight" in self._base.names, f"{_MISFIT}: the base has no module {module}")
        shape = self._base.tensors[f"{module}.weight"].shape
        if self._has_a_row_per_token(module):
            shape = (self._vocab, *shape[1:])
        expect(changes.weight, *shape)
        expect(changes.base_weight, *shape)
        expect(changes.bias, *shape[:1])
        expect(changes.token_rows, len(changes.token_ids), *shape[1:])
        if changes.token_ids:
            require(max(changes.token_ids) < shape[0], f"{_MISFIT}: {module} has no row {max(changes.token_ids)}")
        if changes.lora_a:
            require(len(shape) == 2, f"{_MISFIT}: {module} is not a matrix")
            outputs, inputs = shape[::-1] if self._is_lookup(module) else shape
            rank = changes.lora_a.shape[0]
            expect(changes.lora_a, rank, inputs)
            expect(changes.lora_b, outputs, rank)
            expect(changes.lora_bias, outputs)
            expect(changes.magnitude, outputs)

    def _weight(self, module: str, changes: ModuleChanges) -> Tensor:
        saved = changes.weight or changes.base_weight
        weight = saved.read() if saved else self._base_weight(module, changes)
        if changes.token_rows:
            weight = weight.float().index_copy(0, torch.tensor(changes.token_ids), changes.token_rows.read().float())
        if not (changes.lora_a and changes.lora_b):
            return weight

        # W + scale · B A
        lookup = self._is_lookup(module)
        left = changes.lora_b.read().float()
        right = changes.lora_a.read().float()
        if lookup:  # in the head's memory layout, so that a tied pair rounds alike and stays tied
            left, right = right.T.contiguous(), left.T.contiguous()
        weight = weight.float().addmm(left, right, alpha=changes.scale)
        if changes.magnitude:  # DoRA sets the length of each output's weights
            inputs = 0 if lookup else 1
            weight *= (changes.magnitude.read() / weight.norm(dim=inputs)).unsqueeze(inputs)
        require(weight.isfinite().all(), f"merging the adapter into {module} gives values that are not finite")
        return weight

    def _base_weight(self, module: str, changes: ModuleChanges) -> Tensor:
        """Cut or grown to the adapter's vocabulary. New rows began at random, so the adapter must replace them all."""
        weight = self._base.read(f"{module}.weight")
        if not self._has_a_row_per_token(module):
            return weight
        new_tokens = range(len(weight), self._vocab)
        if not new_tokens:
            return weight[: self._vocab]
        require(
            set(changes.token_ids).issuperset(new_tokens),
            f"the adapter has {self._vocab} tokens and its base {len(weight)}, but it lacks the new rows of {module}; "
            "name that module in modules_to_save, or give the resized model as --base",
        )
        return torch.cat([weight, weight.new_zeros(len(new_tokens), weight.shape[1])])

    def _bias(self, module: str, changes: ModuleChanges) -> Tensor:
        """b + scale · the bias of lora_B. Either may be absent."""
        name = f"{module}.bias"
        own = changes.bias or self._base.tensors.get(name)
        if not changes.lora_bias:
            return own.read() if own else self._base.read(name)
        added = changes.scale * changes.lora_bias.read().float()
        if not own:
            return added
        require(own.shape == added.shape, f"{own.name} is {list(own.shape)}, not {list(added.shape)}")
        return own.read() + added
