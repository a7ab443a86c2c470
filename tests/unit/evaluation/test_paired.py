"""Paired intervals: against scipy's own test, and by simulation."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.false_verdicts import KINDS, as_pairs, false_share
from truetune.evaluation.paired import compare_metric


def test_with_equal_weights_it_is_the_paired_t_test():
    before, after = np.random.default_rng(0).normal([[2.0], [1.4]], 0.4, (2, 25))
    found = compare_metric(as_pairs(before, after), "loss")
    assert found["interval"] == pytest.approx(list(stats.ttest_rel(after, before).confidence_interval()))
    assert (found["baseline"], found["candidate"]) == pytest.approx((before.mean(), after.mean()))
    assert found["verdict"] == "better"
    assert compare_metric(as_pairs(before, after, metric="reward"), "reward")["verdict"] == "worse"


@pytest.mark.parametrize(
    ("metric", "verdict"), [("rewards/no_data_loss", "worse"), ("tasks/wikitext/bits_per_byte", "better")]
)
def test_which_way_is_better(metric, verdict):
    before, after = np.random.default_rng(0).normal([[2.0], [1.4]], 0.4, (2, 25))
    assert compare_metric(as_pairs(before, after, metric=metric), metric)["verdict"] == verdict


def test_a_mean_is_over_tokens():
    found = compare_metric(as_pairs([1.0, 3.0], [1.0, 2.0], weights=[9, 1]), "loss")
    assert (found["baseline"], found["candidate"]) == pytest.approx((1.2, 1.1))


def test_rows_that_share_a_prompt_count_as_one():
    before, after = np.random.default_rng(1).normal(2, 0.4, (2, 8))
    once = compare_metric(as_pairs(before, after), "loss")
    repeated = as_pairs(np.repeat(before, 50), np.repeat(after, 50), groups=np.repeat(range(8), 50))
    assert compare_metric(repeated, "loss")["interval"] == pytest.approx(once["interval"])
    assert compare_metric(repeated[:50], "loss").keys().isdisjoint({"interval"})


@pytest.mark.parametrize(("rows", "outcome"), [(1, "unclear"), (2, "unclear"), (5, "unclear"), (6, "better")])
def test_a_few_rows_settle_nothing(rows, outcome):
    assert compare_metric(as_pairs([0] * rows, [1] * rows, metric="reward"), "reward")["verdict"] == outcome


def test_rounding_is_no_difference():
    before = np.random.default_rng(2).normal(2, 0.4, 100)
    found = compare_metric(as_pairs(before, before - 1e-8), "loss")
    assert found["verdict"] == "unclear" and "rows_needed" not in found


def test_the_rows_that_it_asks_for_settle_it_about_four_times_in_five():
    random = np.random.default_rng(3)
    gaps = stats.zscore(random.normal(size=30), ddof=1) - 0.2
    needed = compare_metric(as_pairs(np.zeros(30), gaps), "loss")["rows_needed"]
    trials = [as_pairs(np.zeros(needed), random.normal(-0.2, 1, needed)) for _ in range(200)]
    assert 0.7 < np.mean([compare_metric(pairs, "loss")["verdict"] == "better" for pairs in trials]) < 0.9


@pytest.mark.parametrize("kind", KINDS)
def test_two_equally_good_models_seldom_get_a_verdict(kind):
    assert false_share(kind, rows=30, trials=1500) <= 0.06


def test_the_simulation_catches_rows_that_are_counted_apart():
    assert false_share("shared prompts", rows=30, trials=300, by_prompt=False) > 0.12


@pytest.mark.on_request
@pytest.mark.parametrize("kind", KINDS)
def test_nor_do_they_on_a_thousand_rows(kind):
    assert false_share(kind, rows=1000, trials=4000) <= 0.06
