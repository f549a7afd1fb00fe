"""Quantize the embedding and the head, a few thousand rows at a time."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import halves, tensor
from exporter.job.stored_blocks import pack, unpack
from exporter.job.workspace import Workspace
from exporter.models.layout import POSITIONS_FORMAT, Band, Layout, any_quantized
from exporter.nn.linear import decode, random_signs, rotate, rotate_hessian
from exporter.stats.backward import EmbeddingStatistics
from exporter.stats.embedding import BalancedRows, balanced_rows, row_shares
from quant.formats.matrix import AnyFormat, Matrix
from quant.solvers.hessian import Hessian
from quant.solvers.ldlq import damp, quantize
from runtime_cpu.ir.decoder import Decoder, InputTransform

_ROWS_AT_ONCE = 8192


def quantize_embedding(
    decoder: Decoder,
    layout: Layout,
    rotated: bool,
    statistics: EmbeddingStatistics,
    generator: torch.Generator,
    work: Workspace,
) -> Decoder:
    """The decoder with its embedding, head and positions stored as the layout says."""
    if not any_quantized(band.format for band in layout.bands()):
        return decoder
    quantized: list[tuple[Matrix, ...]] = []
    gains = []
    shares = row_shares(statistics, decoder.config.embedding_rows)
    all_bands = [layout.embedding, layout.head] if layout.head else [layout.embedding]
    for rows, bands in zip(balanced_rows(decoder, statistics, rotated), all_bands, strict=True):
        if rotated:
            signs = random_signs(len(rows.gain), generator)
            rows = BalancedRows(rows.matrix, rows.gain * signs, rotate_hessian(rows.hessian * signs * signs[:, None]))
        packed = work.once(f"rows-{len(quantized)}", partial(_quantize_bands, rows, shares, bands, rotated))
        quantized.append(unpack(packed))
        gains.append(rows.gain)

    def with_gain(transform: InputTransform, gain: Tensor) -> InputTransform:
        return InputTransform(halves(gain * tensor(transform.gain)), rotated)

    positions = decoder.positions
    if positions:
        positions = quantize(decode(positions), POSITIONS_FORMAT, damp(statistics.embedding_hessian))
    return replace(
        decoder,
        embedding=quantized[0],
        embedding_transform=with_gain(decoder.embedding_transform, gains[0]),
        head=quantized[1] if layout.head else None,
        head_transform=with_gain(decoder.head_transform, gains[-1]),
        positions=positions,
    )


def _quantize_bands(rows: BalancedRows, shares: Tensor, bands: tuple[Band, ...], rotated: bool) -> Tensors:
    hessian = Hessian(rows.hessian)

    def quantize_rows(start: int, stop: int, number_format: AnyFormat) -> Tensors:
        weights = decode(rows.matrix.cut(start, stop)).div_(rows.gain)
        return pack([quantize(rotate(weights) if rotated else weights, number_format, hessian, shares[start:stop])])

    matrices = []
    start = 0
    for band in bands:
        spans = list(pairwise([*range(start, start + band.rows, _ROWS_AT_ONCE), start + band.rows]))
        jobs = [partial(quantize_rows, *span, band.format) for span in spans]
        results = cluster.share(jobs, [(last - first) * rows.matrix.columns for first, last in spans])
        matrices.append(Matrix.stack([unpack(result)[0] for result in results]))
        start += band.rows
    return pack(matrices)
