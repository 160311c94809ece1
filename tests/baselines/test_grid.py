import numpy as np
import pytest
from gymnasium import spaces

from sb3_lab.algorithms.baselines.grid import Grid
from sb3_lab.errors import DivergenceError, UserError

PLANE = spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf]))


def test_chosen_columns_are_binned_by_hand_and_outliers_go_to_the_outer_bins():
    grid = Grid(PLANE, columns=[1, 0], bins=[3, 4], bounds=[[0, 30], None])
    rows = np.array([[0.0, 0.0], [0.26, 9.0], [0.5, 10.0], [1.0, 1e30], [-5.0, -1e30]])
    assert grid.states_of(rows).tolist() == [0, 1, 6, 11, 0]


def test_unbounded_columns_learn_their_limits():
    grid = Grid(PLANE, None, 2, None)
    grid.widen(np.array([[0.4, 10.0], [0.5, 20.0]]))
    assert grid.limits.tolist() == [[0, 10], [1, 20]]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(24, start=-3),
        spaces.MultiDiscrete([4, 6], start=[1, -1]),
        spaces.Box(np.array([0, -2]), np.array([3, 3]), dtype=np.int64),
        spaces.Tuple([spaces.Discrete(6), spaces.MultiBinary(2)]),
        spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(3), action_mask=spaces.MultiBinary(50)),
    ],
)
def test_each_whole_numbered_observation_has_a_state_of_its_own(space):
    space.seed(0)
    grid = Grid(space, None, None, None)
    assert grid.states == 24
    assert {grid.states_of(space.sample()).item() for _ in range(300)} == set(range(24))


@pytest.mark.parametrize(
    ("columns", "bins", "bounds", "named"),
    [
        ([2], None, None, "columns"),
        ([], None, None, "columns"),
        (None, [3], None, "bins"),
        (None, 0, None, "bins"),
        (None, None, [[0, 1]], "bounds"),
        (None, None, [[1, 0], None], "bounds"),
        (None, None, [[0, np.inf], None], "bounds"),
    ],
)
def test_bad_settings_are_refused_by_name(columns, bins, bounds, named):
    with pytest.raises(UserError, match=named):
        Grid(PLANE, columns, bins, bounds)


def test_a_nan_has_no_state():
    with pytest.raises(DivergenceError, match="Environment 1 "):
        Grid(PLANE, None, 2, None).states_of(np.array([[0, 0], [np.nan, 0]]))


def test_an_image_has_the_same_state_with_its_channels_first_or_last():
    space = spaces.Box(0, 255, (3, 5, 5), np.uint8, seed=0)
    grid, image = Grid(space, [1, 30], None, None), space.sample()
    expected = [256 * int(image[0, 0, 1]) + int(image[1, 1, 0])]
    assert grid.states_of(image).tolist() == grid.states_of(image.transpose(1, 2, 0)).tolist() == expected
