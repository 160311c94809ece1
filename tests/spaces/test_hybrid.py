"""Actions with both discrete and continuous parts."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_lab.common.spaces.actions import make_action_adapter
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions

SPACE = spaces.Dict(
    [
        ("speed", spaces.Box(0, 10, (2,))),
        ("gear", spaces.Discrete(3, start=-1)),
        ("extra", spaces.Tuple([spaces.Box(-4, 0, ()), spaces.MultiBinary(2)])),
    ]
)


def make_adapter(space, takes="hybrid"):
    return make_action_adapter(space, takes, rescales=False, may_widen_dtype=False)


def test_hybrid_vector_decodes_to_the_environment_action():
    adapter, vectors = make_adapter(SPACE), np.float32([[2, 1, 0, -1, 0.5, 0]])
    assert (adapter.space.nvec, adapter.space.continuous_size) == ((3, 2, 2), 3)
    [action] = adapter(vectors)
    assert SPACE.contains(action)
    assert (action["speed"].tolist(), action["gear"]) == ([0, 7.5], 1)
    assert [part.tolist() for part in action["extra"]] == [-2, [1, 0]]
    assert adapter.columns(torch.from_numpy(vectors), torch).tolist() == [[0, 7.5, 1, -2, 1, 0]]


def test_other_spaces_are_not_enumerated():
    assert make_adapter(spaces.MultiDiscrete([10] * 30)) is None
    integers = spaces.Box(1, 30, (9,), np.int64)
    assert make_adapter(integers, "masked hybrid").space == spaces.MultiDiscrete([30] * 9)
    assert isinstance(make_adapter(integers).space, spaces.Box)


def test_masks_have_one_part_for_each_discrete_factor():
    codec = FlatActions(SPACE)
    assert codec.factors.tolist() == FlatActions(make_adapter(SPACE).space).factors.tolist() == [3, 2, 2]
    masks = codec.validate_playable_masks([[1, 0, 0, 0, 1, 1, 0]] * 20, 20)
    for action in codec.random(np.random.default_rng(0), masks):
        assert SPACE.contains(action)
        assert (action["gear"], action["extra"][1].tolist()) == (-1, [1, 0])
    with pytest.raises(UserError, match="must have 7 entries"):
        codec.validate_playable_masks(np.ones(12), 1)
    with pytest.raises(UserError, match="environment 0 has no legal action"):
        codec.validate_factor_masks([1, 1, 1, 0, 0, 1, 1], 1)


def test_codec_agrees_in_numpy_and_torch():
    codec = FlatActions(spaces.MultiDiscrete([2, 3], start=[1, -1]))
    for flat in (np.array([0, 4]), torch.tensor([0, 4])):
        assert codec.columns(flat).tolist() == [[1, -1], [2, 0]]
        assert codec.encode_columns(codec.columns(flat)).tolist() == [0, 4]
