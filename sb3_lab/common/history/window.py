"""The layout of the history window, and the features that a policy gets from it, in numpy or torch."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from sb3_lab.common.spaces.observations import get_parts_by_key
from sb3_lab.common.spaces.structure import MASK_KEY, Categories, get_finite_factors, is_large_image
from sb3_lab.errors import UserError

HISTORY_KEY = "history_window"
_EXCLUDED_KEYS = (MASK_KEY, "desired_goal")  # a past goal would reveal that the latest one was relabelled


class Encoder:
    """Flattens a batch of one space's values to rows of floats. Categories become one-hot."""

    def __init__(self, space: spaces.Space, dtype: str) -> None:
        self._dtype, self._column_count = dtype, math.prod(space.shape or ())
        self.size, self._columns, self._categories = self._column_count, list[int](), list[int]()
        self.is_continuous = isinstance(space, spaces.Box) and not isinstance(space, Categories)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | Categories):
            for column, (count, start) in enumerate(zip(*get_finite_factors(space) or (), strict=True)):
                self._columns += [column] * count
                self._categories += range(start, start + count)
            self.size = len(self._columns)

    def __call__(self, values: Any) -> Any:
        rows = values.reshape(-1, self._column_count)
        if self._columns:
            rows = rows[:, self._columns] if self._column_count > 1 else rows
            rows = rows == _get_library(rows).asarray(self._categories)
        return rows.to(getattr(torch, self._dtype)) if torch.is_tensor(rows) else rows.astype(self._dtype, copy=False)


class HistoryWindow:
    """A state is ``[n, length, step_size]``, newest step first, and zeros before the start of the episode.

    A step is an observation, the action taken on it, and a 1. Images, masks and goals in a Dict are not part of it.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, length: int) -> None:
        parts = get_parts_by_key(observation_space)
        kept = {key: part for key, part in parts.items() if key not in _EXCLUDED_KEYS and not is_large_image(part)}
        kept = {key: part for key, part in kept.items() if 0 not in part.shape}
        if not kept:
            raise UserError(f"history_length={length} needs observations with numbers. For images, use frame_stack.")
        self.length, self.observation_space, self.keys = length, observation_space, list(kept)
        self.dtype = "float64" if any(part.dtype == np.float64 for part in kept.values()) else "float32"
        self._encoders = {key: Encoder(part, self.dtype) for key, part in kept.items()}
        self.encode_actions = actions = Encoder(action_space, self.dtype)
        self.is_continuous = np.concatenate([[part.is_continuous] * part.size for part in self._encoders.values()])
        self.observation_size = len(self.is_continuous)
        self.step_size = self.observation_size + actions.size + 1
        is_unbounded = np.tile([*self.is_continuous, *[actions.is_continuous] * actions.size, False], length)
        if None in parts:
            self.policy_space: spaces.Space = self._make_box(np.concatenate([self.is_continuous, is_unbounded]))
        else:
            self.policy_space = spaces.Dict([*parts.items(), (HISTORY_KEY, self._make_box(is_unbounded))])

    def _make_box(self, is_unbounded: np.ndarray) -> spaces.Box:
        """The normalizer leaves inputs from 0 to 1 as flags."""
        low, high = np.where(is_unbounded, [[-np.inf], [np.inf]], [[0], [1]]).astype(self.dtype)
        return spaces.Box(low, high, dtype=np.dtype(self.dtype).type)

    def make_state(self, row_count: int) -> np.ndarray:
        return np.zeros((row_count, self.length, self.step_size), self.dtype)

    def encode_observations(self, observations: Any) -> Any:
        rows = [encode(observations if key is None else observations[key]) for key, encode in self._encoders.items()]
        return rows[0] if len(rows) == 1 else _get_library(rows[0]).concatenate(rows, axis=1)

    def encode_steps(self, observations: Any, actions: Any) -> Any:
        """``actions`` are as the replay buffer holds them: continuous ones go from -1 to 1."""
        rows = self.encode_observations(observations)
        library = _get_library(rows)
        return library.concatenate([rows, self.encode_actions(actions), library.ones_like(rows[:, :1])], axis=1)

    def push_step(self, state: Any, observations: Any, actions: Any) -> Any:
        """Return the next state."""
        steps = self.encode_steps(observations, actions)[:, None]
        return _get_library(state).concatenate([steps, state], axis=1)[:, : self.length]

    def compute_inputs(self, observations: Any, state: Any) -> Any:
        """Return a batch of ``policy_space``: the latest observations, then each past step.

        A continuous value is given as its difference from the following step, so that it is standardised on its own.
        """
        library, latest, size = _get_library(state), self.encode_observations(observations), self.observation_size
        following = library.concatenate([latest[:, None], state[:, :, :size]], axis=1)[:, : self.length]
        weights = state[:, :, -1:] * library.asarray(self.is_continuous.astype(self.dtype))
        steps = library.concatenate([state[:, :, :size] - following * weights, state[:, :, size:]], axis=2)
        history = steps.reshape(-1, self.length * self.step_size)
        if None in self._encoders:
            return library.concatenate([latest, history], axis=1)
        return {**observations, HISTORY_KEY: history}


def _get_library(values: Any) -> Any:
    return np if isinstance(values, np.ndarray) else torch
