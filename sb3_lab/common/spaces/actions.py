"""The actions that a learner chooses among, and how each becomes one of the environment's."""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sb3_lab.common.spaces.structure import (
    HybridBox,
    assemble_batch,
    check_actions,
    get_bounds,
    get_box_columns,
    get_discrete_factors,
    get_finite_factors,
    is_all_boxes,
    is_hybrid,
    is_integer_box,
    iterate_leaves,
    reject_hybrid_actions,
)
from sb3_lab.masks import FlatActions

REACH = 100.0  # how far an action initially goes on a side that has no bound
_MAX_REACH = 1e30  # finite in float32
_REACH_ANGLE = math.asinh(REACH)

ActionSupport = Literal["any", "hybrid", "masked hybrid", "finite", "factors", "one number"]
"""The action spaces that an algorithm supports.

- ``any``: SB3's four spaces.
- ``hybrid``: those and `HybridBox`.
- ``masked hybrid``: the same, but a bounded Box of integers becomes discrete factors, which can be masked.
- ``finite``: SB3's spaces except Box.
- ``factors``: Discrete, from any start, and MultiDiscrete.
- ``one number``: Discrete alone.
"""


class ActionAdapter(ABC):
    """The learner acts in ``space``."""

    def __init__(self, env_space: spaces.Space, space: spaces.Space) -> None:
        self.env_space, self.space = env_space, space
        self.continuous: ContinuousAdapter | None = None
        """The adapter of the continuous columns, which come last."""

    @abstractmethod
    def columns(self, actions: Any, xp: Any = np) -> Any:
        """The environment's numbers ``[n, k]`` for a batch of the learner's actions. ``xp`` is numpy or torch."""

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        return assemble_batch(self.env_space, self.columns(actions))


class OffsetAdapter(ActionAdapter):
    """One factor for each of the environment's, counted from 0."""

    def __init__(self, env_space: spaces.Space) -> None:
        finite = get_finite_factors(env_space)
        assert finite
        counts, starts = finite
        space: spaces.Space = spaces.MultiDiscrete(counts)
        if _is_flat_from_zero(env_space) and not isinstance(env_space, spaces.MultiBinary):
            space = env_space  # only its dtype is unusual
        elif isinstance(env_space, spaces.Discrete):
            space = spaces.Discrete(counts[0])
        super().__init__(env_space, space)
        self._starts = starts

    def columns(self, actions: Any, xp: Any = np) -> Any:
        return actions.reshape(actions.shape[0], len(self._starts)) + xp.asarray(self._starts)


class FlatIndexAdapter(ActionAdapter):
    """One number for each combination of the environment's factors."""

    def __init__(self, env_space: spaces.Space) -> None:
        self._codec = FlatActions(env_space).require_within_limit()
        super().__init__(env_space, spaces.Discrete(self._codec.size))

    def columns(self, actions: Any, xp: Any = np) -> Any:
        return self._codec.columns(actions.reshape(-1))


class ContinuousAdapter(ActionAdapter):
    """One bounded Box of floats for any Boxes. Its actions are rounded where they must be whole, and always clipped.

    A number that has both bounds keeps its units, unless ``rescales``. Any other goes from -1 to 1, and on an open
    side is stretched by sinh, which is fine near 0, or near the one bound, and coarse far away. A linear term,
    initially 0, extends that side beyond `REACH`.
    """

    def __init__(self, env_space: spaces.Space, rescales: bool) -> None:
        parts = [part for _, part in iterate_leaves(env_space)]
        low, high = np.concatenate([get_bounds(part) for part in parts], axis=1)
        is_integer = np.concatenate([np.full(part.low.size, is_integer_box(part)) for part in parts])
        is_open = np.isinf(low) | np.isinf(high)
        anchor = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
        # Half a unit more at each end gives every whole number an equal share.
        first, last = np.where(is_open, -1, low - is_integer / 2), np.where(is_open, 1, high + is_integer / 2)
        keeps_units = ~is_open & (first < last) & (not rescales)
        opens_down, opens_up = np.isinf(low) / 2, np.isinf(high) / 2
        constants = {
            "offset": np.where(is_open, anchor, np.where(keeps_units, 0, (first + last) / 2)),
            "gain": np.where(is_open, 0, np.where(keeps_units, 1, (last - first) / 2)),
            "angle_offset": (opens_up - opens_down) * _REACH_ANGLE,
            "angle_gain": (opens_up + opens_down) * _REACH_ANGLE,
            "extra_reach": np.zeros(len(low)),
            "low": np.concatenate([part.low.ravel().astype(np.float64) for part in parts]),
            "high": np.concatenate([part.high.ravel().astype(np.float64) for part in parts]),
        }
        needs_float64 = (
            any(part.dtype == np.float64 for part in parts) or (is_integer & (np.maximum(-first, last) > 2**22)).any()
        )
        dtype: Any = np.float64 if needs_float64 else np.float32
        shape = env_space.shape or (len(low),)
        limits = (
            np.where(keeps_units, array, end).astype(dtype).reshape(shape) for array, end in ((first, -1), (last, 1))
        )
        space = spaces.Box(next(limits), next(limits), dtype=dtype)
        super().__init__(env_space, env_space if keeps_units.all() and _is_same_box(space, env_space) else space)
        self._constants = {name: values.astype(dtype) for name, values in constants.items()}
        self.continuous, self.is_open_below, self.is_open_above = self, np.isinf(low), np.isinf(high)
        self._is_integer = is_integer if is_integer.any() else None
        self.is_open, self._stretches, self._rescales = is_open, bool(is_open.any()), not keeps_units.all()

    def columns(self, actions: Any, xp: Any = np) -> Any:
        constants = (
            self._constants if xp is np else {name: xp.asarray(array) for name, array in self._constants.items()}
        )
        values = policy_values = actions.reshape(actions.shape[0], len(self.is_open))
        if self._rescales:
            values = constants["offset"] + constants["gain"] * policy_values
        if self._stretches:
            angles = constants["angle_offset"] + constants["angle_gain"] * policy_values
            values = values + _stretch(angles, constants["extra_reach"], xp)
        if self._is_integer is not None:
            values = xp.where(xp.asarray(self._is_integer), xp.round(values), values)
        return xp.minimum(xp.maximum(values, constants["low"]), constants["high"])

    def set_extra_reach(self, extra_reach: np.ndarray) -> None:
        self._constants["extra_reach"][:] = extra_reach

    def double_reach(self, is_selected: np.ndarray) -> np.ndarray:
        """Return the extra reach that doubles the range of the selected columns."""
        extra_reach = self._constants["extra_reach"].astype(np.float64)
        return np.where(is_selected, np.minimum(2 * extra_reach + REACH, _MAX_REACH), extra_reach)

    def reencode_actions(self, actions: np.ndarray, new_extra_reach: np.ndarray) -> None:
        """Change ``actions``, ``[..., columns]``, in place, so that they decode as now under ``new_extra_reach``."""
        constants, grid = self._constants, np.linspace(-1, 1, 4001)
        for column in np.flatnonzero(new_extra_reach != constants["extra_reach"]):
            offset, gain = constants["angle_offset"][column], constants["angle_gain"][column]
            values = _stretch(offset + gain * actions[..., column], constants["extra_reach"][column])
            actions[..., column] = np.interp(values, _stretch(offset + gain * grid, new_extra_reach[column]), grid)


