"""A study's history, and how much each setting mattered."""

import functools
import itertools
import warnings
from pathlib import Path
from typing import Any

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.trial import TrialState

from sb3_lab.storage.atomic import atomic_write
from sb3_lab.studies.tuning.study import Study, is_start

MIN_TRIALS_FOR_IMPORTANCE = 4


def draw_plots(study: Study) -> None:
    for name, draw in {"history.png": _draw_history, "importance.png": _draw_importance}.items():
        figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(study.plan.title, parse_math=False)
        draw(axes, study)
        study.files.write(name, functools.partial(_save_figure, figure))


def _draw_history(axes: Axes, study: Study) -> None:
    complete: list[Any] = study.trials(TrialState.COMPLETE)
    numbers, values = [trial.number for trial in complete], [trial.value for trial in complete]
    best = list(itertools.accumulate(values, max if study.plan.objective.sign > 0 else min))
    ends = numbers + [len(study.trials()) - 1] * bool(best)
    axes.step(ends, best + best[-1:], where="post", color="C1", label="best so far")
    axes.plot(numbers, values, "o", markersize=4, label="completed")
    for trial in filter(is_start, complete):
        axes.plot(trial.number, trial.value, "k*", markersize=12, label="starting settings")
    _draw_unfinished(axes, study)
    axes.set(xlabel="trial", ylabel=study.plan.objective.label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.legend(loc="outside lower center", ncols=5, frameon=False)


def _draw_unfinished(axes: Axes, study: Study) -> None:
    """Trials without a value are marks along the foot of the plot."""
    for state, label, style in ((TrialState.PRUNED, "pruned", "|C7"), (TrialState.FAIL, "failed", "xC3")):
        if numbers := [trial.number for trial in study.trials(state)]:
            axes.plot(numbers, [0.015] * len(numbers), style, transform=axes.get_xaxis_transform(), label=label)


def _draw_importance(axes: Axes, study: Study) -> None:
    values = [trial.value for trial in study.trials(TrialState.COMPLETE)]
    if len(values) < MIN_TRIALS_FOR_IMPORTANCE or len(set(values)) < 2:
        note = f"Importance needs {MIN_TRIALS_FOR_IMPORTANCE} completed trials whose values differ."
        axes.text(0.5, 0.5, note, ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    with warnings.catch_warnings(action="ignore"):
        importances = optuna.importance.get_param_importances(study.optuna)
    fixed = [dimension.name for dimension in study.plan.space.dimensions if dimension.distribution.single()]
    importances = {name: importance for name, importance in importances.items() if name not in fixed}
    axes.bar_label(axes.barh(range(len(importances)), list(importances.values())), fmt="{:.2f}", padding=3)
    axes.set_yticks(range(len(importances)), list(importances), parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"importance for reaching the best trials (PED-ANOVA, {len(values)} completed trials)")


def _save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
