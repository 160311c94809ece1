"""Observations of any shape as rows of numbers."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_lab.errors import UserError, reject_reset_tuple
from sb3_lab.masks import MASK_KEY


def get_subspaces(space: spaces.Space) -> dict[Any, spaces.Space]:
    """The plain spaces within ``space``, by key or position; None is the key of a plain space itself."""
    if isinstance(space, spaces.Dict):
        return {key: part for key, part in space.spaces.items() if key != MASK_KEY} or dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {None: space}


def get_batch_size(observation: Any, space: spaces.Space) -> int | None:
    """How many observations a batch holds, or None for a single one."""
    reject_reset_tuple(observation)
    key, part = next(iter(get_subspaces(space).items()))
    shape, single = _to_array(observation, key, part).shape, part.shape or ()
    if single not in (shape, shape[1:]):
        raise UserError(f"Expected an observation of shape {single} or a batch of them, not shape {shape}.")
    return None if shape == single else shape[0]


def to_rows(observations: Any, space: spaces.Space) -> np.ndarray:
    """One observation or a batch as [n, columns]: the parts in their order, each flattened, without the mask."""
    parts = get_subspaces(space).items()
    rows = [_to_array(observations, key, part).reshape(-1, math.prod(part.shape or ())) for key, part in parts]
    return rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)


def _to_array(observations: Any, key: Any, part: spaces.Space) -> np.ndarray:
    """SB3 trains on images with their channels first, while ``predict`` may get them last."""
    return maybe_transpose(np.asarray(observations if key is None else observations[key]), part)
