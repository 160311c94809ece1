"""Reading legal-action masks from an environment, by any of the three conventions in use."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_lab.common.spaces.structure import MASK_KEY as MASK_KEY
from sb3_lab.common.spaces.structure import (
    assemble_batch,
    get_box_columns,
    get_discrete_factors,
    is_hybrid,
    iterate_leaves,
)
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError

MaskSource = Literal["observation", "info", "method"]
MAX_COMBINATIONS = 100_000  # combinations of factors that a learner may value one by one


class FlatActions:
    """The action codec: numbers the actions of a finite space from 0, the last factor fastest.

    For a hybrid space it describes the masks of the discrete factors, which are never combined.
    """

    def __init__(self, space: spaces.Space) -> None:
        finite = get_discrete_factors(space)
        assert finite
        self.space, self.factors, self.starts, self.size = space, finite.counts, finite.starts, finite.combinations
        self.factored, self.is_hybrid = not isinstance(space, spaces.Discrete), is_hybrid(space)
        self.is_identity = not self.factored and not self.starts.any() and space.dtype == np.int64
        self.is_within_limit = not self.is_hybrid and (self.size <= MAX_COMBINATIONS or not self.factored)

    def require_within_limit(self) -> Self:
        if not self.is_within_limit:
            raise UserError(
                f"The action's {len(self.factors)} factors have about 10^{math.log10(self.size):.0f} combinations. "
                f"This algorithm supports at most {MAX_COMBINATIONS:,}. Use ppo, or maskable-ppo with masks."
            )
        return self

    @functools.cached_property
    def strides(self) -> np.ndarray:
        return self.size // np.cumprod(self.factors)

    def columns(self, flat: Any) -> Any:
        """Flat indices ``[n]`` as the value of each factor, ``[n, factors]``, in numpy or torch."""
        strides, factors, starts = _convert_like(flat, self.strides, self.factors, self.starts)
        return flat[:, None] // strides % factors + starts

    def encode_columns(self, columns: Any) -> Any:
        """The inverse of `columns`: int64 ``[n, factors]`` as flat indices ``[n]``."""
        strides, starts = _convert_like(columns, self.strides, self.starts)
        return ((columns - starts) * strides).sum(1)

    def to_space(self, flat: np.ndarray) -> np.ndarray:
        """Flat numbers ``[n]`` as a batch of the space's actions."""
        return flat if self.is_identity else assemble_batch(self.space, self.columns(flat))

    def from_space(self, actions: Any) -> np.ndarray:
        """The inverse, for a space of arrays."""
        return self.encode_columns(np.reshape(actions, (-1, len(self.factors))).astype(np.int64))

    def random(self, rng: np.random.Generator, masks: np.ndarray) -> np.ndarray:
        """A legal action of the space for each row that `playable_masks` gave."""
        if self._is_joint(masks):
            return self.to_space(sample_legal_actions(rng, masks))
        options = (
            np.stack([sample_legal_actions(rng, part) for part in self._split_by_factor(masks)], axis=1) + self.starts
        )
        if not self.is_hybrid:
            return assemble_batch(self.space, options)
        boxes = spaces.flatten_space(
            spaces.Tuple(p for _, p in iterate_leaves(self.space) if isinstance(p, spaces.Box))
        )
        boxes.seed(int(rng.integers(2**31)))
        is_box = get_box_columns(self.space)
        columns = np.empty((len(masks), len(is_box)))
        columns[:, ~is_box], columns[:, is_box] = options, np.array([boxes.sample() for _ in masks])
        return assemble_batch(self.space, columns)

    def _is_joint(self, masks: np.ndarray) -> bool:
        return masks.shape[1] == self.size and not self.is_hybrid

    @functools.cached_property
    def _factor_offsets(self) -> np.ndarray:
        return np.cumsum(self.factors) - self.factors

    @functools.cached_property
    def _empty_part(self) -> bytes:
        return bytes(int(self.factors.min()))

    @functools.cached_property
    def option_count(self) -> int:
        return int(self.factors.sum())

    def _split_by_factor(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, self._factor_offsets[1:], axis=1)

    def to_joint_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        """Return bool ``[n_envs, size]``, from joint masks or from MaskablePPO's masks of one factor after another.

        Those stay as they are where the combinations are past the limit.
        """
        rows = to_mask_array(masks)
        if self.is_hybrid:
            return self._reshape_factor_masks(rows, n_envs)
        if rows.size == n_envs * self.size:
            return rows.reshape(n_envs, self.size)
        if rows.size != n_envs * self.option_count:
            alternative = f", or {self.factors.sum()} for the values of one factor after another" * self.factored
            raise UserError(
                f"An action mask must have one entry for each of the {self.size} actions{alternative}, "
                f"but the masks of {n_envs} environment(s) have shape {rows.shape}."
            )
        rows = rows.reshape(n_envs, -1)
        return join_factors(self._split_by_factor(rows)) if self.is_within_limit else rows

    def validate_playable_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        """As `joint_masks`, for states in which a move must be made."""
        joint = self.to_joint_masks(masks, n_envs)
        _check_playable([joint] if self._is_joint(joint) else self._split_by_factor(joint))
        return joint

    def validate_factor_masks(self, masks: Any, n_envs: int) -> np.ndarray:
        """Return bool ``[n_envs, sum(factors)]``, one part for each factor, with a legal option in every part."""
        rows = self._reshape_factor_masks(to_mask_array(masks), n_envs)
        # A factor with no legal option is a run of zero bytes, and searching for one is faster than a reduction.
        if self._empty_part in rows.tobytes() and not np.logical_or.reduceat(rows, self._factor_offsets, axis=1).all():
            _check_playable(self._split_by_factor(rows))
        return rows

    def _reshape_factor_masks(self, rows: np.ndarray, n_envs: int) -> np.ndarray:
        if rows.size != n_envs * self.option_count:
            raise UserError(
                f"An action mask must have {self.factors.sum()} entries, one for each option of each discrete factor, "
                f"but the masks of {n_envs} environment(s) have shape {rows.shape}."
            )
        return rows.reshape(n_envs, -1)


