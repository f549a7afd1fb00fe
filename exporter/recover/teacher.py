"""The original's predictions on the training windows, and the order in which a student sees them."""

import torch
from torch import Tensor

from exporter.job import cluster
from exporter.job.devices import fast_dtype, here, seeded
from exporter.job.workspace import Workspace
from exporter.nn.embedding import EmbeddingNet, final_features
from runtime_cpu.ir.decoder import Decoder


class Teacher:
    """Runs the original once, and keeps what its head reads."""

    def __init__(self, original: Decoder, windows: Tensor, steps: int, work: Workspace) -> None:
        self.windows = cluster.mine(windows[: max(steps, cluster.world())])
        self._embedding = EmbeddingNet(original, fast_dtype())
        self._features = final_features(self._embedding, self.windows, "Recording the original", work)

    def logits(self, window: int, tokens: slice = slice(None)) -> Tensor:
        return self._embedding.logits(here(self._features[window, tokens]))


class TrainingData:
    """Takes one model through the teacher's windows, over all its stages of training."""

    def __init__(self, teacher: Teacher, seed: int) -> None:
        self.teacher = teacher
        self._generator = seeded(seed)
        self._queue: list[int] = []

    def next_windows(self, count: int) -> list[int]:
        """None comes twice before every one has come."""
        while len(self._queue) < count:
            self._queue += torch.randperm(len(self.teacher.windows), generator=self._generator).tolist()
        taken = self._queue[:count]
        del self._queue[:count]
        return taken
