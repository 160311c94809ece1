"""A comparison's result, and its files."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.measures import Interval
from sb3_lab.runs.reporting.tables import ResultFiles, render_html_page, strip_main_prefix, write_csv
from sb3_lab.studies.comparison.results import FINISHED, Group, get_comparison_directory, to_path_component
from sb3_lab.studies.comparison.standings import Metric, VariantResult, rank_variants
from sb3_lab.studies.comparison.table import build_table, format_table, has_cost, has_reference, list_notes
from sb3_lab.studies.comparison.variants import compute_digest

SUMMARY, RUNS, CURVES = "summary.csv", "runs.csv", "curves.png"
_SUMMARY_HEADER = ("variant", "measure", "iqm", "bootstrap95_low", "bootstrap95_high", "seeds", "steps", "seconds")
_RUNS_HEADER = ("variant", "seed", "status", "measure", "score", "steps", "seconds", "folder")


@dataclass(frozen=True)
class Row:
    """``score`` is the interquartile mean of ``scores``, which has one for each seed that finished.

    ``ci95`` is its bootstrap interval. ``steps`` and ``seconds`` are medians. What no run supports is None.
    ``difference`` is the interquartile mean of each seed's score minus the ``reference`` controller's.
    ``cost`` is the mean episode sum of ``info["cost"]``.
    """

    name: str
    score: float | None
    ci95: Interval | None
    scores: dict[int | None, float]  # by seed
    steps: float | None
    seconds: float | None
    config: Config = field(repr=False)
    folders: list[Path] = field(repr=False)
    difference: float | None = None
    difference_ci95: Interval | None = None
    cost: float | None = None

    @classmethod
    def of(cls, standing: VariantResult) -> Row:
        group = standing.group
        scores = dict(zip((run.seed for run in group.scored), standing.scores.tolist(), strict=True))
        medians = standing.median("timesteps"), standing.median("seconds")
        folders = [run.folder.path for run in group.runs]
        fields = group.label, standing.score, standing.interval, scores, *medians, group.config, folders
        return cls(*fields, standing.difference, standing.difference_interval, standing.cost)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare_runs`. ``rows`` is sorted best first, by the ``measure`` that all variants share."""

    rows: list[Row]
    measure: str
    folder: Path
    files: dict[str, Path]  # by their usual names, such as "summary.csv"
    _standings: list[VariantResult]
    _plot: bytes

    def __repr__(self) -> str:
        return "\n".join(
            [
                strip_main_prefix(self.rows[0].config.env),
                *format_table(self._standings),
                "",
                *list_notes(self._standings),
            ]
        )

    def _repr_html_(self) -> str:
        lines = [*list_notes(self._standings), f"The files are in {self.folder}."]
        return render_html_page(
            strip_main_prefix(self.rows[0].config.env), build_table(self._standings), lines, [self._plot]
        )

    def _repr_png_(self) -> bytes:
        return self._plot


def write_report(
    groups: Sequence[Group], log_folder: Path, output: Path | None, by_return: bool, max_cost: float | None
) -> Comparison:
    standings = rank_variants(groups, Metric("mean_return") if by_return else Metric.select_shared(groups), max_cost)
    files = ResultFiles(output.expanduser() if output else _get_default_directory(groups, log_folder))
    _write_files(files, standings)
    rows, plot = [Row.of(standing) for standing in standings], files.paths[CURVES].read_bytes()
    return Comparison(rows, standings[0].metric.label, files.directory, files.paths, standings, plot)


def _get_default_directory(groups: Sequence[Group], log_folder: Path) -> Path:
    """Named after the settings, so that one comparison does not overwrite another."""
    settings = compute_digest([group.config.as_dict() for group in groups])
    name = to_path_component(" vs ".join(group.label for group in groups))
    return get_comparison_directory(log_folder, groups[0].config.env) / f"{name}-{settings}"


def _write_files(files: ResultFiles, standings: Sequence[VariantResult]) -> None:
    from sb3_lab.studies.comparison.plot import draw_curves  # matplotlib is slow to import

    summary = [_build_summary_row(standing, standings) for standing in standings]
    runs = [row for standing in standings for row in _build_run_rows(standing, has_cost(standings))]
    for name, rows in ((SUMMARY, summary), (RUNS, runs)):
        files.write(name, functools.partial(_write_rows, rows))
    files.write(CURVES, lambda path: draw_curves(path, standings))


def _write_rows(rows: Sequence[dict[str, Any]], path: Path) -> None:
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])


def _build_summary_row(standing: VariantResult, standings: Sequence[VariantResult]) -> dict[str, Any]:
    interval, medians = standing.interval or (None, None), map(standing.median, ("timesteps", "seconds"))
    values = [standing.label, standing.metric.name, standing.score, *interval, len(standing.scores), *medians]
    row = dict(zip(_SUMMARY_HEADER, values, strict=True))
    if has_reference(standings):
        low, high = standing.difference_interval or (None, None)
        row |= {"difference": standing.difference, "difference95_low": low, "difference95_high": high}
    return row | ({"cost": standing.cost, "max_cost": standing.max_cost} if has_cost(standings) else {})


def _build_run_rows(standing: VariantResult, shows_cost: bool) -> Iterator[dict[str, Any]]:
    for run in standing.group.runs:
        score, cost = (standing.metric.of(run.final), run.final.mean_cost) if run.status == FINISHED else (None, None)
        totals = (run.finish.timesteps, run.finish.seconds) if run.finish else (None, None)
        values = [standing.label, run.seed, run.status, standing.metric.name, score, *totals, str(run.folder)]
        yield dict(zip(_RUNS_HEADER, values, strict=True)) | ({"cost": cost} if shows_cost else {})
