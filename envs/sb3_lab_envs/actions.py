"""Checks users' actions, and gives them the one array type that a game's kernel is compiled for."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab_envs.jit import njit


class ActionReader:
    """Reads actions into a reused array ``[n_envs, *space.shape]``: float64 for a Box, else int64."""

    def __init__(self, space: spaces.Space, n_envs: int) -> None:
        assert isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete)
        self._space = space
        self._continuous = isinstance(space, spaces.Box)
        self._actions = np.zeros((n_envs, *(space.shape or ())), np.float64 if self._continuous else np.int64)
        self._choices = int(space.n) if isinstance(space, spaces.Discrete) else 0
        self._bounds = np.array(getattr(space, "nvec", [self._choices]), np.int64)

    def read_one(self, action: Any) -> np.ndarray:
        if type(action) in (int, np.int64) and 0 <= action < self._choices:
            self._actions[0] = action
            return self._actions
        return self.read(action)

    def read(self, actions: Any) -> np.ndarray:
        array = np.asarray(actions)
        if array.dtype.kind not in ("fiu" if self._continuous else "iub"):
            raise ValueError(f"Actions of type {array.dtype} are outside the action space {self._space}.")
        self._actions[...] = array if array.shape == self._actions.shape else self._reshape_actions(array)
        env_index = (
            _find_non_finite(self._actions) if self._continuous else _find_out_of_range(self._actions, self._bounds)
        )
        if env_index >= 0:
            raise ValueError(self._format_error(env_index))
        return self._actions

    def _reshape_actions(self, array: np.ndarray) -> np.ndarray:
        if array.squeeze().shape != self._actions.squeeze().shape:
            raise ValueError(f"Expected {len(self._actions)} action(s) of {self._space}, but got shape {array.shape}.")
        return array.reshape(self._actions.shape)

    def _format_error(self, env_index: int) -> str:
        location = f" in environment {env_index}" if len(self._actions) > 1 else ""
        fault = "is not finite" if self._continuous else f"is outside the action space {self._space}"
        return f"The action {self._actions[env_index].tolist()}{location} {fault}."


@njit()
def _find_non_finite(actions: np.ndarray) -> int:
    for env_index in range(actions.shape[0]):
        for part in range(actions.shape[1]):
            if not np.isfinite(actions[env_index, part]):
                return env_index
    return -1


@njit()
def _find_out_of_range(actions: np.ndarray, bounds: np.ndarray) -> int:
    for part in range(len(bounds)):
        for env_index in range(len(actions)):
            if not 0 <= actions.flat[env_index * len(bounds) + part] < bounds[part]:
                return env_index
    return -1
