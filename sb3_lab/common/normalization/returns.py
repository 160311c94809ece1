"""How large the discounted returns of a task are, which sets the reward scale and a distribution's support.

A reward is an outlier if it dwarfs all others and does not recur. That is known only in hindsight, so the statistics
are kept in several tracks: track ``k`` counts the rewards of the ``k`` steps with the largest rewards as 0.
"""

import math
from typing import Any, Self

import numpy as np

from sb3_lab_envs.jit import njit

# Rows of `running`: the episode's discounted sum of rewards, and the least and greatest such sum since any step.
SUM, LEAST, GREATEST = range(3)
# Rows of `totals`. PEAK is the largest absolute reward in a track.
COUNT, MEAN, SQUARES, LOWEST, HIGHEST, PEAK = range(6)
LARGEST_SCALED_RETURN = 5.0
# Room for a better policy than any so far, and for the order of rewards, which the running sums take backwards.
SPAN_MARGIN = 1.25
MAX_OUTLIER_STEPS = 16  # a large reward that occurs more often is part of the task
OUTLIER_RATIO = 30.0  # the minimum ratio of an outlier to the next largest reward
_TRACK_COUNT = MAX_OUTLIER_STEPS + 1
# Entries of `shortfall`: the largest reward so far or 0, and the recent mean of sqrt(that - reward).
MAX_REWARD, MEAN_ROOT = range(2)
_RECENCY = 8  # the mean weighs step t by t ** (_RECENCY - 1)
_MIN_ATOM_WIDTH, _MAX_ATOM_WIDTH = 0.02, 20.0


class ReturnStatistics:
    """``state`` holds its arrays, and an earlier one may be given to resume from. Most have a track axis last."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {"running": (), "totals": np.zeros(5)}
        if np.ndim(state["totals"]) == 1:
            state = _expand_single_track(state)
        self._running = np.array(state["running"], np.float64).reshape(3, -1, _TRACK_COUNT)
        self._totals = np.array(state["totals"], np.float64).reshape(6, _TRACK_COUNT)
        self._shortfall = np.array(state.get("shortfall", (0, 0)), np.float64)
        self.state = {"running": self._running, "totals": self._totals, "shortfall": self._shortfall}

    @classmethod
    def from_moments(cls, moments: Any, episode_returns: np.ndarray) -> Self:
        """Continue from SB3's ``RunningMeanStd`` of returns, whose extremes are estimated."""
        count, mean, variance = float(moments.count), float(moments.mean), float(moments.var)
        reach = LARGEST_SCALED_RETURN * math.sqrt(variance)
        totals = [count, mean, variance * count, min(mean - reach, 0), max(mean + reach, 0)]
        return cls({"running": [episode_returns] * 3, "totals": totals})

    @property
    def is_empty(self) -> bool:
        return not self._totals[COUNT, 0]

    def restart(self, n_envs: int) -> None:
        self._running = self.state["running"] = np.zeros((3, n_envs, _TRACK_COUNT))

    def add(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]], gamma: float) -> None:
        if len(rewards) != self._running.shape[1]:
            self.restart(len(rewards))
        _update_shortfall(self._shortfall, rewards, self._totals[COUNT, 0])
        if _add_rewards(self._running, self._totals, rewards, dones, gamma):
            for index in dones.nonzero()[0].tolist():
                # Values are bootstrapped through a time limit, so they can grow as if the episode went on.
                self._running[: 1 if infos[index].get("TimeLimit.truncated") else None, index] = 0

    def count_outliers(self) -> int:
        """The number of steps whose rewards are currently left out."""
        return _count_outliers(self._totals)

    def get_moments(self) -> tuple[float, float]:
        """The mean and variance of the discounted returns."""
        count, mean, squares, *_ = self._get_totals()
        return mean, squares / count

    def get_episode_returns(self) -> np.ndarray:
        """The discounted sum of rewards so far in each environment's episode."""
        return self._running[SUM, :, self.count_outliers()].copy()

    def reward_scale(self) -> float:
        """It gives returns a deviation of 1, unless the largest would then pass 5 (Lee et al. 2025, SimbaV2)."""
        count, _, squares, lowest, highest, _ = self._get_totals()
        largest = max(-lowest, highest)
        return 1 / max(math.sqrt(squares / count), largest / LARGEST_SCALED_RETURN) if largest else 1.0

    def span(self) -> tuple[float, float]:
        """An interval that holds 0, and the return from any step so far."""
        totals = self._get_totals()
        return SPAN_MARGIN * totals[LOWEST], SPAN_MARGIN * totals[HIGHEST]

    def get_concentration(self, gamma: float) -> tuple[float, float]:
        """The centre and width for `Support.concentrate`, in scaled returns.

        A policy that holds a set-point earns nearly the largest reward at every step, and its values differ by far
        less than an even support's spacing. So the centre is the return of that reward, and the width shrinks with
        the recent rewards' shortfall from it. A shortfall of the order of the support leaves the spacing almost even.
        """
        max_reward, mean_root = self._shortfall.tolist()
        scale = self.reward_scale() / max(1 - gamma, 1e-3)
        center = min(scale * max_reward, LARGEST_SCALED_RETURN)
        shortfall = scale * (mean_root**2 + max_reward) - center
        return center, min(max(shortfall**2, _MIN_ATOM_WIDTH), _MAX_ATOM_WIDTH)

    def _get_totals(self) -> list[float]:
        return self._totals[:, self.count_outliers()].tolist()


