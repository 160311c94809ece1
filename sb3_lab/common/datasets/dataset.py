"""`Dataset`: logged transitions in the environment's units, whatever their source."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_lab.common.spaces.structure import get_finite_factors
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError

MAX_INFERRED_ACTIONS = 32  # integer actions with more combinations count as continuous
BOUND_TOLERANCE = 1e-6  # of an action's range: the rounding of float32 in a text file


def _locate_transition(index: int, role: str, column: int) -> str:
    return f"transition {index}, {role}[{column}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """One row for each transition, episode after episode. Observations are arrays, or dicts of arrays.

    :param ends: Marks the last transition of each episode, whether it was ``terminated`` or truncated.
    :param action_space: The source's own, if it records one.
    :param costs: Each transition's ``info["cost"]``, which ``max_cost`` needs.
    :param logged_returns: Each episode's return, where that includes a reward whose transition is incomplete.
    :param locate: Names a value in the source for an error message, from its row index, role and column index.
    """

    source: str
    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminated: np.ndarray
    ends: np.ndarray
    action_space: spaces.Space | None = None
    costs: np.ndarray | None = None
    logged_returns: np.ndarray | None = None
    locate: Callable[[int, str, int], str] = _locate_transition

    def __post_init__(self) -> None:
        if not len(self):
            raise UserError(f"{self.source} holds no complete transition.")
        for role in ("observation", "action", "reward", "next_observation"):
            for values in get_arrays(getattr(self, f"{role}s")):
                self._reject(role, values, ~(np.abs(values) <= np.finfo(np.float32).max), "a finite float32 value")

    @classmethod
    def from_episodes(cls, source: str, episodes: Sequence[tuple[Any, Any, Any, bool]], **fields: Any) -> Self:
        """Each episode is ``(observations, actions, rewards, terminated)``, with one more observation than actions."""
        if not (episodes := [episode for episode in episodes if len(episode[2])]):
            raise UserError(f"{source} holds no complete transition.")
        observations, actions, rewards, terminations = zip(*episodes, strict=True)
        last_indices = np.cumsum([len(episode) for episode in rewards]) - 1
        ends, terminated = np.zeros((2, last_indices[-1] + 1), bool)
        ends[last_indices], terminated[last_indices] = True, terminations
        before = tree_map(lambda *parts: np.concatenate([part[:-1] for part in parts]), *observations)
        after = tree_map(lambda *parts: np.concatenate([part[1:] for part in parts]), *observations)

        def locate(index: int, role: str, column: int) -> str:
            episode = int(np.searchsorted(last_indices, index))
            return (
                f"episode {episode}, step {index - last_indices[episode] + len(rewards[episode]) - 1}, {role}[{column}]"
            )

        arrays = before, np.concatenate(actions), np.concatenate(rewards), after, terminated, ends
        return cls(source, *arrays, locate=locate, **fields)

    def __len__(self) -> int:
        return len(self.rewards)

    @functools.cached_property
    def episode_starts(self) -> np.ndarray:
        return np.concatenate([[0], np.flatnonzero(self.ends[:-1]) + 1])

    @property
    def episode_lengths(self) -> np.ndarray:
        return np.diff(self.episode_starts, append=len(self))

    @property
    def episode_returns(self) -> np.ndarray:
        if self.logged_returns is not None:
            return self.logged_returns
        return np.add.reduceat(self.rewards.astype(np.float64), self.episode_starts)

    @property
    def episode_limit(self) -> int | None:
        """The longest episode's length, if some episode was truncated."""
        return int(self.episode_lengths.max()) if (self.ends & ~self.terminated).any() else None

    def compute_digest(self) -> str:
        """A hash of the values, which another encoding of the same file shares."""
        digest = hashlib.sha256()
        fields = self.observations, self.actions, self.rewards, self.next_observations, self.terminated, self.ends
        for field in fields if self.costs is None else (*fields, self.costs):
            for values in get_arrays(field):
                digest.update(np.ascontiguousarray(values).data)
        return f"sha256-{digest.hexdigest()[:16]}"

    def infer_action_space(self) -> spaces.Space:
        """The source's own. Otherwise a few integers are discrete, and other actions keep their logged range."""
        if self.action_space is not None:
            return self.action_space
        actions = self.actions.reshape(len(self), -1).astype(np.float64)
        low, high = actions.min(axis=0), actions.max(axis=0)
        if len(constant := np.flatnonzero(low == high)):
            raise UserError(
                f"{self.source}: the action in {self.locate(0, 'action', constant[0])} is {low[constant[0]]:g} in "
                "every row, so its range is unknown. Give --env, or leave that column out."
            )
        if (actions % 1).any() or (high - low + 1).prod() > MAX_INFERRED_ACTIONS:
            return spaces.Box(low.astype(np.float32), high.astype(np.float32))
        counts, starts = (high - low + 1).astype(np.int64), low.astype(np.int64)
        if len(counts) == 1:
            return spaces.Discrete(counts[0], start=starts[0])
        return spaces.MultiDiscrete(counts, start=starts)

    def conform(self, observation_space: spaces.Space, action_space: spaces.Space) -> Self:
        """Return a copy with the observation space's shapes and dtypes, and actions ``[n, k]`` within their bounds."""
        if action_space.shape is None:
            raise UserError(f"A dataset needs actions that are one array, not {action_space}.")
        actions = self._conform_array("action", self.actions, action_space, np.float64).reshape(len(self), -1)
        if isinstance(action_space, spaces.Box):
            low, high = (bound.ravel().astype(np.float64) for bound in (action_space.low, action_space.high))
            margin = BOUND_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
            is_outside = (actions < low - margin) | (actions > high + margin)
            self._reject("action", actions, is_outside, f"a value within the bounds of {action_space}")
            actions = actions.clip(low, high)
        observations = {
            f"{role}s": self._conform_observations(role, getattr(self, f"{role}s"), observation_space)
            for role in ("observation", "next_observation")
        }
        return dataclasses.replace(self, actions=actions, **observations)

    def _conform_observations(self, role: str, values: Any, space: spaces.Space) -> Any:
        if not isinstance(space, spaces.Dict):
            if isinstance(values, dict):
                raise UserError(f"{self.source} has observations with the keys {list(values)}; expected {space}.")
            return self._conform_array(role, values, space, space.dtype)
        if not isinstance(values, dict):  # a table lists the parts' columns in the order of the keys
            sizes = [math.prod(part.shape or ()) for part in space.values()]
            parts = np.split(values.reshape(len(self), -1), np.cumsum(sizes[:-1]), axis=1)
            values = dict(zip(space, parts, strict=True))
        if values.keys() != space.keys():
            raise UserError(f"{self.source} has observations with the keys {list(values)}; expected {list(space)}.")
        return {key: self._conform_array(role, values[key], part, part.dtype) for key, part in space.items()}

    def _conform_array(self, role: str, values: np.ndarray, space: spaces.Space, dtype: Any) -> np.ndarray:
        shape, row_shape = space.shape or (), values.shape[1:]
        if len(row_shape) == 3 and row_shape != shape == (row_shape[2], *row_shape[:2]):
            values = np.moveaxis(values, 3, 1)  # a policy takes images with the channels first
        elif row_shape != shape and not (len(row_shape) <= 1 and math.prod(row_shape) == math.prod(shape)):
            raise UserError(
                f"{self.source} has an {role} of shape {row_shape}, but the environment's is {shape}. "
                "Check --columns, and any wrapper that changes the space."
            )
        if not isinstance(space, spaces.Box) and (finite := get_finite_factors(space)):
            offsets = values.reshape(len(self), -1) - finite.starts
            is_outside = (offsets % 1 != 0) | (offsets < 0) | (offsets >= finite.counts)
            self._reject(role, values, is_outside, f"a member of {space}")
        elif np.issubdtype(dtype, np.integer) and values.dtype != dtype:
            limits = np.iinfo(dtype)
            self._reject(role, values, values != values.round().clip(limits.min, limits.max), f"a value of {dtype}")
        return np.ascontiguousarray(values.reshape(len(self), *shape), dtype)

    def _reject(self, role: str, values: np.ndarray, is_invalid: np.ndarray, expected: str) -> None:
        if is_invalid.any():
            index, column = divmod(int(is_invalid.argmax()), is_invalid.size // len(self))
            value = np.ravel(values[index])[column]
            raise UserError(
                f"{self.source}, {self.locate(index, role, column)}: the {role} is {value}; expected {expected}."
            )


def get_arrays(values: Any) -> list[np.ndarray]:
    return list(values.values()) if isinstance(values, dict) else [values]
