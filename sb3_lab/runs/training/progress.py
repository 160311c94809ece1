"""How far a run has come: the part of its state that is not the agent's."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from sb3_lab.runs.evaluation.evaluations import Evaluation, decode_evaluations, encode_evaluations


class Clock:
    """Wall seconds of a run, however often it was resumed, with those spent on evaluation told apart."""

    def __init__(self, seconds: float = 0.0, evaluation_seconds: float = 0.0) -> None:
        self.evaluation_seconds = evaluation_seconds
        self._elapsed = seconds + evaluation_seconds
        self._running_since: float | None = None

    @property
    def wall_seconds(self) -> float:
        return self._elapsed + (0.0 if self._running_since is None else time.perf_counter() - self._running_since)

    @property
    def seconds(self) -> float:
        """Spent on training."""
        return max(self.wall_seconds - self.evaluation_seconds, 0.0)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._running_since = time.perf_counter()
        try:
            yield
        finally:
            self._elapsed, self._running_since = self.wall_seconds, None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.evaluation_seconds += time.perf_counter() - start_time


@dataclass
class Progress:
    """``logged_at`` and ``saved_at`` are the steps of the last log row and of the last ``--save-freq`` model."""

    evaluations: list[Evaluation] = field(default_factory=list)
    clock: Clock = field(default_factory=Clock)
    logged_at: int = 0
    saved_at: int = 0
    unlogged: list[tuple[str, Any, tuple[str, ...]]] = field(default_factory=list)  # arguments of `Logger.record`
    random: Evaluation | None = None  # of random play
    feasible_weights: dict[str, Any] | None = None  # of the best evaluation within `max_cost`, at step `feasible_at`
    feasible_at: int | None = None
    restored_from: int | None = None  # that step, once the final agent has taken those weights

    @property
    def evaluated_at(self) -> int:
        return self.evaluations[-1].timesteps if self.evaluations else 0

    @property
    def best(self) -> Evaluation | None:
        """Of equals, the later."""
        return max(reversed(self.evaluations), key=lambda evaluation: evaluation.rank_key, default=None)

    def has_reached(self, target: float | None) -> bool:
        if target is None or not self.evaluations:
            return False
        return self.evaluations[-1].mean_return >= target and not self.evaluations[-1].excess_cost

    @property
    def _feasible(self) -> Evaluation | None:
        return next((evaluation for evaluation in self.evaluations if evaluation.timesteps == self.feasible_at), None)

    def keep_feasible_weights(self, agent: Any) -> None:
        """Call it after each evaluation. Networks that have had no update may still be rebuilt, and are left out."""
        latest, kept = self.evaluations[-1], self._feasible
        if latest.max_cost is None or latest.excess_cost or not agent._n_updates:
            return
        if kept is None or latest.merit >= kept.merit:
            self.feasible_at, self.feasible_weights = latest.timesteps, copy.deepcopy(dict(agent.policy.state_dict()))

    def restore_feasible_weights(self, policy: Any) -> bool:
        """If the last evaluation exceeds ``max_cost``, replace its weights and scores by the best within the limit."""
        if not ((feasible := self._feasible) and (last := self.evaluations[-1]).excess_cost):
            return False
        policy.load_state_dict(self.feasible_weights)
        times = {name: getattr(last, name) for name in ("timesteps", "seconds", "evaluation_seconds")}
        self.evaluations[-1], self.restored_from = replace(feasible, **times), self.feasible_at
        return True

    def get_state(self) -> dict[str, Any]:
        evaluations, random = _encode_state(self.evaluations), self.random and _encode_state([self.random])
        clock = [self.clock.seconds, self.clock.evaluation_seconds]
        return {**vars(self), "evaluations": evaluations, "random": random, "clock": clock}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Progress:
        random = decode_evaluations(state["random"])[0] if state.get("random") else None
        decoded: dict[str, Any] = {
            "evaluations": decode_evaluations(state["evaluations"]),
            "random": random,
            "clock": Clock(*state["clock"]),
        }
        return cls(**{**state, **decoded})


def _encode_state(evaluations: list[Evaluation]) -> dict[str, Any]:
    arrays = encode_evaluations(evaluations)
    return {**arrays, "measure_name": arrays["measure_name"].tolist()}
