"""What `Model` needs of a runtime."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Engine(Protocol):
    name: str
    threads: int
    vocab: int
    context: int
    kv_bytes_per_token: int

    def feed(self, ids: Sequence[int], position: int, keep: int) -> NDArray[np.float32]:
        """Cache `ids` from `position` on, forgetting what was there, and return the last logits, [keep, vocab].

        The caller has checked that the ids are in range and fit the context. After a fork, it starts at position 0.
        """
