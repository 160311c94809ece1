"""The arithmetic of the normalising layer, against numpy's."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_lab.common.normalization.observations import make_normalizer
from sb3_lab.errors import UserError


def unbounded(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


def outputs(data, shown=None, space=None):
    data = np.asarray(data, np.float32)
    normalizer = make_normalizer(space or unbounded(*data.shape[1:]), True)
    for batch in np.array_split(data, min(7, len(data))):
        normalizer.update(batch)
    return normalizer(torch.tensor(data if shown is None else shown, dtype=torch.float32)).numpy()


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (0, 1e-12), (1e-2, 1e-5), (1e6, 1e3), (-300, 1)])
def test_any_units_give_the_same_standard_scores(shift, scale):
    data = np.random.default_rng(0).normal(size=(500, 2, 3))
    np.testing.assert_allclose(outputs(data * scale + shift), (data - data.mean(0)) / data.std(0), atol=1e-3)


def test_a_constant_is_zero_even_when_it_later_changes():
    assert outputs([[273.15, 0.0]] * 50, [[273.15, 0.0], [300.0, -1e-9]]).tolist() == [[0, 0], [0, 0]]


def test_a_flag_is_0_or_1_however_rare_and_in_any_units():
    flags = np.zeros((10_000, 1))
    flags[17] = 1
    assert np.array_equal(outputs(flags), flags)
    np.testing.assert_allclose(outputs(flags * 1e-3 + 0.25), flags, atol=1e-6)
    assert outputs([[1, 0]] * 3, [[1, 0], [0, 1]], spaces.Box(0, 1, (2,))).tolist() == [[1, 0], [0, 1]]


def test_outliers_are_clipped_and_values_that_are_not_finite_are_not_counted():
    result = outputs([[1.0], [np.nan], [2.0], [np.inf], [3.0]], [[2.0], [3.0], [-1e9]])
    np.testing.assert_allclose(result[:, 0], [0, 1.5**0.5, -10], rtol=1e-6)


def test_with_no_data_it_goes_by_the_bounds_and_leaves_out_what_has_none():
    largest = np.finfo(np.float32).max
    low, high = np.float32([200, 0, -np.inf, -largest, 5]), np.float32([400, 1, np.inf, largest, 5])
    normalizer = make_normalizer(spaces.Box(low, high), True)
    normalizer.start_from_bounds()
    assert normalizer(torch.tensor([[350.0, 1, 7, 7, 5]])).tolist() == [[0.5, 1, 0, 0, 0]]


def test_only_boxes_with_units_are_chosen():
    parts = {
        "a.b": unbounded(2),
        "count": spaces.Box(0, 9, (1,), np.int64),
        "action_mask": spaces.Box(0, 1, (3,)),
        "grid": spaces.Box(0, 255, (1, 8, 8), np.uint8),
        "image": spaces.Box(0, 255, (1, 84, 84), np.uint8),
        "float image": spaces.Box(0, 1, (1, 8, 8)),
        "flags": spaces.Box(0, 1, (4,), bool),
        "bits": spaces.MultiBinary(3),
        "choice": spaces.Discrete(3),
    }
    assert list(make_normalizer(spaces.Dict(parts), True).by_key) == ["a.b", "count", "grid"]
    assert make_normalizer(parts["image"], True) is None
    causes = {"cuont": "Did you mean 'count'", "action_mask": "no action mask", "choice": "Only a Box"}
    for key, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            make_normalizer(spaces.Dict(parts), True, keys=[key])


def test_an_image_that_is_asked_for_is_standardised_after_the_policy_has_divided_it():
    images = np.random.default_rng(0).integers(256, size=(50, 1, 2, 2), dtype=np.uint8)
    normalizer = make_normalizer(spaces.Dict(eye=spaces.Box(0, 255, (1, 2, 2), np.uint8)), True, keys=["eye"])
    normalizer.update({"eye": images})
    result = normalizer({"eye": torch.tensor(images) / 255})["eye"]
    np.testing.assert_allclose(result, (images - images.mean(0)) / images.std(0), atol=1e-5)
