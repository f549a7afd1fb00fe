from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from exporter.allocate.knapsack import Choice, allocate, combine

choices = st.builds(Choice, st.integers(1, 30), st.integers(0, 100), st.none())
menus = st.lists(st.lists(choices, min_size=1, max_size=5), min_size=1, max_size=4)


def totals(chosen):
    return sum(choice.cost for choice in chosen), sum(choice.loss for choice in chosen)


@given(menus, st.integers(0, 120))
def test_the_budget_holds_unless_the_cheapest_choices_exceed_it(menus, budget):
    least = sum(min(choice.cost for choice in menu) for menu in menus)
    assert totals(allocate(menus, budget))[0] <= max(budget, least)


@given(menus)
def test_no_combination_of_that_cost_has_less_loss(menus):
    every = [totals(chosen) for chosen in product(*menus)]
    for cost, loss in map(totals, combine(menus)):
        assert loss == min(other_loss for other_cost, other_loss in every if other_cost <= cost)
