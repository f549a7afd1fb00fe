"""Quantize the embedding and the head."""

from dataclasses import replace

import torch
from torch import Tensor

from exporter.layout import Band, Layout, needs_rotation
from exporter.moments import balance
from exporter.network import EndsNet, halves, rotate
from exporter.planning import RowsLoss
from exporter.prediction import typical_eigenvalue
from exporter.sensitivity import TableSensitivity
from quant.solvers.ldlq import damp, quantize
from runtime_cpu.description import Decoder, Inlet, Table

_UNSEEN_SHARE = 0.25  # of the rows' weight is spread evenly, for the languages and subjects that calibration lacks


def random_signs(count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2, [count], generator=generator) * 2.0 - 1


def _balanced(decoder: Decoder, found: TableSensitivity) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each table of an unquantized decoder: its gains s, its rows over s, and the Hessian of such a row."""
    ends = EndsNet(decoder, torch.float32)
    roles = [(ends.embedding, found.as_embedding), (ends.head, found.as_head)]
    tables = []
    for rows, hessian in roles if decoder.head else [(ends.embedding, found.as_embedding + found.as_head)]:
        gain = balance(hessian.diagonal(), torch.linalg.vector_norm(rows, dim=0).square())
        tables.append((gain, rows.div_(gain), damp(hessian * gain * gain[:, None])))
    return tables


def predict_tables(decoder: Decoder, found: TableSensitivity) -> RowsLoss:
    shares = torch.full([decoder.config.table_rows], _UNSEEN_SHARE / decoder.config.vocab)
    shares[: len(found.shares)] += (1 - _UNSEEN_SHARE) * found.shares
    losses = [
        shares * torch.linalg.vector_norm(rows, dim=1).square() * typical_eigenvalue(hessian)
        for _, rows, hessian in _balanced(decoder, found)
    ]
    return lambda table, start, stop: losses[table][start:stop].sum().item()


def quantize_tables(decoder: Decoder, layout: Layout, found: TableSensitivity, generator: torch.Generator) -> Decoder:
    """The decoder with its embedding and head stored as the layout says."""
    layouts = [layout.embedding, *filter(None, [layout.head])]
    if not needs_rotation([band.format for bands in layouts for band in bands]):
        return decoder
    tables, gains = [], []
    for (gain, rows, hessian), bands in zip(_balanced(decoder, found), layouts, strict=True):
        signs = random_signs(len(gain), generator)
        tables.append(_quantize_bands(rows.mul_(signs), rotate(rotate(hessian * signs * signs[:, None]).T), bands))
        gains.append(gain * signs)
    outlet = Inlet(halves(gains[0]), rotated=True)
    final = Inlet(halves(gains[-1] * torch.tensor(decoder.final.gain)), rotated=True)
    return replace(decoder, embedding=tables[0], outlet=outlet, final=final, head=tables[1] if layout.head else None)


def _quantize_bands(rows: Tensor, hessian: Tensor, bands: tuple[Band, ...]) -> Table:
    parts = rows.split([band.rows for band in bands])
    return tuple(quantize(rotate(part), band.format, hessian) for part, band in zip(parts, bands, strict=True))
