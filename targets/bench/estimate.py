"""Estimate decoding speed on a board that is not at hand. docs/latency.md has the method and its error."""

import json
from dataclasses import dataclass
from pathlib import Path

from quant.formats import STEP_COLUMNS, TILE_ROWS
from runtime_cpu.ir.decoder import Decoder
from targets.bench.latency import matrices_per_token
from targets.bench.records import Estimate

CYCLES_FILE = Path(__file__).with_name("cycles.json")
"""By core and format, the cycles that llvm-mca gives a step of the decode loop. benchmarks/loops.py writes it."""


@dataclass(frozen=True)
class Board:
    core: str
    cores: int
    hertz: float
    bytes_per_second: float
    """What its memory is assumed to deliver."""


BOARDS = {
    "Raspberry Pi Zero 2 W": Board("cortex-a53", 4, 1.0e9, 1.5e9),
    "Raspberry Pi 4": Board("cortex-a72", 4, 1.8e9, 4e9),
    "Raspberry Pi 5": Board("cortex-a76", 4, 2.4e9, 10e9),
    "RK3588": Board("cortex-a76", 4, 2.25e9, 20e9),
}


def decode_seconds(decoder: Decoder, board: Board, cycles: dict[str, float]) -> float:
    """Each matrix takes as long as the slower of its arithmetic and its reading. Float16 ones count only the latter."""
    total = 0.0
    for matrix in matrices_per_token(decoder):
        steps = matrix.rows // TILE_ROWS * (matrix.columns // STEP_COLUMNS)
        computing = steps * cycles.get(matrix.format.name, 0) / (board.cores * board.hertz)
        total += max(computing, matrix.codes.size / board.bytes_per_second)
    return total


def estimates(decoder: Decoder) -> list[Estimate]:
    cycles = json.loads(CYCLES_FILE.read_text())
    results = []
    for name, board in BOARDS.items():
        seconds = decode_seconds(decoder, board, cycles[board.core])
        results.append(Estimate(board=name, core=board.core, estimated_decode_tokens_per_second=1 / seconds))
    return results
