import numpy as np
import pytest
from scipy import stats

from sb3_lab.studies.comparison.standings import are_separate, compute_bootstrap_interval, compute_iqm


def test_the_interquartile_mean_ignores_the_outer_quarters():
    assert compute_iqm(np.array([1000.0, 2, 3, 4, 5, -1000, 0, 9])) == 3.5


@pytest.mark.parametrize("count", range(1, 12))
def test_it_equals_scipys_trimmed_mean(count):
    scores = np.random.default_rng(count).normal(size=count)
    assert compute_iqm(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


def test_the_interval_agrees_with_scipys_bootstrap():
    scores = np.random.default_rng(0).normal(size=30)
    theirs = stats.bootstrap([scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=1)
    assert compute_bootstrap_interval(scores) == pytest.approx(tuple(theirs.confidence_interval), abs=0.03)
    assert compute_bootstrap_interval(scores) == compute_bootstrap_interval(scores[::-1])


def test_one_score_has_no_interval_and_is_separate_from_nothing():
    assert compute_bootstrap_interval(np.array([1.0])) is None
    assert not are_separate(None, (5, 6)) and not are_separate((1, 5), (5, 6))
    assert are_separate((7, 8), (5, 6))


def test_an_infinite_score_gives_an_infinite_bound():
    assert compute_bootstrap_interval(np.array([1.0, np.inf])) == (1.0, np.inf)
