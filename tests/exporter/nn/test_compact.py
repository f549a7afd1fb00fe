"""Compact factors in PyTorch and in a GGUF file, against their definition in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from exporter.nn.block import BlockNet
from quant.formats.rotation import rotate
from runtime_cpu.errors import InputError
from runtime_cpu.io.gguf_file import read_gguf
from targets.gguf.file import write
from tests import tiny


def by_definition(group, name, x):
    transform, linear = group.transform, group.linears[name]
    x = x * transform.gain
    x = rotate(x) if transform.rotated else x
    if thin := transform.thin:
        x = x[:, thin.pivots] + x[:, thin.rest] @ thin.matrix.dense().T
    for matrix in linear.segments[0]:
        x = x @ matrix.dense().T
    if thin := linear.thin:
        y = np.empty((len(x), thin.width), np.float32)
        y[:, thin.pivots] = x
        y[:, thin.rest] = (x if thin.gain is None else x * thin.gain) @ thin.matrix.dense().T
        return y
    return x


@pytest.mark.parametrize("formats", [("f16",), ("e8p", "int4", "f16")])
def test_layers_follow_their_definition(formats):
    decoder = tiny.compact_bundle(*formats).decoder
    for index, block in enumerate(decoder.blocks):
        net = BlockNet(decoder, index, torch.float32)
        for group in block.config.groups:
            x = torch.randn(5, len(block.transforms[group.name].gain))
            for name, output in zip(group.layers, net.run_group(group, x, x), strict=True):
                wanted = by_definition(block.groups[group.name], name, x.numpy())
                assert np.allclose(output.numpy() - block.linears[name].bias, wanted, atol=1e-4)
                assert np.allclose((x @ net.weight(group, name).T).numpy(), wanted, atol=1e-4)


def test_a_file_holds_them(tmp_path):
    bundle = tiny.compact_bundle("e8p", "int3")
    write(bundle, tmp_path / "model")
    ids = tiny.token_ids(9)
    stored = read_gguf(tmp_path / "model").decoder
    assert np.array_equal(tiny.pytorch_logits(stored, ids), tiny.pytorch_logits(bundle.decoder, ids))


@pytest.mark.parametrize("side", ["input", "output"])
@pytest.mark.parametrize("damage", [{0: -1}, {-1: 96}, {3: 0, 4: 0}, {5: 95}])
def test_a_damaged_permutation_is_refused(tmp_path, side, damage):
    bundle = tiny.compact_bundle("e8p")
    block = bundle.decoder.blocks[0]
    thin = block.transforms["attention"].thin if side == "input" else block.linears["down"].thin
    thin.rest[list(damage)] = list(damage.values())
    write(replace(bundle, name="damaged"), tmp_path / "model")
    with pytest.raises(InputError, match="permutation"):
        read_gguf(tmp_path / "model")
