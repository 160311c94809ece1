"""The printed table, and the notes that say how far it can be believed."""

import itertools
from collections.abc import Iterator, Sequence

from sb3_lab.runs.reporting.tables import align_columns
from sb3_lab.studies.comparison.results import FINISHED
from sb3_lab.studies.comparison.standings import VariantResult, are_separate, format_episode_counts
from sb3_lab.studies.comparison.variants import compute_digest

MISSING = "missing"
MIN_RELIABLE_SEEDS = 10


def build_table(standings: Sequence[VariantResult]) -> list[list[str]]:
    header = ["", "variant", f"{standings[0].metric.label} (IQM)", "95% bootstrap interval", "seeds", "steps"]
    rows = [[str(number), *_format_cells(row), _format_ties(row, standings)] for number, row in enumerate(standings, 1)]
    table = [[*header, "wall time", "not separated from"], *rows]
    for is_shown, title, format_cell in [
        (has_cost(standings), "mean episode cost", _format_cost),
        (has_reference(standings), "minus reference (95% interval)", _format_difference),
    ]:
        for row, cell in zip(table, [title, *map(format_cell, standings)], strict=True) if is_shown else ():
            row.insert(4, cell)
    return table


def format_table(standings: Sequence[VariantResult]) -> list[str]:
    table = build_table(standings)
    return align_columns(table, "><" + ">" * (len(table[0]) - 3) + "<")


def has_reference(standings: Sequence[VariantResult]) -> bool:
    return any(standing.difference is not None for standing in standings)


def has_cost(standings: Sequence[VariantResult]) -> bool:
    return any(standing.cost is not None for standing in standings)


def _format_cost(standing: VariantResult) -> str:
    limit = (
        ""
        if standing.max_cost is None
        else f" ({'exceeds' if standing.excess_cost else 'within'} {standing.max_cost:g})"
    )
    return MISSING if standing.cost is None else f"{standing.cost:,.2f}{limit}"


def _format_difference(standing: VariantResult) -> str:
    if standing.difference is None:
        return MISSING
    values = [standing.difference, *(standing.difference_interval or ())]
    difference, *bounds = ("+" * (value > 0) + standing.metric.text(value) for value in values)
    return f"{difference} ({' to '.join(bounds) or MISSING})"


def _format_cells(standing: VariantResult) -> list[str]:
    text, counted, runs = standing.metric.text, len(standing.scores), len(standing.group.runs)
    steps, seconds = standing.median("timesteps"), standing.median("seconds")
    return [
        standing.label,
        MISSING if standing.score is None else text(standing.score),
        MISSING if standing.interval is None else " to ".join(map(text, standing.interval)),
        str(counted) if counted == runs else f"{counted} of {runs}",
        MISSING if steps is None else f"{steps:,.0f}",
        MISSING if seconds is None else f"{seconds:,.1f} s",
    ]


def _format_ties(standing: VariantResult, standings: Sequence[VariantResult]) -> str:
    numbers = [str(number) for number, other in enumerate(standings, 1) if _is_tie(standing, other)]
    return ", ".join(numbers)


def _is_tie(first: VariantResult, second: VariantResult) -> bool:
    both_scored = first.score is not None and second.score is not None
    is_feasibility_equal = bool(first.excess_cost) == bool(second.excess_cost)
    return (
        first is not second
        and both_scored
        and is_feasibility_equal
        and not are_separate(first.interval, second.interval)
    )


def list_notes(standings: Sequence[VariantResult]) -> Iterator[str]:
    scored = [standing for standing in standings if standing.score is not None]
    if scored:
        yield from _list_definitions(scored)
        yield from _list_warnings(scored)
    for standing in standings:
        for run in standing.group.runs:
            if run.status != FINISHED:
                yield f"Not counted ({run.status}): {standing.label}, seed {run.seed}, in {run.folder}"


def _list_definitions(scored: Sequence[VariantResult]) -> Iterator[str]:
    episodes = format_episode_counts(run.final for standing in scored for run in standing.group.scored)
    direction = "; lower is better" if scored[0].metric.lower_is_better else ""
    yield f"IQM: the interquartile mean over seeds of each final agent's score in {episodes} episodes{direction}."
    yield "The interval is a percentile bootstrap over seeds. Wall time is a median, for training without evaluation."
    if any(standing.excess_cost for standing in scored):
        yield "Variants whose mean cost over seeds exceeds the limit rank below the others, by their excess."
    if has_reference(scored):
        yield "The reference controller played the same episodes. With one seed, the interval is over those episodes."


def _list_warnings(scored: Sequence[VariantResult]) -> Iterator[str]:
    if any(itertools.starmap(_is_tie, itertools.combinations(scored, 2))):
        yield "Where intervals overlap or are missing, the runs do not separate the variants: their order may be luck."
    if min(len(standing.scores) for standing in scored) < MIN_RELIABLE_SEEDS:
        yield f"With fewer than {MIN_RELIABLE_SEEDS} seeds such intervals come out too narrow, and one seed gives none."
    if (
        len(
            {
                compute_digest(standing.group.config.env_kwargs | standing.group.config.eval_env_kwargs)
                for standing in scored
            }
        )
        > 1
    ):
        yield "The variants were scored in environments with different keywords."
