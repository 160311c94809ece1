"""The learning curves of all variants, against steps and against time."""

import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter, PercentFormatter

from sb3_lab.runs.reporting.tables import strip_main_prefix
from sb3_lab.storage.atomic import atomic_write
from sb3_lab.studies.comparison.standings import Curve, VariantResult, format_episode_counts
from sb3_lab.studies.comparison.table import has_reference

# Okabe and Ito's colours, which colour-blind readers tell apart, with grey in place of their yellow.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
MARKERS = "os^Dv"
WIDE_RANGE = 10  # where one variant runs this much longer than another, a linear axis would hide the short one


def draw_curves(path: Path, standings: Sequence[VariantResult]) -> None:
    names = [textwrap.shorten(_format_label(standing), 110) for standing in standings]
    handles = [Line2D([], [], **_get_style(number)) for number in range(len(names))]
    if has_reference(standings):
        names, handles = [*names, "reference controller"], [*handles, Line2D([], [], color="black", linestyle="--")]
    columns = int(np.clip(120 // (max(map(len, names)) + 8), 1, 4))
    figure = Figure(figsize=(11.5, 4.6 + 0.24 * -(-len(names) // columns)), layout="constrained")
    figure.suptitle(_format_title(standings), parse_math=False)
    _draw_panels(figure.subplots(1, 2, sharey=True), standings)
    legend = figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)


def _format_title(standings: Sequence[VariantResult]) -> str:
    episodes = format_episode_counts(run.evaluations[-1] for standing in standings for run in standing.group.scored)
    env = strip_main_prefix(standings[0].group.config.env)
    subject = f"{env}, evaluations of {episodes} episodes during training"
    return f"{subject}: interquartile mean over seeds, with 95% bootstrap interval"


def _format_label(standing: VariantResult) -> str:
    seeds = len(standing.scores)
    return f"{standing.label} ({'missing' if not seeds else '1 seed' if seeds == 1 else f'{seeds} seeds'})"


def _get_style(number: int) -> dict[str, Any]:
    return {"color": COLORS[number % len(COLORS)], "marker": MARKERS[number % len(MARKERS)], "markersize": 4}


def _draw_panels(panels: Sequence[Axes], standings: Sequence[VariantResult]) -> None:
    curves = {index: standing.curve() for index, standing in enumerate(standings) if standing.score is not None}
    metric, (by_steps, by_time) = standings[0].metric, panels
    _draw_panel(by_steps, curves, "steps", "environment steps")
    _draw_panel(by_time, curves, "seconds", "seconds of training (median over seeds)")
    by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
    by_time.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g}"))
    by_steps.set_ylabel(metric.label + (" (lower is better)" if metric.lower_is_better else ""))
    if metric.name.endswith("_rate"):
        by_steps.yaxis.set_major_formatter(PercentFormatter(1))
    if has_reference(standings):
        _draw_reference(panels, standings, curves)


def _draw_reference(panels: Sequence[Axes], standings: Sequence[VariantResult], curves: dict[int, Curve]) -> None:
    """One line, or one in each variant's colour where their environments or seeds differ."""
    scores = {index: standings[index].periodic_reference_score or 0.0 for index in curves}
    for axes, (index, score) in itertools.product(panels, scores.items()):
        color = "black" if len(set(scores.values())) == 1 else _get_style(index)["color"]
        axes.plot([0, 1], [score] * 2, "--", color=color, linewidth=1.2, transform=axes.get_yaxis_transform())
    ends = [
        *scores.values(),
        *(values[-1] for curve in curves.values() for values in (curve.scores, curve.low, curve.high)),
    ]
    low, high = np.nanmin(ends), np.nanmax(ends)
    bottom, top = panels[0].get_ylim()
    if top - bottom > WIDE_RANGE * (high - low) > 0:  # the first evaluations would hide the final gap
        panels[0].set_ylim(max(bottom, low - 3 * (high - low)), min(top, high + 3 * (high - low)))
        panels[0].set_ylabel(f"{panels[0].get_ylabel()}, near the final scores")


def _draw_panel(axes: Axes, curves: dict[int, Curve], x_values: str, label: str) -> None:
    for number, curve in reversed(curves.items()):  # the best on top
        _draw_curve(axes, getattr(curve, x_values), curve, _get_style(number))
    ends = [getattr(curve, x_values)[-1] for curve in curves.values()]
    if ends and max(ends) > WIDE_RANGE * min(ends) > 0:
        axes.set(xscale="log", xlabel=f"{label}, log scale")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set(xlabel=label, xlim=(0, None))
    if not curves:
        axes.text(0.5, 0.5, "no finished run was evaluated", ha="center", transform=axes.transAxes)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_curve(axes: Axes, x_values: np.ndarray, curve: Curve, style: dict[str, Any]) -> None:
    axes.plot(x_values, curve.scores, markevery=1 + len(x_values) // 20, **style)
    if len(x_values) > 1:
        axes.fill_between(x_values, curve.low, curve.high, color=style["color"], alpha=0.15, linewidth=0)
    else:
        axes.vlines(x_values, curve.low, curve.high, color=style["color"])
