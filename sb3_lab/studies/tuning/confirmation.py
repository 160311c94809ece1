"""Telling a better setting from a lucky trial, by training again on seeds that the search never saw.

The runs are kept among the study's attributes and are not trials, so a rerun or another machine reuses them.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optuna.trial import FrozenTrial

from sb3_lab.errors import DivergenceError
from sb3_lab.runs.evaluation.measures import Interval, compute_mean_interval
from sb3_lab.studies.tuning.plan import StudyConfig
from sb3_lab.studies.tuning.search import estimate_run_seconds
from sb3_lab.studies.tuning.study import COUNTED, Study, is_start
from sb3_lab.studies.workers import WorkerPool

PREFIX = "confirmation"


@dataclass(frozen=True)
class Runs:
    """One trial's settings on several seeds. A run that diverged or missed the target has the value None."""

    trial: FrozenTrial
    seeds: list[int]
    values: list[float | None]

    @property
    def valid(self) -> list[float]:
        return [value for value in self.values if value is not None]

    @property
    def ci95(self) -> Interval | None:
        return compute_mean_interval(self.valid)

    def get_rank_key(self, sign: int) -> tuple[int, float]:
        return len(self.valid), sign * statistics.fmean(self.valid or [0.0])


@dataclass(frozen=True)
class Confirmation:
    """``selection`` chose the ``challenger``, unless it chose the start. Both then ran on the report's seeds."""

    selection: list[Runs]
    start: Runs
    challenger: Runs | None
    sign: int

    @property
    def winner(self) -> Runs:
        if self.challenger and self.challenger.get_rank_key(self.sign) > self.start.get_rank_key(self.sign):
            return self.challenger
        return self.start

    @property
    def gains(self) -> list[float]:
        """The challenger's value less the start's, on each seed where both have one."""
        pairs = zip(self.challenger.values if self.challenger else [], self.start.values, strict=False)
        return [challenger - start for challenger, start in pairs if challenger is not None and start is not None]


def confirm(study: Study, workers: WorkerPool, on_stage: Callable[[str, list[str]], None]) -> Confirmation | None:
    """Return None if time ran out first. ``on_stage`` is told each stage's name and the keys of its runs."""
    plan = study.plan
    start = max(filter(is_start, study.trials()), key=lambda trial: (trial.state in COUNTED, trial.number))
    fraction = _get_affordable_fraction(study)
    finalists = [trial for trial in study.rank_trials() if not is_start(trial)][: plan.finalists]
    run = functools.partial(_run_stage, study, workers, on_stage)
    selection = run("selection", [start, *finalists], max(int(plan.selection_seeds * fraction), 1)) if finalists else []
    if finalists and not selection:
        return None
    selected = max(selection, key=lambda runs: runs.get_rank_key(plan.objective.sign)).trial if selection else start
    report = run(
        "report", [start] if selected is start else [start, selected], max(int(plan.report_seeds * fraction), 2)
    )
    return (
        Confirmation(selection, report[0], report[1] if report[1:] else None, plan.objective.sign) if report else None
    )


def _get_affordable_fraction(study: Study) -> float:
    """Under a tight --timeout there are fewer seeds, rather than no confirmation."""
    needed = study.plan.confirmation_runs * estimate_run_seconds(study) / study.plan.workers
    return min(max(study.plan.seconds_left, 0.0) / needed, 1.0) if needed else 1.0


def _run_stage(
    study: Study,
    workers: WorkerPool,
    on_stage: Callable[[str, list[str]], None],
    purpose: str,
    trials: Sequence[FrozenTrial],
    seeds: int,
) -> list[Runs]:
    """Train each trial's settings on the same seeds, and return the rounds that all of them finished."""
    runs = [(purpose, trial.number, index) for index in range(seeds) for trial in trials]
    on_stage(purpose, [_format_key(*run) for run in runs])
    stored = study.optuna.user_attrs
    jobs = [functools.partial(_retrain, study.plan, *run) for run in runs if _format_key(*run) not in stored]
    workers.run(jobs, needs_local_files=True)
    stored = study.optuna.user_attrs
    rounds = [
        index for index in range(seeds) if all(_format_key(purpose, trial.number, index) in stored for trial in trials)
    ]
    values = [[stored[_format_key(purpose, trial.number, index)]["value"] for index in rounds] for trial in trials]
    used = [study.derive_seed(purpose, index) for index in rounds]
    return [Runs(trial, used, trial_values) for trial, trial_values in zip(trials, values, strict=True) if rounds]


def _retrain(plan: StudyConfig, purpose: str, number: int, index: int) -> None:
    with plan.database.wrap_errors(), Study(plan) as study:
        key, seed = _format_key(purpose, number, index), study.derive_seed(purpose, index)
        if plan.seconds_left <= 0 or key in study.optuna.user_attrs:
            return
        config = study.build_trial_config(study.trials()[number]).changed(seed=seed)
        is_unconstrained = config.target_score is None and getattr(config, "max_cost", None) is None
        if plan.objective.kind == "score" and is_unconstrained:  # only the last evaluation is read
            config = config.changed(eval_freq=config.n_timesteps)
        try:
            value = plan.objective.measure(config)
        except DivergenceError:
            value = None
        with study.storage.locked():
            study.optuna.set_user_attr(key, {"seed": seed, "value": value})


def _format_key(purpose: str, number: int, index: int) -> str:
    return f"{PREFIX}: {purpose}, trial {number}, run {index}"
