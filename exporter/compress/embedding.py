"""Quantize the embedding and the head, a few thousand rows at a time."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from exporter.allocate.planning import RowsLoss
from exporter.job import cluster
from exporter.job.cluster import Tensors
from exporter.job.devices import halves, tensor
from exporter.job.stored_blocks import pack, unpack
from exporter.job.workspace import Workspace
from exporter.models.layout import POSITIONS_FORMAT, Band, Layout
from exporter.nn.layers import MatrixNet, rotate
from exporter.stats.moments import balance
from exporter.stats.prediction import typical_eigenvalue
from exporter.stats.sensitivity import TableSensitivity
from quant.formats.matrix import AnyFormat, Matrix
from quant.solvers.ldlq import damp, quantize
from runtime_cpu.ir.decoder import Decoder, Embedding, InputTransform

_UNSEEN_SHARE = 0.25  # of the rows' weight is spread evenly, for the languages and subjects that calibration lacks


def random_signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, [count], generator=generator) * 2.0 - 1


def _rows(piece: Matrix) -> Tensor:
    return MatrixNet(piece, torch.float32).dense()


def _balanced(decoder: Decoder, found: TableSensitivity, stock: bool) -> list[tuple[Matrix, Tensor, Tensor]]:
    """For each table of an unquantized decoder: its rows, its gains s, and the Hessian of a row over s."""
    roles = [(decoder.embedding[0], found.as_embedding + found.as_head)]
    if decoder.head:
        roles = [(decoder.embedding[0], found.as_embedding), (decoder.head[0], found.as_head)]
    tables = []
    for table, hessian in roles:
        demands = torch.stack([_rows(piece).square_().sum(0) for piece in table.pieces()]).sum(0)
        gain = torch.ones_like(demands) if stock else balance(hessian.diagonal(), demands)
        tables.append((table, gain, damp(hessian * gain * gain[:, None])))
    return tables


def predict_tables(decoder: Decoder, found: TableSensitivity, stock: bool) -> RowsLoss:
    shares = torch.full([decoder.config.embedding_rows], _UNSEEN_SHARE / decoder.config.vocab)
    shares[: len(found.shares)] += (1 - _UNSEEN_SHARE) * found.shares
    losses = []
    for table, gain, hessian in _balanced(decoder, found, stock):
        sizes = torch.cat([_rows(piece).div_(gain).square_().sum(1) for piece in table.pieces()])
        losses.append(shares * sizes * typical_eigenvalue(hessian))
    return lambda table, start, stop: losses[table][start:stop].sum().item()


def quantize_tables(
    decoder: Decoder, layout: Layout, found: TableSensitivity, generator: torch.Generator, work: Workspace
) -> Decoder:
    """The decoder with its tables stored as the layout says."""
    layouts = [layout.embedding, *filter(None, [layout.head])]
    if all(band.format.is_float for bands in layouts for band in bands):
        return decoder
    tables, gains, rotated = list[Embedding](), [], not layout.stock
    for (table, gain, hessian), bands in zip(_balanced(decoder, found, layout.stock), layouts, strict=True):
        if rotated:
            signs = random_signs(len(gain), generator)
            gain, hessian = gain * signs, rotate(rotate(hessian * signs * signs[:, None]).T)
        tables.append(unpack(work.once(f"table-{len(tables)}", partial(_bands, table, bands, gain, hessian, rotated))))
        gains.append(gain)
    outlet = InputTransform(halves(gains[0] * tensor(decoder.embedding_transform.gain)), rotated)
    final = InputTransform(halves(gains[-1] * tensor(decoder.head_transform.gain)), rotated)
    if decoder.positions:
        positions = quantize(_rows(decoder.positions), POSITIONS_FORMAT, damp(found.as_embedding))
        decoder = replace(decoder, positions=positions)
    return replace(
        decoder,
        embedding=tables[0],
        embedding_transform=outlet,
        head_transform=final,
        head=tables[1] if layout.head else None,
    )


def _bands(table: Matrix, bands: tuple[Band, ...], gain: Tensor, hessian: Tensor, rotated: bool) -> Tensors:
    def job(piece: Matrix, number_format: AnyFormat) -> Tensors:
        rows = _rows(piece).div_(gain)
        return pack([quantize(rotate(rows) if rotated else rows, number_format, hessian)])

    matrices, start = [], 0
    for band in bands:
        pieces = table.cut(start, start := start + band.rows).pieces()
        jobs, costs = [partial(job, piece, band.format) for piece in pieces], [piece.codes.size for piece in pieces]
        matrices.append(Matrix.stack([unpack(result)[0] for result in cluster.share(jobs, costs)]))
    return pack(matrices)