def _stretch(angles: Any, extra_reach: Any, xp: Any = np) -> Any:
    return (xp.exp(angles) - xp.exp(-angles)) / 2 + extra_reach * angles / _REACH_ANGLE


class HybridAdapter(ActionAdapter):
    """Decodes a `HybridBox` into a Dict or Tuple of discrete and continuous parts."""

    def __init__(self, env_space: spaces.Space) -> None:
        factors, is_box = get_discrete_factors(env_space), get_box_columns(env_space)
        assert factors
        boxes = spaces.Tuple(part for _, part in iterate_leaves(env_space) if isinstance(part, spaces.Box))
        super().__init__(env_space, HybridBox(factors.counts, int(is_box.sum())))
        self.continuous = ContinuousAdapter(boxes, rescales=True)
        self._starts = factors.starts.astype(np.float64)
        self._env_order = np.argsort(np.argsort(is_box, kind="stable"))

    def columns(self, actions: Any, xp: Any = np) -> Any:
        factor_count = len(self._starts)
        options = xp.round(actions[:, :factor_count]) + xp.asarray(self._starts)  # float64 holds any start exactly
        assert self.continuous
        values = self.continuous.columns(actions[:, factor_count:], xp)
        values = values.astype(np.float64) if xp is np else values.double()
        return xp.concatenate([options, values], axis=1)[:, xp.asarray(self._env_order)]


def make_action_adapter(
    space: spaces.Space, takes: ActionSupport, rescales: bool, may_widen_dtype: bool
) -> ActionAdapter | None:
    """None where the learner's actions are in ``space`` as they are, or where it is of a kind that it cannot take.

    :param rescales: The learner is to see every continuous action as going from -1 to 1.
    :param may_widen_dtype: It adds noise in float64, as SB3's off-policy algorithms do.
    """
    check_actions(space)
    if takes in ("hybrid", "masked hybrid"):
        if is_hybrid(space):
            return None if isinstance(space, HybridBox) else HybridAdapter(space)
        takes = "finite" if takes == "masked hybrid" and get_finite_factors(space) else "any"
    reject_hybrid_actions(space)
    if takes == "any" and is_all_boxes(space):
        adapter = ContinuousAdapter(space, rescales or not isinstance(space, spaces.Box))
        return adapter if adapter.space is not space or may_widen_dtype or _rounds_past_a_bound(space) else None
    if not get_finite_factors(space) or _is_supported(space, takes):
        return None
    return (
        FlatIndexAdapter(space)
        if takes == "one number" and not isinstance(space, spaces.Discrete)
        else OffsetAdapter(space)
    )


def _is_same_box(box: spaces.Box, other: Any) -> bool:
    return (box.shape, box.dtype) == (other.shape, other.dtype)


def _rounds_past_a_bound(space: Any) -> bool:
    """SB3's ``unscale_action`` at its greatest."""
    return bool((space.low + (space.high - space.low) > space.high).any())


def _is_flat_from_zero(space: spaces.Space) -> bool:
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    is_flat = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.ndim(getattr(space, "nvec", [0])) == 1
    return is_flat and not np.any(vars(space)["start"])


def _is_supported(space: spaces.Space, takes: ActionSupport) -> bool:
    if isinstance(space, spaces.MultiBinary):
        return takes in ("any", "finite") and _is_flat_from_zero(space)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete) or space.dtype != np.int64:
        return False
    if takes == "factors":
        return isinstance(space, spaces.Discrete) or len(space.shape) == 1
    return _is_flat_from_zero(space) and (takes != "one number" or isinstance(space, spaces.Discrete))
