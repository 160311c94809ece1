"""Epsilon-greedy choice, with one draw for each environment and only legal random actions."""

from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from sb3_lab.common.collection.action_repeat import ActionRepeat
from sb3_lab.engine.guards.user_code import is_overridden
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions, sample_legal_actions


class Explorer:
    """Mixes random flat actions into greedy ones. ``weights`` makes some random actions likelier than others."""

    def __init__(self, space: spaces.Space, weights: Sequence[float] | None) -> None:
        self._space, self._flat = space, FlatActions(space)
        self._actions = actions = self._flat.size
        self._weights = None if weights is None else np.asarray(weights, dtype=np.float64)
        if self._weights is not None and not (self._weights.shape == (actions,) and _are_positive(self._weights)):
            raise UserError(f"exploration_weights must be {actions} positive numbers, one an action, not {weights}.")

    def select_actions(
        self,
        rng: np.random.Generator,
        epsilon: float,
        n_envs: int,
        masks: np.ndarray | None,
        get_greedy_actions: Callable[[], np.ndarray],
    ) -> np.ndarray:
        """``get_greedy_actions`` is called only if some environment needs it."""
        if epsilon <= 0:
            return get_greedy_actions()
        if n_envs == 1:
            return self._sample_actions(rng, 1, masks) if rng.random() < epsilon else get_greedy_actions()
        exploring = (rng.random(n_envs) < epsilon).nonzero()[0]
        if len(exploring) == n_envs:
            return self._sample_actions(rng, n_envs, masks)
        actions = get_greedy_actions()
        if len(exploring):
            actions[exploring] = self._sample_actions(rng, len(exploring), None if masks is None else masks[exploring])
        return actions

    def select_repeated_actions(
        self,
        rng: np.random.Generator,
        epsilon: float,
        repeats: np.ndarray,
        repeat: ActionRepeat,
        masks: np.ndarray | None,
        get_greedy_actions: Callable[[], np.ndarray],
    ) -> np.ndarray:
        """A random action lasts for a number of steps drawn by ``repeat``, or until it is illegal.

        ``repeats`` is ``[2, n_envs]``: each one's random action and the steps that it has left, updated in place.
        """
        actions, steps_left = repeats
        if masks is not None:
            steps_left *= masks[np.arange(len(actions)), actions]
        if len(starting := ((rng.random(len(actions)) < epsilon) & (steps_left == 0)).nonzero()[0]):
            actions[starting] = self._sample_actions(rng, len(starting), None if masks is None else masks[starting])
            steps_left[starting] = repeat.sample_durations(rng, starting, len(actions))
        is_repeating = steps_left > 0
        steps_left -= is_repeating
        return actions.copy() if is_repeating.all() else np.where(is_repeating, actions, get_greedy_actions())

    def _sample_actions(self, rng: np.random.Generator, count: int, masks: np.ndarray | None) -> np.ndarray:
        if self._weights is not None:
            # The argmax of weights over exponential variates is a sample in proportion to the weights.
            scores = self._weights / rng.standard_exponential((count, self._actions))
            return (scores if masks is None else np.where(masks, scores, 0)).argmax(axis=1)
        if masks is not None:
            return sample_legal_actions(rng, masks)
        if is_overridden(self._space, "sample"):  # SB3's users keep exploration to legal actions in this way
            return self._flat.from_space(np.array([self._space.sample() for _ in range(count)]))
        return (rng.random(count) * self._actions).astype(np.int64)


def _are_positive(weights: np.ndarray) -> bool:
    return bool(np.all(np.isfinite(weights) & (weights > 0)))
