import math

import numpy as np
import pytest

from sb3_lab.common.replay.sum_tree import SumTree
from sb3_lab.errors import UserError


def test_masses_fall_into_leaves_by_hand():
    tree = SumTree(5)
    tree.update([0, 2, 3], [1.0, 2.0, 4.0])
    assert tree.total == 7
    assert tree.find([0, 0.99, 1, 2.99, 3, 6.99, 7, 100]).tolist() == [0, 0, 2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize("capacity", [1, 7, 8, 9, 64, 65, 513, 5000])
def test_find_equals_a_search_of_the_running_sum(capacity):
    rng = np.random.default_rng(capacity)
    values = rng.integers(0, 4, capacity) + (np.arange(capacity) == capacity - 1)
    tree = SumTree(capacity)
    tree.update(np.arange(capacity), values)
    masses = np.arange(0, values.sum(), 0.5)
    assert tree.find(masses).tolist() == np.searchsorted(np.cumsum(values), masses, side="right").tolist()


def test_a_million_wild_updates_cause_no_drift_and_no_empty_leaf_is_found():
    rng, tree, expected = np.random.default_rng(0), SumTree(1237), np.zeros(1237)
    for _ in range(1000):
        indices = rng.integers(0, 1200, 1000)
        values = 10 ** rng.uniform(-8, 8, 1000) * (rng.random(1000) < 0.7)
        tree.update(indices, values)
        expected[indices] = values
        edges = [0, tree.total, np.nextafter(tree.total, 0), *np.cumsum(expected)[::50]]
        assert (expected[tree.find([*edges, *rng.uniform(0, tree.total, 20)])] > 0).all()
    assert tree.leaves.tolist() == expected.tolist()
    assert tree.total == pytest.approx(math.fsum(expected), rel=1e-14)
    tree.update(np.arange(1, 1237), 0.0)
    tree.update(0, 1e-8)
    assert tree.total == 1e-8


@pytest.mark.parametrize(
    ("indices", "values"),
    [([0, 1], [5, bad]) for bad in (np.nan, np.inf, -1e-9)]
    + [([0, 3], [5, 5]), ([0, -1], [5, 5]), ([0, 1], [5, 5, 5]), ([0.5], [5])],
)
def test_bad_input_raises_and_changes_nothing(indices, values):
    tree = SumTree(3)
    tree.update([0, 1, 2], [1, 2, 3])
    with pytest.raises(UserError):
        tree.update(indices, values)
    assert (tree.leaves.tolist(), tree.total) == ([1, 2, 3], 6)


def test_an_empty_tree_has_nothing_to_find():
    with pytest.raises(UserError, match="positive value"):
        SumTree(4).find([0.0])
