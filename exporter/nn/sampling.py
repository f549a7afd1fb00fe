"""Draw tokens from many distributions at once."""

import torch
from torch import Tensor
from torch.nn import functional

_GROUP = 128


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One index for each row: first a group, then a member of it, which needs far fewer random numbers."""
    padding = -probabilities.shape[1] % _GROUP
    if padding:
        probabilities = functional.pad(probabilities, (0, padding))
    groups = probabilities.unflatten(1, (-1, _GROUP))
    group = torch.multinomial(groups.sum(2).float(), 1, generator=generator)[:, 0]
    members = groups[torch.arange(len(groups)), group]
    member = torch.multinomial(members.float(), 1, generator=generator)[:, 0]
    return group * _GROUP + member
