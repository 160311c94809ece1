"""What a study optimises, and one training measured by it."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import get_objective_label
from sb3_lab.studies.workers import run_on_worker


class _TargetReached(Exception):
    pass


@dataclass(frozen=True)
class Objective:
    """The final ``score``, or the ``time`` in seconds or the ``steps`` that training takes to reach ``target``."""

    kind: Literal["score", "time", "steps"] = "score"
    target: float = 0.0
    score_name: str = "mean return"

    @classmethod
    def of(cls, start: Config, kind: Any, target: float | None) -> Objective:
        kind = kind or ("score" if target is None else "time")
        if (kind == "score") != (target is None):
            raise UserError(
                f"objective={kind!r} with target={target}: time and steps need a --target SCORE, and score takes none."
            )
        if not start.eval_interval:
            raise UserError(
                f"eval_freq={start.eval_freq} turns off the evaluations that score trials. Give --eval-freq N."
            )
        return cls(kind, target or 0.0, get_objective_label(start))

    @property
    def sign(self) -> int:
        """Values times this are better the higher they are."""
        return 1 if self.kind == "score" else -1

    @property
    def label(self) -> str:
        unit = {"time": "seconds", "steps": "steps"}
        return (
            self.score_name if self.kind == "score" else f"{unit[self.kind]} to reach {self.score_name} {self.target:g}"
        )

    def progress(self, evaluation: Evaluation) -> float:
        """Return what pruning compares, better in the same direction as the objective: the score or the shortfall."""
        return evaluation.merit if self.kind == "score" else self.target - evaluation.merit

    def cost(self, evaluation: Evaluation) -> float:
        """Return the seconds or steps spent so far."""
        return evaluation.seconds if self.kind == "time" else float(evaluation.timesteps)

    def measure(self, config: Config, on_intermediate: Callable[[Evaluation], None] = lambda _: None) -> float | None:
        """Train as `train` does and return the objective's value, or None if it missed the target or ``max_cost``."""
        evaluations: list[Evaluation] = []

        def watch(evaluation: Evaluation) -> None:
            evaluations.append(evaluation)
            if self.kind != "score" and evaluation.merit >= self.target and not evaluation.excess_cost:
                raise _TargetReached
            if evaluation.timesteps < config.n_timesteps:
                on_intermediate(evaluation)

        with contextlib.suppress(_TargetReached):
            evaluations = run_on_worker(functools.partial(_train, config), watch)
        return self._get_value(evaluations[-1])

    def _get_value(self, last: Evaluation) -> float | None:
        if math.isnan(last.merit):
            raise DivergenceError(f"The {self.score_name} is NaN.")
        if last.excess_cost:
            return None
        if self.kind == "score":
            return last.merit
        return self.cost(last) if last.merit >= self.target else None


def _train(config: Config, on_evaluation: Callable[[Evaluation], None]) -> list[Evaluation]:
    from sb3_lab.runs.training.training import train_run  # a process that only directs workers never needs torch

    return train_run(config.without_measuring(), on_evaluation=on_evaluation).evaluations
