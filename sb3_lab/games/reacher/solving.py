"""Reacher's own rule for "solved": a mean of 30 over all arms and 100 consecutive episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sb3_lab.config.settings import Config
from sb3_lab.errors import format_count

GOAL, WINDOW = 30.0, 100


@dataclass(frozen=True)
class ArmScores:
    """One entry for each episode that all arms have finished. Episodes are numbered from 1."""

    arms: int
    means: np.ndarray
    seconds: np.ndarray

    @classmethod
    def of(cls, returns: np.ndarray, seconds: np.ndarray, arms: int) -> ArmScores:
        """Group single arms' episodes, which all have one length and so end together."""
        count = len(returns) // arms * arms
        return cls(arms, returns[:count].reshape(-1, arms).mean(axis=1), seconds[arms - 1 : count : arms])

    @property
    def averages(self) -> np.ndarray:
        """The mean of the last 100 episodes at each episode, or of all so far before the 100th."""
        counts = np.minimum(np.arange(1, len(self.means) + 1), WINDOW)
        totals = np.cumsum(self.means)
        return (totals - np.concatenate([np.zeros(WINDOW), totals])[: len(totals)]) / counts

    @property
    def first_past_goal(self) -> int | None:
        return _find_first_episode(self.means >= GOAL)

    @property
    def solved_at(self) -> int | None:
        return _find_first_episode((self.averages >= GOAL) & (np.arange(len(self.means)) >= WINDOW - 1))

    def describe(self) -> list[str]:
        mean, played = f"The {self.arms}-arm mean", format_count(len(self.means), "episode")
        if (first := self.first_past_goal) is None:
            return [f"{mean} did not reach {GOAL:g} in {played}."]
        passed = f"{mean} first passed {GOAL:g} in episode {first}, after {self.seconds[first - 1]:.0f} s."
        rule = f"a mean of {GOAL:g} over {WINDOW} consecutive episodes"
        if (solved := self.solved_at) is None:
            return [passed, f"Not solved in {played}: that takes {rule}."]
        return [passed, f"Solved at episode {solved} ({rule}; this run has {self.averages[solved - 1]:.2f})."]

    def draw(self, axes: Any) -> None:
        numbers = np.arange(1, len(self.means) + 1)
        axes.plot(numbers, self.means, ".-", markersize=3, label=f"{self.arms}-arm mean")
        axes.plot(numbers, self.averages, label=f"average of the last {WINDOW} episodes")
        axes.axhline(GOAL, color="dimgray", linestyle="--", linewidth=1, label=f"goal of {GOAL:g}")
        if self.solved_at:
            axes.axvline(self.solved_at, color="dimgray", linestyle=":", label=f"solved at episode {self.solved_at}")
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="episode", ylabel="score")


def _find_first_episode(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) + 1 if flags.any() else None


def compute_arm_scores(config: Config, episodes: dict[str, np.ndarray]) -> ArmScores:
    """The scores of a run, from the columns of its monitor file."""
    return ArmScores.of(episodes["r"], episodes["t"], config.n_envs)
