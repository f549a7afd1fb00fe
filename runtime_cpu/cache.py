"""The memory that grows with the context: cached keys and values, and RoPE's table."""

import numpy as np

from quant.formats import FLOAT16
from runtime_cpu.description import Decoder
from runtime_cpu.records import CHUNK
from runtime_cpu.team import pages


def cache_type(decoder: Decoder) -> np.dtype:
    """A model with no quantized layer is the exact reference, and keeps float32."""
    exact = all(matrix.format is FLOAT16 for block in decoder.blocks for matrix in block.matrices())
    return np.dtype(np.float32 if exact else np.float16)


class Cache:
    """Chunks of positions come first in memory, so a short chat touches only the start of the allocation."""

    def __init__(self, decoder: Decoder, context: int) -> None:
        config = decoder.config
        self.chunks = -(-context // CHUNK)
        shapes = [block.cache_shape(config) for block in decoder.blocks]
        ends = np.cumsum([2 * CHUNK * shape.heads * shape.width for shape in shapes])
        self._memory = pages(self.chunks * int(ends[-1]), cache_type(decoder))
        self.blocks = np.split(self._memory.reshape(self.chunks, -1), ends[:-1], axis=1)
        # Angles are rounded to float32, as transformers rounds them.
        angles = np.outer(np.arange(context, dtype=np.float32), np.array(config.frequencies, np.float32))
        self.turns = np.stack([np.cos(angles), np.sin(angles)], -1)

    @property
    def bytes_per_token(self) -> int:
        return self._memory.nbytes // (self.chunks * CHUNK)
