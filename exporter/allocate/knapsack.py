"""Pick one choice from each menu, for the least total loss within a budget: a multiple-choice knapsack."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Choice[Value]:
    cost: int
    loss: float
    value: Value


def allocate[Value](menus: Sequence[Sequence[Choice[Value]]], budget: float) -> list[Value]:
    """Start each menu at its cheapest, then keep taking the affordable step that saves the most loss per cost."""
    chosen = [min(menu, key=lambda choice: (choice.cost, choice.loss)) for menu in menus]
    budget -= sum(choice.cost for choice in chosen)
    queue: list[tuple[float, int, int]] = []

    def queue_best_step(index: int) -> None:
        now = chosen[index]
        steps = [
            ((choice.loss - now.loss) / (choice.cost - now.cost), index, place)
            for place, choice in enumerate(menus[index])
            if 0 < choice.cost - now.cost <= budget and choice.loss < now.loss
        ]
        if steps:
            heapq.heappush(queue, min(steps))

    for index in range(len(menus)):
        queue_best_step(index)
    while queue:
        _, index, place = heapq.heappop(queue)
        extra = menus[index][place].cost - chosen[index].cost
        if extra <= budget:
            budget -= extra
            chosen[index] = menus[index][place]
        queue_best_step(index)
    return [choice.value for choice in chosen]
