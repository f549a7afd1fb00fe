"""Pick one choice from each menu, for the least total loss within a budget: a multiple-choice knapsack."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Choice[Value]:
    cost: int
    loss: float
    value: Value


def undominated[Value](menu: Sequence[Choice[Value]]) -> list[Choice[Value]]:
    """Cheapest first, without those that a cheaper choice matches in loss."""
    kept: list[Choice[Value]] = []
    for choice in sorted(menu, key=lambda choice: (choice.cost, choice.loss)):
        if not kept or choice.loss < kept[-1].loss:
            kept.append(choice)
    return kept


def _upgrades[Value](menus: Sequence[Sequence[Choice[Value]]], budget: float) -> Iterator[list[Choice[Value]]]:
    """Start each menu at its cheapest, then keep taking the affordable step that saves the most loss per cost.

    Yields one list, which changes in place: at the start, and after each step.
    """
    menus = [undominated(menu) for menu in menus]
    chosen = [menu[0] for menu in menus]
    budget -= sum(choice.cost for choice in chosen)
    queue: list[tuple[float, int, int]] = []

    def queue_best_step(index: int) -> None:
        now = chosen[index]
        steps = [
            ((choice.loss - now.loss) / (choice.cost - now.cost), index, place)
            for place, choice in enumerate(menus[index])
            if 0 < choice.cost - now.cost <= budget
        ]
        if steps:
            heapq.heappush(queue, min(steps))

    yield chosen
    for index in range(len(menus)):
        queue_best_step(index)
    while queue:
        _, index, place = heapq.heappop(queue)
        extra = menus[index][place].cost - chosen[index].cost
        if extra <= budget:
            budget -= extra
            chosen[index] = menus[index][place]
            yield chosen
        queue_best_step(index)


def allocate[Value](menus: Sequence[Sequence[Choice[Value]]], budget: float) -> list[Choice[Value]]:
    """The cheapest choices if even they are over the budget."""
    *_, chosen = _upgrades(menus, budget)
    return chosen


def combine[Value](menus: Sequence[Sequence[Choice[Value]]]) -> list[list[Choice[Value]]]:
    """The combinations of one choice from each menu that are the best at some price of loss, cheapest first."""
    return [list(chosen) for chosen in _upgrades(menus, math.inf)]