def _check_playable(parts: list[np.ndarray]) -> None:
    is_playable = functools.reduce(np.logical_and, [part.any(axis=1) for part in parts])
    if not is_playable.all():
        raise UserError(
            f"The action mask of environment {is_playable.argmin()} has no legal action though its episode goes on. "
            "End the episode there, or add a pass action."
        )


def _convert_like(values: Any, *constants: np.ndarray) -> Sequence[Any]:
    """``constants`` as tensors on the device of ``values``, if that is a tensor."""
    return constants if isinstance(values, np.ndarray) else [values.new_tensor(array.tolist()) for array in constants]


def to_mask_array(masks: Any) -> np.ndarray:
    """As bool. Gymnasium's own masks for several factors are a tuple or dict, whose parts may differ in length."""
    if type(masks) is np.ndarray:
        return masks.astype(bool)
    if isinstance(masks, dict):
        masks = list(masks.values())
    if isinstance(masks, (tuple, list)) and not (_can_stack(masks) or isinstance(masks[0], int | float | np.generic)):
        return np.concatenate([to_mask_array(part).ravel() for part in masks])
    return np.asarray(masks).astype(bool)


def _can_stack(parts: Sequence[Any]) -> bool:
    if type(first := parts[0]) is not np.ndarray:
        return False
    return len(parts) == 1 or all(type(part) is np.ndarray and part.shape == first.shape for part in parts)


def join_factors(factors: Sequence[Any]) -> Any:
    """The joint mask ``[n, size]`` of bool arrays or tensors, ``[n, choices]`` for each factor."""
    joint, *others = factors
    for factor in others:
        joint = (joint[:, :, None] & factor[:, None, :]).reshape(len(factor), -1)
    return joint


def resolve_predict_masks(
    actions: FlatActions | None, trained_with: MaskSource | None, observation: Any, given: Any, n_envs: int
) -> np.ndarray | None:
    """The masks that ``predict`` must obey: those ``given``, else the observation's own."""
    if given is None and isinstance(observation, dict):
        given = observation.get(MASK_KEY)
    if given is None and trained_with:
        raise UserError(
            "This agent was trained with action masks. Pass action_masks= to predict(), "
            "or evaluate it with sb3_lab.evaluate_policy."
        )
    return None if given is None or actions is None else actions.validate_playable_masks(given, n_envs)


def sample_legal_actions(rng: np.random.Generator, masks: np.ndarray) -> np.ndarray:
    """Draw one flat action for each row of bool ``[n, actions]``, uniformly among the legal ones."""
    counts = masks.sum(axis=1)
    picks = counts.cumsum() - counts + rng.integers(counts)
    return np.flatnonzero(masks)[picks] % masks.shape[1]


