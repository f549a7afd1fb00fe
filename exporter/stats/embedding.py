"""How much the model depends on each row of its embedding and its head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from exporter.nn.linear import decode
from exporter.stats.backward import EmbeddingStatistics
from exporter.stats.losses import RowsLoss
from exporter.stats.moments import balancing_gain
from exporter.stats.prediction import typical_eigenvalue
from quant.formats.matrix import Matrix
from quant.solvers.ldlq import damp
from runtime_cpu.ir.decoder import Decoder

_UNSEEN_SHARE = 0.25  # of the rows' weight is spread evenly, for the languages and subjects that calibration lacks


@dataclass(frozen=True)
class BalancedRows:
    matrix: Matrix
    gain: Tensor
    hessian: Tensor
    """Of a row divided by the gain."""


def balanced_rows(decoder: Decoder, statistics: EmbeddingStatistics, with_gain: bool) -> list[BalancedRows]:
    """The embedding of an unquantized decoder, and then its head if that is untied."""
    if decoder.head:
        roles = [(decoder.embedding[0], statistics.embedding_hessian), (decoder.head[0], statistics.head_hessian)]
    else:
        roles = [(decoder.embedding[0], statistics.embedding_hessian + statistics.head_hessian)]
    balanced = []
    for matrix, hessian in roles:
        gain = torch.ones(matrix.columns)
        if with_gain:
            column_norms = torch.stack([decode(piece).square_().sum(0) for piece in matrix.pieces()]).sum(0)
            gain = balancing_gain(hessian.diagonal(), column_norms)
        balanced.append(BalancedRows(matrix, gain, damp(hessian * gain * gain[:, None])))
    return balanced


def row_shares(statistics: EmbeddingStatistics, rows: int) -> Tensor:
    """How much each row counts."""
    shares = torch.full([rows], _UNSEEN_SHARE / len(statistics.shares))
    shares[: len(statistics.shares)] += (1 - _UNSEEN_SHARE) * statistics.shares
    return shares


def predict_row_losses(decoder: Decoder, statistics: EmbeddingStatistics, with_gain: bool) -> list[RowsLoss]:
    """For the embedding, and then for an untied head."""
    shares = row_shares(statistics, decoder.config.embedding_rows)

    def predict(rows: BalancedRows) -> RowsLoss:
        sizes = torch.cat([decode(piece).div_(rows.gain).square_().sum(1) for piece in rows.matrix.pieces()])
        losses = shares * sizes * typical_eigenvalue(rows.hessian)
        return lambda start, stop: losses[start:stop].sum().item()

    return [predict(rows) for rows in balanced_rows(decoder, statistics, with_gain)]