def _expand_single_track(state: dict[str, Any]) -> dict[str, np.ndarray]:
    """Older files have one track. Their rewards all count as ordinary, with the largest return for their peak."""
    totals = np.asarray(state["totals"], np.float64)
    arrays = {"running": state["running"], "totals": [*totals, max(-totals[LOWEST], totals[HIGHEST])]}
    return {name: np.repeat(np.asarray(array)[..., None], _TRACK_COUNT, axis=-1) for name, array in arrays.items()}


@njit(error_model="numpy")
def _count_outliers(totals: np.ndarray) -> int:
    """The rank of the last large gap among the peaks. One small reward among zeros is no evidence of a scale."""
    peaks = totals[PEAK]
    for track in range(_TRACK_COUNT - 1, 0, -1):
        if peaks[track - 1] > OUTLIER_RATIO * peaks[track] and peaks[min(2 * track, _TRACK_COUNT - 1)] > 0:
            return track
    return 0


@njit(error_model="numpy")
def _update_shortfall(shortfall: np.ndarray, rewards: np.ndarray, count: float) -> None:
    """The root discounts transients, such as the approach to a set-point."""
    for index in range(len(rewards)):
        reward, rate = np.float64(rewards[index]), _RECENCY / (count + index + _RECENCY)
        shortfall[MAX_REWARD] = max(shortfall[MAX_REWARD], reward)
        shortfall[MEAN_ROOT] += rate * (math.sqrt(shortfall[MAX_REWARD] - reward) - shortfall[MEAN_ROOT])


@njit(error_model="numpy")
def _add_rewards(running: np.ndarray, totals: np.ndarray, rewards: np.ndarray, dones: np.ndarray, gamma: float) -> bool:
    """Array expressions and slice assignments here would take numba several seconds to compile."""
    peak, rank, has_ended = 0.0, 0, False
    for env_index in range(len(rewards)):
        peak, has_ended = max(peak, abs(np.float64(rewards[env_index]))), has_ended or dones[env_index] != 0
    for track in range(_TRACK_COUNT):
        rank += totals[PEAK, track] >= peak
    for track in range(_TRACK_COUNT - 1, rank, -1):  # these now leave out this step, and one earlier step fewer
        for row in range(len(running)):
            for env_index in range(len(rewards)):
                running[row, env_index, track] = running[row, env_index, track - 1]
        for row in range(len(totals)):
            totals[row, track] = totals[row, track - 1]
    if rank < _TRACK_COUNT:
        totals[PEAK, rank] = peak
    for env_index in range(len(rewards)):
        for track in range(_TRACK_COUNT):
            reward = np.float64(rewards[env_index]) if track <= rank else 0.0
            total = running[SUM, env_index, track] = gamma * running[SUM, env_index, track] + reward
            least = running[LEAST, env_index, track] = min(gamma * running[LEAST, env_index, track], 0.0) + reward
            greatest = max(gamma * running[GREATEST, env_index, track], 0.0) + reward
            running[GREATEST, env_index, track] = greatest
            totals[COUNT, track] += 1
            deviation = total - totals[MEAN, track]
            totals[MEAN, track] += deviation / totals[COUNT, track]
            totals[SQUARES, track] += deviation * (total - totals[MEAN, track])
            totals[LOWEST, track] = min(totals[LOWEST, track], least)
            totals[HIGHEST, track] = max(totals[HIGHEST, track], greatest)
    return has_ended
