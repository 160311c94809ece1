"""The environment of a run that has only a dataset."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError

DATASET_ENV = "Dataset-v0"


class SpacesEnv(gym.Env):
    """Declares spaces, and cannot be stepped. Its keywords are plain data, so that a config can hold them."""

    def __init__(self, observation_shape: list[int], action_low: Any, action_high: Any, discrete: bool = False) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, tuple(observation_shape))
        low, high = np.asarray(action_low), np.asarray(action_high)
        if not discrete:
            self.action_space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        elif low.ndim:
            self.action_space = spaces.MultiDiscrete(high - low + 1, start=low)
        else:
            self.action_space = spaces.Discrete(int(high - low + 1), start=int(low))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return tree_map(lambda rows: rows[0], create_empty_array(self.observation_space)), {}

    def step(self, action: Any) -> Any:
        raise UserError("This run learned from a dataset alone, so it has no environment to step. Give one with --env.")


def describe_spaces(dataset: Dataset) -> dict[str, Any]:
    """The keywords of a `SpacesEnv` for ``dataset``."""
    space: Any = dataset.infer_action_space()
    if isinstance(dataset.observations, dict) or isinstance(space, spaces.MultiBinary):
        raise UserError(f"{dataset.source} has Dict observations or MultiBinary actions, which need --env.")
    discrete = not isinstance(space, spaces.Box)
    if discrete:
        low, high = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    else:
        low, high = space.low, space.high
    shape = list(dataset.observations.shape[1:]) or [1]
    return {"observation_shape": shape, "action_low": low.tolist(), "action_high": high.tolist(), "discrete": discrete}
