"""Choosing from and learning on a table of action values, for many environments at once.

Masks are bool [n_envs, actions]; with no rows, every action is legal.
"""

import numpy as np

from sb3_lab_envs.jit import njit

NO_MASKS = np.ones((0, 0), bool)


@njit(inline="always")
def _get_max_value(q: np.ndarray, state: int, masks: np.ndarray, env_index: int) -> float:
    best = -np.inf
    for action in range(q.shape[1]):
        if len(masks) == 0 or masks[env_index, action]:
            best = max(best, q[state, action])
    return best


@njit()
def choose_actions(
    q: np.ndarray, states: np.ndarray, masks: np.ndarray, epsilon: float, draws: np.ndarray
) -> np.ndarray:
    """One of the best legal actions, or with chance ``epsilon`` any legal one.

    ``draws`` are in [0, 1): a row of coins for exploring, and a row that picks among the candidates.
    """
    actions, candidates = np.zeros(len(states), np.int64), np.zeros(q.shape[1], np.int64)
    for env_index in range(len(states)):
        minimum = -np.inf if draws[0, env_index] < epsilon else _get_max_value(q, states[env_index], masks, env_index)
        count = 0
        for action in range(q.shape[1]):
            candidates[count] = action
            count += (len(masks) == 0 or masks[env_index, action]) & (q[states[env_index], action] >= minimum)
        actions[env_index] = candidates[int(draws[1, env_index] * count)]
    return actions


@njit()
def q_learning_update(
    q: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    next_states: np.ndarray,
    next_masks: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
    rate: float,
) -> None:
    """Watkins's rule, one environment after another, so that those in the same state all count."""
    targets = np.empty(len(states))
    for env_index in range(len(states)):
        future = -np.inf if terminated[env_index] else _get_max_value(q, next_states[env_index], next_masks, env_index)
        targets[env_index] = rewards[env_index] + (gamma * future if future > -np.inf else 0.0)
    for env_index in range(len(states)):
        q[states[env_index], actions[env_index]] += rate * (
            targets[env_index] - q[states[env_index], actions[env_index]]
        )
