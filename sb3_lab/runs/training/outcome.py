"""What training returns."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.common.envs.step_counts import StepCounts, count_steps
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.monitor import read_monitor
from sb3_lab.runs.directory.record import read_record, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.budget import EvaluationBudget
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.random_play import score_random_play
from sb3_lab.runs.evaluation.reference import score_reference, score_within_budget
from sb3_lab.runs.evaluation.scoring import get_final_seed, score
from sb3_lab.runs.reporting.tables import render_html_page
from sb3_lab.runs.reporting.verdict import Verdict, diagnose
from sb3_lab.runs.training.memory import pin_history_length
from sb3_lab.runs.training.progress import Progress
from sb3_lab.runs.training.run_callback import FINISH_SECONDS
from sb3_lab.runs.training.setup import RunContext

MAX_TABLE_ROWS = 10


@dataclass(frozen=True, repr=False)
class Outcome:
    """What `train_run` returns. Printed, it is a summary; in Jupyter, a table and the learning curve.

    ``agent`` is the final agent, and ``config`` repeats the run. ``folder`` is None if nothing was written.
    ``seconds`` were spent on training, and ``evaluation_seconds`` on evaluating. ``reference`` is the score of the
    user's controller on the episodes of each evaluation, and ``verdict.difference`` the paired difference from it.
    ``restored_from`` is the step whose weights ``agent`` has, if the last ones exceeded ``max_cost``.
    """

    agent: BaseAlgorithm
    config: Config
    evaluations: list[Evaluation]
    folder: Path | None
    seconds: float
    evaluation_seconds: float
    reference: Evaluation | None = None
    _random: Evaluation | None = None  # if the run has measured it
    step_counts: StepCounts = field(default_factory=StepCounts)
    deadline: float | None = None  # of ``max_time``, as a value of ``time.perf_counter``
    restored_from: int | None = None

    @classmethod
    def from_run(cls, context: RunContext, progress: Progress, directory: RunDirectory | None) -> Outcome:
        times = progress.clock.seconds, progress.clock.evaluation_seconds
        return cls(
            context.agent,
            pin_history_length(context.config, context.agent),
            progress.evaluations,
            directory.path if directory else None,
            *times,
            context.reference,
            progress.random,
            context.step_counts,
            context.deadline,
            restored_from=progress.restored_from,
        )

    @property
    def env_steps(self) -> dict[str, int]:
        """The environment's steps by purpose, such as ``training`` and ``evaluation``."""
        return self.step_counts.get_state()["env_steps"]

    @functools.cached_property
    def random(self) -> Evaluation | None:
        """The score of random play. None without evaluations, or if its episodes take too long."""
        if self._random or self.folder or not self.evaluations or isinstance(self.agent, RandomAgent):
            return self._random
        with count_steps("random_play", self.step_counts):
            return score_random_play(self.agent, self.config)

    @functools.cached_property
    def verdict(self) -> Verdict | None:
        """How the last evaluation compares with `random` and ``reference``, and the diagnosis if it is worse.

        Under a step budget an evaluation may be one episode, so this uses `score_final_agent` instead.
        """
        if not self.evaluations:
            return None
        with self.record_later_steps():
            if not self.config.max_overhead:
                return self.diagnose(self.evaluations[-1], self.reference)
            _ = self.random  # first, since the final score takes all remaining steps
            return self.diagnose(*self.score_final_agent())

    @contextmanager
    def record_later_steps(self) -> Iterator[None]:
        """Add the environment steps of this block to ``run.json``, which a resume may have rewritten meanwhile."""
        counts = self.step_counts
        earlier_steps, earlier_failures = counts.by_purpose.copy(), counts.failure_count
        yield
        if self.folder and (steps := counts.by_purpose - earlier_steps):
            # The run may have been moved or deleted, or be training again.
            with suppress(UserError, OSError), (directory := RunDirectory(self.folder)).locked():
                record = read_record(directory)
                failed_steps = record.failed_steps + counts.failure_count - earlier_failures
                env_steps = dict(Counter(record.env_steps) + steps)
                write_record(record.changed(env_steps=env_steps, failed_steps=failed_steps), directory)

    def score_final_agent(self) -> tuple[Evaluation, Evaluation | None]:
        """With the reference's score. Where the budget allows no further episode, the last evaluation stands."""
        agent, config = self.agent, self.config
        with count_steps("final_score", self.step_counts):
            if (budget := EvaluationBudget.from_config(config)) is None:
                return score(agent, config), score_reference(config) if config.reference else None
            max_steps = budget.count_remaining_steps(self.step_counts)
            deadline = self.deadline and self.deadline - FINISH_SECONDS
            scores = score_within_budget(agent, budget, get_final_seed(config), max_steps, deadline)
        return scores or (self.evaluations[-1], self.reference)

    def diagnose(self, final: Evaluation, reference: Evaluation | None) -> Verdict | None:
        if not (self.random or reference):
            return None
        recent = np.array([episode["r"] for episode in self.agent.ep_info_buffer or ()])
        returns = episodes["r"] if (episodes := self._read_episodes()) else recent
        with count_steps("diagnosis", self.step_counts):
            return diagnose(self.agent, self.config, [*self.evaluations, final], self.random, reference, returns)

    @property
    def reached_target(self) -> bool:
        return Progress(self.evaluations).has_reached(self.config.target_score)

    def format_cost_lines(self) -> list[str]:
        if self.restored_from:
            return [f"The last weights exceeded max_cost, so the final agent has those of step {self.restored_from:,}."]
        if self.evaluations and self.evaluations[-1].excess_cost:
            return ["The run ended above max_cost. Train for longer, and check that a policy within the limit exists."]
        return []

    def format_target_lines(self) -> list[str]:
        if (target := self.config.target_score) is None or not self.evaluations:
            return []
        if self.reached_target:
            return [f"It reached the target of {target:g} at step {self.evaluations[-1].timesteps:,}."]
        best = max(evaluation.mean_return for evaluation in self.evaluations)
        return [f"It ended short of the target of {target:g}: its best evaluation was {best:.2f}."]

    def _read_episodes(self) -> dict[str, np.ndarray] | None:
        monitor = self.folder and RunDirectory(self.folder).monitor
        return read_monitor(monitor) if monitor and monitor.exists() else None

    def __repr__(self) -> str:
        last = [f"  {line}" for evaluation in self.evaluations[-1:] for line in evaluation.lines()]
        return "\n".join([self._format_title(), *last, *self._format_notes()])

    def _repr_html_(self) -> str:
        return render_html_page(self._format_title(), self._format_table(), self._format_notes(), [self._repr_png_()])

    def _repr_png_(self) -> bytes:
        from sb3_lab.runs.reporting.curve import render_curve  # matplotlib is slow to import

        return render_curve(self.config, self._read_episodes(), self.evaluations, self.random, self.reference)

    def _format_title(self) -> str:
        run = f"{self.config.algo} on {self.config.env}, seed {self.config.seed}"
        return f"{run}: {self.agent.num_timesteps:,} steps in {self.seconds:.0f} s"

    def _format_notes(self) -> list[str]:
        location = [f"The run is in {self.folder}."] if self.folder else []
        return [
            *self.format_target_lines(),
            *self.format_cost_lines(),
            *(self.verdict.lines() if self.verdict else []),
            *location,
        ]

    def _format_table(self) -> list[list[str]]:
        """Evenly spaced evaluations, which end with the last."""
        shown = self.evaluations[:: -max(-(-len(self.evaluations) // MAX_TABLE_ROWS), 1)][::-1]
        cells = [
            {measure.label: f"{measure.value:{measure.spec.format}}" for measure in evaluation.measures}
            for evaluation in shown
        ]
        labels = list(dict.fromkeys(label for row in cells for label in row))
        rows = [
            [f"{evaluation.timesteps:,}", f"{evaluation.seconds:.1f}", *(row.get(label, "") for label in labels)]
            for evaluation, row in zip(shown, cells, strict=True)
        ]
        return [["steps", "seconds", *labels], *rows] if rows else []
