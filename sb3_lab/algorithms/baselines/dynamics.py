"""A finite task's dynamics, read from its transition table or counted from play, and their optimal values.

A *pair* is ``state * actions + action``.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

TOLERANCE, MAX_SWEEPS = 1e-10, 10_000


class Dynamics(NamedTuple):
    pairs: np.ndarray  # [known], ascending: those of which anything is known
    rewards: np.ndarray  # [known]: the mean reward
    successors: sparse.csr_array  # [known, states]: probabilities; what a row lacks of 1 is that of terminating

    def backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """The value of each known pair, given those of the states."""
        return self.rewards + gamma * (self.successors @ values)


class Counts(NamedTuple):
    """Each distinct transition that was seen, as ``pair * (states + 1) + next state``; ``states`` is the end."""

    keys: np.ndarray
    visits: np.ndarray
    reward_sums: np.ndarray


def encode_transitions(pairs: np.ndarray, next_states: np.ndarray, terminated: np.ndarray, states: int) -> np.ndarray:
    return pairs * (states + 1) + np.where(terminated, states, next_states)


def merge_counts(parts: Sequence[Sequence[np.ndarray]]) -> Counts:
    keys, visits, reward_sums = (np.concatenate(column) for column in zip(*parts, strict=True))
    distinct, index = np.unique(keys, return_inverse=True)
    return Counts(distinct, np.bincount(index, visits), np.bincount(index, reward_sums))


def estimate_dynamics(counts: Counts, states: int) -> Dynamics:
    pair_of_key, next_states = np.divmod(counts.keys, states + 1)
    pairs, row = np.unique(pair_of_key, return_inverse=True)
    totals, goes_on = np.bincount(row, counts.visits), next_states < states
    entries = (counts.visits / totals[row])[goes_on], (row[goes_on], next_states[goes_on])
    successors = sparse.csr_array(entries, shape=(len(pairs), states))
    return Dynamics(pairs, np.bincount(row, counts.reward_sums) / totals, successors)


def read_dynamics(table: Any, states: int, actions: int) -> Dynamics:
    """From Gymnasium's ``P[state][action]``, a list of (probability, next state, reward, terminated)."""
    rows = [
        (state * actions + action, *outcome)
        for state, by_action in _iterate_items(table)
        for action, outcomes in _iterate_items(by_action)
        for outcome in outcomes
        if outcome[0] > 0
    ]
    pairs, probabilities, next_states, rewards, terminated = (np.array(column) for column in zip(*rows, strict=True))
    return estimate_dynamics(
        Counts(encode_transitions(pairs, next_states, terminated, states), probabilities, probabilities * rewards),
        states,
    )


def _iterate_items(entries: Any) -> Any:
    return entries.items() if isinstance(entries, Mapping) else enumerate(entries)


def iterate_values(dynamics: Dynamics, q: np.ndarray, legal: np.ndarray, gamma: float) -> None:
    """Sweep ``q`` [states, actions] in place to the fixed point over ``legal`` actions. Unknown pairs stay as given."""
    # Only the states that were met take part, and in a large grid those are few.
    met = np.union1d(dynamics.pairs // q.shape[1], dynamics.successors.indices)
    among_met = dynamics._replace(successors=dynamics.successors[:, met])
    indices = dynamics.pairs % q.shape[1], np.searchsorted(met, dynamics.pairs // q.shape[1])
    by_action, allowed = q[met].T.copy(), legal[met].T
    barred = np.where(allowed | ~allowed.any(axis=0), 0.0, -np.inf)
    current = by_action[indices]
    for _ in range(MAX_SWEEPS):
        previous, current = current, among_met.backup((by_action + barred).max(axis=0), gamma)
        by_action[indices] = current
        if np.abs(current - previous).max() <= TOLERANCE * np.abs(current).max():
            break
    q[met] = by_action.T