class MaskInInfo(TransparentWrapper):
    """Copies ``action_masks()`` into ``info``, where an episode's last mask survives the automatic reset."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, self._add_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info if terminated else self._add_mask(info)

    def _add_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, MASK_KEY: to_mask_array(self.env.get_wrapper_attr("action_masks")())}


class MaskAsMethod(gym.Wrapper):
    """Gives ``action_masks()``, which is all that MaskablePPO asks for, from the observation or ``info``."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_mask",)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._store_mask(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            self._store_mask(observation, info)
        return observation, reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        return self._mask

    def _store_mask(self, observation: Any, info: dict[str, Any]) -> None:
        holder = observation if has_observed_mask(self.observation_space) else info
        if MASK_KEY not in holder:
            raise UserError(f"info[{MASK_KEY!r}] is missing. Return it from every reset() and step().")
        self._mask = to_mask_array(holder[MASK_KEY]).ravel()


def has_observed_mask(observation_space: spaces.Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces


def read_initial_mask(env: gym.Env) -> np.ndarray | None:
    """Reset ``env``, and return the mask that it then gives by any of the conventions."""
    if get_discrete_factors(env.action_space) is None:
        return None
    observation, info = env.reset(seed=0)
    if has_observed_mask(env.observation_space):
        return to_mask_array(observation[MASK_KEY])
    if env.has_wrapper_attr("action_masks"):
        return to_mask_array(env.get_wrapper_attr("action_masks")())
    return to_mask_array(info[MASK_KEY]) if MASK_KEY in info else None


class MaskReader:
    """Follows the masks of a ``VecEnv``, as bool ``[n_envs, size]``, or ``None`` where it has none.

    ``source`` is final once `current` has been called after a reset, since only then can ``info`` be seen.
    Without ``joins`` the masks stay as the environment lays them out, for a ``predict`` to check.
    """

    def __init__(self, venv: VecEnv, source: MaskSource | None = None, joins: bool = True) -> None:
        self.venv, self._joins = venv, joins
        discrete = get_discrete_factors(venv.action_space) is not None
        self._actions = FlatActions(venv.action_space) if discrete else None
        self.size = self._actions.size if self._actions else 0
        self.source = (self._detect_source() or source) if discrete else None

    def ignore_masks(self) -> None:
        """For a learner that takes whole numbers as continuous."""
        self._actions, self.size, self.source = None, 0, None

    def _detect_source(self) -> MaskSource | None:
        if has_observed_mask(self.venv.observation_space):
            normalizer = unwrap_vec_normalize(self.venv)
            if normalizer and normalizer.norm_obs and MASK_KEY in (normalizer.norm_obs_keys or ()):
                raise UserError(f"VecNormalize would rescale {MASK_KEY!r}. Leave that key out of norm_obs_keys.")
            return "observation"
        if not self.venv.has_attr("action_masks"):
            return None
        base = self.venv.unwrapped
        if self._joins and isinstance(base, DummyVecEnv):  # only a TD target needs an episode's last mask
            base.envs = [env if isinstance(env, MaskInInfo) else MaskInInfo(env) for env in base.envs]
        return "method"

    def current(self, observations: Any) -> np.ndarray | None:
        """The masks just after a reset."""
        infos = self.venv.unwrapped.reset_infos
        if self.source is None and self._actions and MASK_KEY in infos[0]:
            self.source = "info"
        return self._read_masks(observations, infos) if self.source else None

    def after_step(
        self, observations: Any, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The masks to act on now, and those of the states that the step led to.

        They differ in environments that were reset. A last mask that cannot be known is all false.
        """
        if self.source is None:
            if self._actions and MASK_KEY in infos[0]:
                raise UserError(f"step() gives info[{MASK_KEY!r}] but reset() does not. Return it from both.")
            return None, None
        ended = dones.nonzero()[0].tolist()
        latest = list(infos)
        for index in ended:
            latest[index] = self.venv.unwrapped.reset_infos[index]
        masks = self._read_masks(observations, latest)
        if not self._joins:
            return masks, None
        reached = masks.copy() if len(ended) else masks
        for index in ended:
            reached[index] = self._read_final_mask(infos[index])
        return masks, reached

    def _read_masks(self, observations: Any, infos: list[dict[str, Any]]) -> np.ndarray:
        assert self._actions
        if self.source == "observation":
            masks = observations[MASK_KEY]
        elif self.source == "method":
            masks = self.venv.env_method("action_masks")
        elif all(MASK_KEY in info for info in infos):
            masks = [info[MASK_KEY] for info in infos]
        else:
            raise UserError(f"info[{MASK_KEY!r}] is missing. Return it from every reset() and step().")
        if not self._joins:
            return to_mask_array(masks).reshape(self.venv.num_envs, -1)
        return self._actions.validate_playable_masks(masks, self.venv.num_envs)

    def _read_final_mask(self, info: dict[str, Any]) -> np.ndarray | bool:
        assert self._actions
        holder = info.get("terminal_observation", {}) if self.source == "observation" else info
        return self._actions.to_joint_masks(holder[MASK_KEY], 1)[0] if MASK_KEY in holder else False
