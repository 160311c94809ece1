"""Temporally extended exploration (Dabney et al. 2021). Noise that changes at each step averages out."""

import functools
import math
from typing import NamedTuple

import numpy as np


class ActionRepeat(NamedTuple):
    """Durations up to ``max_duration``, with probabilities in proportion to ``duration ** -power``.

    Only the first ``env_fraction`` of the environments repeat.
    """

    max_duration: int
    power: float = 0.0
    env_fraction: float = 1.0

    def sample_durations(self, rng: np.random.Generator, env_indices: np.ndarray, n_envs: int) -> np.ndarray:
        if self.power:
            durations = _compute_cdf(self.max_duration, self.power).searchsorted(rng.random(len(env_indices))) + 1
        else:
            durations = rng.integers(1, self.max_duration + 1, len(env_indices))
        if self.env_fraction == 1:
            return durations
        return np.where(env_indices < math.ceil(self.env_fraction * n_envs), durations, 1)


@functools.lru_cache(maxsize=8)
def _compute_cdf(max_duration: int, power: float) -> np.ndarray:
    totals = np.cumsum(np.arange(1, max_duration + 1, dtype=np.float64) ** -power)
    return totals / totals[-1]
