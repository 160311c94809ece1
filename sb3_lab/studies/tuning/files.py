"""The files that a study leaves: what it began with, `best.yml`, `trials.csv` and `confirmation.csv`."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from sb3_lab.config.document import to_yaml
from sb3_lab.config.saved import format_config
from sb3_lab.runs.reporting.tables import write_csv
from sb3_lab.storage.atomic import write_text
from sb3_lab.studies.tuning.confirmation import Confirmation
from sb3_lab.studies.tuning.space import get_setting
from sb3_lab.studies.tuning.study import Study, get_failure_reason, is_start


@dataclass(frozen=True)
class TrialRow:
    """``state`` is complete, pruned, fail, running or waiting. Only a complete trial has a ``value``."""

    number: int
    state: str
    value: float | None
    seed: int | None
    seconds: float | None
    is_start: bool
    settings: dict[str, Any]
    failure: str | None


def build_trial_row(study: Study, trial: FrozenTrial) -> TrialRow:
    start, space = study.plan.start, study.plan.space
    start_settings = {
        dimension.name: get_setting(start, dimension.name) for dimension in space.dimensions if is_start(trial)
    }
    return TrialRow(
        trial.number,
        trial.state.name.lower(),
        trial.value if trial.state == TrialState.COMPLETE else None,
        trial.user_attrs.get("seed"),
        round(trial.duration.total_seconds(), 2) if trial.duration else None,
        is_start(trial),
        start_settings or space.changes(trial.params),
        get_failure_reason(trial) if trial.state == TrialState.FAIL else None,
    )


def write_initial_files(study: Study) -> None:
    """With these a study can be continued after its preset or space has changed."""
    plan = study.plan
    space = {"default": {dimension.name: dimension.to_dict() for dimension in plan.space.dimensions}}
    _write_text(study, plan.start_file.name, format_config(plan.start))
    _write_text(study, plan.space_file.name, to_yaml(space))


def write_best(study: Study, trial: FrozenTrial, confirmed: bool) -> None:
    what = f"Trial {trial.number}{', the starting settings' if is_start(trial) else ''}"
    standing = "the winner on fresh seeds" if confirmed else "the best so far, not yet confirmed on fresh seeds"
    score = (
        "" if trial.state != TrialState.COMPLETE else f"# With this seed, {study.plan.objective.label}: {trial.value}\n"
    )
    text = f"# {what}: {standing}.\n{score}{format_config(study.build_trial_config(trial))}"
    _write_text(study, "best.yml", text)
    if confirmed:  # a continued study that is cut short replaces best.yml with an unconfirmed trial
        _write_text(study, "confirmed.yml", text)


def write_trials(study: Study) -> None:
    names = [dimension.name for dimension in study.plan.space.dimensions]
    rows = [
        [*dataclasses.astuple(row)[:6], *map(row.settings.get, names), row.failure]
        for row in map(functools.partial(build_trial_row, study), study.trials())
    ]
    header = ["number", "state", "value", "seed", "seconds", "start", *names, "failure"]
    study.files.write("trials.csv", lambda path: write_csv(path, header, rows))


def write_confirmation(study: Study, confirmation: Confirmation) -> None:
    stages = {
        "selection": confirmation.selection,
        "report": [confirmation.start, *filter(None, [confirmation.challenger])],
    }
    rows = [
        [stage, runs.trial.number, seed, value]
        for stage, candidates in stages.items()
        for runs in candidates
        for seed, value in zip(runs.seeds, runs.values, strict=True)
    ]
    study.files.write("confirmation.csv", lambda path: write_csv(path, ["stage", "trial", "seed", "value"], rows))


def _write_text(study: Study, name: str, text: str) -> None:
    study.files.write(name, lambda path: write_text(path, text))
