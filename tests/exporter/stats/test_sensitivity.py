import pytest
import torch

from exporter.job.workspace import Workspace
from exporter.models.source import open_source
from exporter.stats import backward
from exporter.stats.sensitivity import measure
from tests import tiny


def test_float32_and_bfloat16_measure_the_same_output_hessians(checkpoint, tmp_path, monkeypatch):
    """In float32 no cast copies a tensor, so a write in place can reach what bfloat16 keeps apart."""
    original = open_source(checkpoint).read()
    windows = torch.tensor(tiny.tokenizer().encode(tiny.text(600)).ids[: 16 * 128]).view(16, 128)

    def traces(dtype):
        monkeypatch.setattr(backward, "fast_dtype", lambda: dtype)
        statistics = measure(original, windows, Workspace(tmp_path / str(dtype)), seed=0, predict=False)
        blocks = [statistics.for_block(index).output_hessians for index in range(2)]
        return [hessian.trace().item() for block in blocks for _, hessian in sorted(block.items())]

    assert traces(torch.float32) == pytest.approx(traces(torch.bfloat16), rel=0.4)
