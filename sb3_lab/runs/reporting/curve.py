"""``curve.png``: how a run's training and evaluation scores grew."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from sb3_lab.config.settings import Config
from sb3_lab.errors import format_count
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import Measure
from sb3_lab.runs.evaluation.reference import compute_paired_difference
from sb3_lab.storage.atomic import atomic_write

TRAINING, EVALUATION, GUIDE = "#d98324", "#1f6fb2", "#666666"
RANDOM_STYLE: dict[str, Any] = {"color": GUIDE, "linestyle": "--", "linewidth": 1.2}
REFERENCE_STYLE: dict[str, Any] = {"color": "#2a8a4a", "linestyle": "-.", "linewidth": 1.4}
BIN_COUNT = 100


def draw_curve(path: Path, *results: Any) -> None:
    """Write what `render_curve` returns for ``results``."""
    image = render_curve(*results)
    with atomic_write(path) as file:
        file.write(image)


def render_curve(
    config: Config,
    episodes: dict[str, np.ndarray] | None,
    evaluations: Sequence[Evaluation],
    random: Evaluation | None,
    reference: Evaluation | None,
) -> bytes:
    """Return a PNG. A bare ``Figure`` needs no display and leaves the caller's pyplot state unchanged."""
    report = config.game.report(config, episodes) if episodes and config.game.report else None
    measured = [evaluation for evaluation in evaluations if evaluation.measure]
    with_costs = [evaluation for evaluation in evaluations if evaluation.costs is not None]
    panel_count = 1 + bool(report or measured) + bool(reference) + bool(with_costs)
    figure = Figure(figsize=(6 * panel_count + 0.5, 4.6), layout="constrained")
    figure.suptitle(f"{config.algo} on {config.env}, seed {config.seed}", parse_math=False)
    panels = iter(figure.subplots(1, panel_count, squeeze=False)[0])
    if report:
        (axes := next(panels)).set_prop_cycle(color=[TRAINING, EVALUATION, GUIDE])
        report.draw(axes)
        _label_axes(axes, axes.get_ylabel(), axes.get_xlabel())
    elif measured:
        _draw_measure(next(panels), measured, random, reference, lambda evaluation: evaluation.measure)
    axes = next(panels)
    if episodes and len(episodes["r"]):
        steps, means = _bin_returns(episodes["timesteps"], episodes["r"])
        axes.plot(steps, means, ".-", markersize=3, color=TRAINING, label="training episodes, exploring")
    _draw_measure(axes, evaluations, random, reference, lambda evaluation: evaluation.return_measure)
    if reference:
        _draw_difference(next(panels), evaluations, reference)
    if with_costs:
        axes = next(panels)
        if (max_cost := with_costs[-1].max_cost) is not None:
            axes.axhline(max_cost, label=f"max_cost: {max_cost:g}", color="tab:red", linewidth=1)
        _draw_measure(axes, with_costs, random, reference, lambda evaluation: evaluation.cost_measure)
    for axes in figure.axes if config.offline else ():
        axes.set_xlabel("updates")
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def _draw_measure(
    axes: Axes,
    evaluations: Sequence[Evaluation],
    random: Evaluation | None,
    reference: Evaluation | None,
    select: Callable[[Evaluation], Any],
) -> None:
    measures = list(map(select, evaluations))
    if measures:
        _draw_evaluations(axes, evaluations, measures)
    for name, baseline, style in (("random play", random, RANDOM_STYLE), ("reference", reference, REFERENCE_STYLE)):
        if baseline and (measure := select(baseline)) and np.isfinite(measure.value):
            axes.axhline(measure.value, label=f"{name}: {measure.value:{measure.spec.format}}", **style)
            axes.update_datalim([(0, measure.value)], updatex=False)
            axes.autoscale_view()
    if measures and measures[0].spec.is_rate:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _label_axes(axes, measures[0].label if measures else "mean return")


def _draw_difference(axes: Axes, evaluations: Sequence[Evaluation], reference: Evaluation) -> None:
    """The axis is linear around the smallest gap and logarithmic beyond, so that early scores do not hide it."""
    differences = [compute_paired_difference(evaluation, reference) for evaluation in evaluations]
    extents = np.array([max(map(abs, measure.ci95 or [measure.value])) for measure in differences])
    smallest = min(extents[extents > 0], default=1.0)
    if is_wide := extents.max() > 5 * smallest:
        axes.set_yscale("symlog", linthresh=10 ** np.round(np.log10(smallest)), subs=range(2, 10))
        axes.yaxis.set_major_formatter("{x:g}")
    _draw_evaluations(axes, evaluations, differences)
    axes.axhline(0, label=f"reference; last difference {differences[-1].value:+z.3g}", **REFERENCE_STYLE)
    axes.update_datalim([(0, 0)], updatex=False)
    axes.autoscale_view()
    _label_axes(axes, "return minus reference's, paired" + " (symlog)" * bool(is_wide))


def _bin_returns(steps: np.ndarray, returns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means over equal spans of steps. A window of episodes would lag, since a better agent's episodes are longer."""
    _, spans, counts = np.unique(np.ceil(steps / steps[-1] * BIN_COUNT), return_inverse=True, return_counts=True)
    return np.bincount(spans, steps) / counts, np.bincount(spans, returns) / counts


def _draw_evaluations(axes: Axes, evaluations: Sequence[Evaluation], measures: Sequence[Measure]) -> None:
    steps = [evaluation.timesteps for evaluation in evaluations]
    label = f"evaluation ({format_count(len(evaluations[-1].returns), 'episode')}, with 95% interval)"
    axes.plot(steps, [measure.value for measure in measures], "o-", markersize=4, color=EVALUATION, label=label)
    low, high = np.array([measure.ci95 or (np.nan, np.nan) for measure in measures]).T
    if len(steps) > 1:
        axes.fill_between(steps, low, high, color=EVALUATION, alpha=0.2, linewidth=0)
    else:
        axes.vlines(steps, low, high, color=EVALUATION)


def _label_axes(axes: Axes, ylabel: str, xlabel: str = "environment steps") -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(fontsize=9, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)
