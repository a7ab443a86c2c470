from hypothesis import given
from hypothesis import strategies as st

from truetune.data.order import Permutation, StepPlan


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 5))
def test_each_epoch_shows_every_example_once(size, batch_size, seed):
    plan = StepPlan(size, batch_size, seed, shuffle=True, epochs=2)
    order = [index for step in range(1, plan.total_steps + 1) for index in plan.examples(step)]
    assert sorted(order[:size]) == sorted(order[size:]) == list(range(size))
    assert size < 10 or order[:size] != order[size:]


def test_a_huge_shuffle_needs_no_table_and_spreads_evenly():
    order = Permutation(10**12, seed=0)
    tenths = [order[index] // 10**11 for index in range(2000)]
    assert all(150 < tenths.count(tenth) < 250 for tenth in range(10))
