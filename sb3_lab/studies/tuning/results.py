"""What `tune_run` returns."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.measures import Interval
from sb3_lab.runs.reporting.tables import render_html_page
from sb3_lab.studies.tuning import summary
from sb3_lab.studies.tuning.confirmation import Confirmation
from sb3_lab.studies.tuning.files import TrialRow, build_trial_row
from sb3_lab.studies.tuning.study import Study, is_start

TRIALS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class StudyResult:
    """The result of `tune_run`. ``best`` has the winner's settings and its trial's seed, as ``best.yml`` does.

    If it is ``confirmed``, ``score`` and ``ci95`` are the objective's mean and 95% t interval over new seeds. Otherwise
    ``score`` is the trial's own value, which selection biases upward.
    """

    name: str
    best: Config
    score: float | None
    ci95: Interval | None
    confirmed: bool
    trials: list[TrialRow]
    folder: Path
    files: dict[str, Path]  # by their usual names, such as "best.yml"
    next_steps: str  # commands for a terminal
    _lines: list[str]
    _table: list[list[str]]
    _plots: list[bytes]

    @classmethod
    def of(cls, study: Study, best: FrozenTrial, confirmation: Confirmation | None, notes: list[str]) -> StudyResult:
        files = dict(study.files.paths)
        fresh = confirmation.winner.valid if confirmation else []
        return cls(
            study.plan.name,
            study.build_trial_config(best),
            (statistics.fmean(fresh) if fresh else None) if confirmation else best.value,
            confirmation.winner.ci95 if confirmation else None,
            confirmation is not None,
            [build_trial_row(study, trial) for trial in study.trials()],
            study.plan.folder,
            files,
            "\n".join(summary.format_next_steps(study.plan, files["best.yml"])),
            [
                summary.format_trial_counts(study),
                *(
                    summary.format_confirmed(study, confirmation)
                    if confirmation
                    else summary.format_unconfirmed(study, best)
                ),
                *notes,
            ],
            _table(study),
            [path.read_bytes() for path in files.values() if path.suffix == ".png"],
        )

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _repr_html_(self) -> str:
        notes = [*self._lines, f"Results are in {self.folder}."]
        return render_html_page(f"The best trials of {self.name}", self._table, notes, self._plots)

    def _repr_png_(self) -> bytes:
        return self._plots[0]


def _table(study: Study) -> list[list[str]]:
    """A column for each of the best trials and for the start, since settings are many."""
    best = study.rank_trials()[:TRIALS_SHOWN]
    start = [trial for trial in study.trials(TrialState.COMPLETE) if is_start(trial) and trial not in best]
    rows = [build_trial_row(study, trial) for trial in best + start]
    return [
        ["trial", *(f"{row.number}{' (start)' * row.is_start}" for row in rows)],
        [study.plan.objective.label, *(f"{row.value:.4g}" for row in rows)],
        *(
            [dimension.name, *(_format_cell(row.settings.get(dimension.name)) for row in rows)]
            for dimension in study.dimensions
        ),
    ]


def _format_cell(value: Any) -> str:
    return "" if value is None else str(value)
