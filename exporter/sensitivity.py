"""Measure how much the model's predictions depend on each layer's outputs.

One backward pass on tokens drawn from the model itself gives its Fisher information. An error E in a weight matrix
then costs about ½ tr(G E H Eᵀ) nats a token, where H is the covariance of the inputs and G that of the gradients.
Blocks are visited one at a time, and what must outlast a block waits on disk.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from exporter.drawing import draw
from exporter.moments import Moments, energies, gram
from exporter.network import WINDOWS_AT_ONCE, BlockNet, EndsNet, fast_dtype, in_batches, rms_norm, run_block
from exporter.prediction import LossModel, predict_linears
from exporter.progress import track
from runtime_cpu.description import READERS, Decoder

_USUAL_SIZES = 4  # times the median


@dataclass(frozen=True)
class TableSensitivity:
    """An error e in token t's row costs about ½ shares[t] × eᵀ M e, where M is the sum of those that apply."""

    shares: Tensor
    as_embedding: Tensor
    as_head: Tensor


@dataclass(frozen=True)
class Sensitivity:
    folder: Path
    table: TableSensitivity
    losses: list[dict[str, LossModel]]

    def block(self, index: int) -> dict[str, Tensor]:
        """G for each linear layer, and for each inlet the weights of the tokens, which sum to 1."""
        return load_file(self.folder / f"block-{index}")


def scratch_bytes(decoder: Decoder, tokens: int) -> int:
    """The most that `measure` keeps on disk."""
    config = decoder.config
    weightings = sum(rows**2 for rows, _ in config.shapes(config.full_cache).values()) + len(READERS) * tokens
    return 4 * len(decoder.blocks) * max(weightings, tokens * config.hidden)


def measure(decoder: Decoder, windows: Tensor, folder: Path, seed: int) -> Sensitivity:
    config, dtype, count = decoder.config, fast_dtype(), len(decoder.blocks)
    ends = EndsNet(decoder, dtype)
    hidden = ends.embed(windows)
    for index in track(range(count), "Running the original"):
        (folder / f"block-{index}").write_bytes(save({"hidden": hidden}))
        hidden = in_batches(BlockNet(config, decoder.blocks[index], dtype), hidden)
    gradient, shares = _head_gradient(ends, hidden, torch.Generator().manual_seed(seed))
    even = torch.full([windows.numel()], 1 / windows.numel())
    as_head = gram(ends.final(rms_norm(hidden, config)).flatten(0, 1), even)

    losses = []
    for index in track(range(count - 1, -1, -1), "Measuring sensitivity"):
        net, path = BlockNet(config, decoder.blocks[index], dtype), folder / f"block-{index}"
        gradient, inputs, gradients = _backward(net, load_file(path)["hidden"], gradient)
        found: dict[str, Tensor] = {}
        block_losses: dict[str, LossModel] = {}
        for inlet, names in READERS.items():
            sizes = energies(inputs[inlet])
            found[inlet] = weights = _token_weights([gradients[name] for name in names], sizes, len(windows))
            found |= {name: _weighting(gradients[name], sizes / (weights @ sizes + 1e-30)) for name in names}
            block_losses |= predict_linears(net, inlet, Moments.of(inputs[inlet], weights), found)
        path.write_bytes(save(found))
        losses.append(block_losses)
    return Sensitivity(folder, TableSensitivity(shares, gram(gradient.flatten(0, 1), even), as_head), losses[::-1])


def _head_gradient(ends: EndsNet, hidden: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The gradient of the loss on sampled tokens at the last block's output, and each token's mean probability."""
    gradients, shares = [], torch.zeros(ends.decoder.config.vocab)
    for rows in hidden.flatten(0, 1).split(256):
        rows = rows.detach().requires_grad_()
        logits = ends.logits(ends.features(rows))
        chances = logits.detach().softmax(-1)
        shares += chances.new_ones(len(rows)) @ chances
        drawn = draw(chances, generator)
        chances[torch.arange(len(rows)), drawn] -= 1
        gradients.append(torch.autograd.grad(logits, rows, chances)[0])
    return torch.cat(gradients).view(hidden.shape), shares / shares.sum()


def _backward(net: BlockNet, hidden: Tensor, gradient: Tensor) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
    """The gradient at the block's input, each inlet's input, and the gradient at each linear layer's output."""
    inputs, gradients = defaultdict(list), defaultdict(list)
    outputs: dict[str, Tensor] = {}

    def stage(inlet: str, source: Tensor, residual: Tensor) -> list[Tensor]:
        inputs[inlet].append(source.detach().to(net.dtype))
        results = net.stage(inlet, source, residual)
        outputs.update(zip(READERS[inlet], results, strict=True))
        return results

    for batch, from_above in zip(hidden.split(WINDOWS_AT_ONCE), gradient.split(WINDOWS_AT_ONCE), strict=True):
        outputs["block"] = batch.detach().requires_grad_()
        result = run_block(outputs["block"], net.config, stage, net.attend)
        for name, found in zip(outputs, torch.autograd.grad(result, list(outputs.values()), from_above), strict=True):
            gradients[name].append(found)
    at_input = torch.cat(gradients.pop("block"))
    sources, slopes = ({key: torch.cat(parts).flatten(0, 1) for key, parts in d.items()} for d in (inputs, gradients))
    return at_input, sources, slopes


def _weighting(gradient: Tensor, input_sizes: Tensor) -> Tensor:
    """G, scaled so that tr G × tr H is the mean of ‖g‖² ‖x‖². Its shape comes from the gradients' directions alone,
    because their sizes have so heavy a tail that a few tokens would decide it."""
    sizes = energies(gradient)
    weights = input_sizes / (sizes + 0.01 * sizes.median() + 1e-30)
    return gram(gradient, weights * ((input_sizes @ sizes) / (len(sizes) * weights @ sizes + 1e-30)))


def _token_weights(gradients: list[Tensor], input_sizes: Tensor, windows: int) -> Tensor:
    """Half by squared gradient, and half evenly, since a confident prediction has no gradient but can still break.

    Both halves tame the few tokens whose activations are huge, and matter only relative to their size.
    """
    even = (_USUAL_SIZES * input_sizes.median() / input_sizes).nan_to_num(1).clamp(1e-12, 1)
    total = len(gradients) * even / even.sum()
    for gradient in gradients:
        sizes = (energies(gradient) + 1e-30).view(windows, -1)
        sizes = sizes.sqrt() * sizes.mean(0).sqrt()  # blended with its position's, for less noise
        total += sizes.flatten() / sizes.sum()
    return total / total.sum()
