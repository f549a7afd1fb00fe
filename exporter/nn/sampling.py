"""Draw tokens from many distributions at once."""

import torch
from torch import Tensor
from torch.nn import functional

_GROUP = 128


def draw(chances: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row: first a group, then a member of it, which needs far fewer random numbers."""
    count = chances.shape[1]
    groups = (functional.pad(chances, (0, -count % _GROUP)) if count % _GROUP else chances).unflatten(1, (-1, _GROUP))
    group = torch.multinomial(groups.sum(2).float(), 1, generator=generator)[:, 0]
    member = torch.multinomial(groups[torch.arange(len(groups)), group].float(), 1, generator=generator)[:, 0]
    return group * _GROUP + member
