"""What `tune` says before it starts and when it ends."""

import math
import statistics
from collections import Counter
from pathlib import Path

from optuna.trial import FrozenTrial, TrialState

from sb3_lab.common.utils import shell
from sb3_lab.errors import format_count
from sb3_lab.runs.evaluation.measures import compute_mean_interval
from sb3_lab.runs.reporting.hints import format_command
from sb3_lab.studies.tuning.confirmation import Confirmation, Runs
from sb3_lab.studies.tuning.plan import StudyConfig
from sb3_lab.studies.tuning.study import COUNTED, Study, is_start

_STATES = {TrialState.COMPLETE: "completed", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def format_announcement(plan: StudyConfig) -> str:
    limits = [] if math.isinf(plan.timeout) else [f"about {_format_duration(plan.timeout)}"]
    limits += [] if math.isinf(plan.n_trials) else [f"{plan.n_trials} trials in all"]
    return (
        f"Tuning {plan.title} for {' or '.join(limits)}, on {format_count(plan.workers, 'worker')}."
        f" The objective is {plan.objective.label}. Ctrl-C keeps the finished trials."
    )


def format_introduction(study: Study) -> str:
    done = len(study.trials(*COUNTED))
    verb = f"Continuing after {done} trials in" if done else "Starting"
    start = study.plan.start
    trial = f"A trial trains for {start.n_timesteps:,} steps"
    if start.step_seconds and start.max_overhead:
        trial += f" of {1000 * start.step_seconds:,g} ms, with eval_episodes={start.eval_episodes}"
    return f"{trial}.\n{verb} study {study.plan.name!r} (seed {study.seed}) at {study.plan.database.url}"


def format_trial_counts(study: Study) -> str:
    counts = Counter(trial.state for trial in study.trials())
    return "Trials: " + ", ".join(f"{counts[state]} {word}" for state, word in _STATES.items()) + "."


def format_no_results(study: Study) -> str:
    return f"{format_trial_counts(study)}\nNo trial has completed, so there is no best.yml."


def format_unconfirmed(study: Study, best: FrozenTrial) -> list[str]:
    return [
        f"Best so far: {_format_trial(best)}, {study.plan.objective.label} {best.value:.4g}. That is one seed"
        " and may be luck; to confirm it on fresh ones, continue the study with"
        f" --n-trials {len(study.trials(*COUNTED))} and no {'--timeout' if study.plan.finalists else '--finalists 0'}.",
        *_format_changes(study, best),
    ]


def format_confirmed(study: Study, confirmation: Confirmation) -> list[str]:
    lines = []
    if confirmation.selection:
        lines += [f"Finalists, {study.plan.objective.label} on fresh seeds:"]
        lines += [f"  {_format_trial(runs.trial)}: {_format_mean(runs)}" for runs in confirmation.selection]
    lines += [f"Measured again, on other fresh seeds, {study.plan.objective.label}:"]
    lines += [
        f"  {_format_trial(runs.trial)}: {_format_mean(runs)}{_format_interval(runs)}"
        for runs in (confirmation.challenger, confirmation.start)
        if runs
    ]
    return [*lines, _format_conclusion(confirmation), *_format_changes(study, confirmation.winner.trial)]


def format_next_steps(plan: StudyConfig, best: Path) -> list[str]:
    steps = plan.start.n_timesteps
    longer = ["-n", plan.full_length] if plan.full_length > steps else []
    function = ["--env", plan.start.env] if ":" in plan.start.env else []  # which a file alone may not call
    length = f" for the preset's full length (the study compared runs of {steps:,} steps)" if longer else ""
    return [
        f"Results are in {plan.folder}. To train with best.yml{length}:",
        f"  {format_command('train', '-conf', best, *function, *longer)}",
        f"To browse the study: {shell.join(['optuna-dashboard', plan.database.url])}",
    ]


def _format_conclusion(confirmation: Confirmation) -> str:
    if confirmation.winner is confirmation.start:
        return "Nothing beat the starting settings, so best.yml holds them."
    winner, gain = f"Winner: {_format_trial(confirmation.winner.trial)}", compute_mean_interval(confirmation.gains)
    if gain is None or len(confirmation.winner.valid) > len(confirmation.start.valid):
        counts = [f"{len(runs.valid)} of {len(runs.values)}" for runs in (confirmation.winner, confirmation.start)]
        return f"{winner}, with a result on {counts[0]} seeds against the start's {counts[1]}."
    difference = f"{statistics.fmean(confirmation.gains):+.4g} (95% t interval {gain[0]:+.4g} to {gain[1]:+.4g})"
    if gain[0] <= 0 <= gain[1]:
        caveat = f"best.yml holds {_format_trial(confirmation.winner.trial)}, whose lead of {difference} may be luck"
        return f"Nothing clearly beat the starting settings: {caveat}."
    return f"{winner}, which beat the starting settings by {difference}."


def _format_changes(study: Study, trial: FrozenTrial) -> list[str]:
    changes = {} if is_start(trial) else study.plan.space.changes(trial.params)
    return [f"  {name}: {value}" for name, value in changes.items()]


def _format_trial(trial: FrozenTrial) -> str:
    return "the starting settings" if is_start(trial) else f"trial {trial.number}"


def _format_mean(runs: Runs) -> str:
    if not runs.valid:
        return f"no result on {len(runs.values)} seeds (diverged, or missed the target or max_cost)"
    missing = len(runs.values) - len(runs.valid)
    note = f", and no result on {missing} more" if missing else ""
    return f"{statistics.fmean(runs.valid):.4g} over {format_count(len(runs.valid), 'seed')}{note}"


def _format_interval(runs: Runs) -> str:
    return f" (95% t interval {runs.ci95[0]:.4g} to {runs.ci95[1]:.4g})" if runs.ci95 else ""


def _format_duration(seconds: float) -> str:
    return f"{seconds / 60:.3g} minutes" if seconds >= 120 else f"{seconds:g} seconds"
