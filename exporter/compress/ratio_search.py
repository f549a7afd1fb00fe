"""DipSVD's Bayesian search for the share of parameters that each block keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from exporter.job import cluster
from exporter.job.devices import fast_dtype, here
from exporter.job.progress import track
from exporter.models.layout import Layout
from exporter.nn.embedding import EmbeddingNet, final_features
from quant.formats import STEP_COLUMNS
from runtime_cpu.extras import extra
from runtime_cpu.ir.decoder import Block, Decoder

_WINDOWS = 4
_REACH = 1.4  # a block's score moves by up to this factor, either way


@dataclass(frozen=True)
class _Leading(Sequence[Block]):
    """Blocks with float factors of full rank, cut to a layout's ranks."""

    blocks: Sequence[Block]
    layout: Layout

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, index: Any) -> Any:
        block = self.blocks[index]
        linears = {}
        for name, form in self.layout.blocks[index].items():
            down, up = block.linears[name].segments[0]
            rank = form.rank or 0
            factors = down.cut(0, rank), replace(up, codes=up.codes[:, : rank // STEP_COLUMNS])
            linears[name] = replace(block.linears[name], segments=(factors,))
        return block.with_weights(linears=linears)


def search_scores(
    original: Decoder,
    factored: Decoder,
    scores: list[float],
    plan: Callable[[list[float]], Layout],
    windows: Tensor,
    trials: int,
    seed: int,
) -> Tensor:
    """The scores whose plan leaves the model's last output most like the original's. The given ones are tried first."""
    optuna = extra("optuna", "search")
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def features(decoder: Decoder) -> Tensor:
        return here(final_features(EmbeddingNet(decoder, fast_dtype()), windows[:_WINDOWS])).float()

    def moved(factors: dict[str, float]) -> list[float]:
        return [score * factors[str(index)] for index, score in enumerate(scores)]

    wanted = features(original)
    names = [str(index) for index in range(len(scores))]
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
    study.enqueue_trial(dict.fromkeys(names, 1.0))
    for _ in track(range(trials), "Searching for ratios"):
        trial = study.ask()
        factors = {name: trial.suggest_float(name, 1 / _REACH, _REACH, log=True) for name in names}
        layout = plan(moved(factors))
        ours = features(replace(factored, blocks=_Leading(factored.blocks, layout)))
        similarity = cluster.mean(functional.cosine_similarity(ours, wanted, -1).mean())
        study.tell(trial, similarity.nan_to_num(-1).item())
    return torch.tensor(moved(study.best_params))
