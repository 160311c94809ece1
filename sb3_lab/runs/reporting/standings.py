"""A tournament's results as win rates and ratings, with intervals."""

from collections.abc import Mapping
from typing import Any

from sb3_lab.runs.evaluation.matches import RANDOM, Match, Matches, Rating, compute_ratings
from sb3_lab.runs.evaluation.measures import compute_wilson_interval
from sb3_lab.runs.reporting.tables import align_columns


def standings(matches: Matches) -> list[dict[str, Any]]:
    """A row for each match, as plain data."""
    rated = {
        name: {"rating": entry.elo, "rating_ci95": entry.ci95} for name, entry in _compute_ratings(matches).items()
    }
    return [
        {"player": name, "opponent": rival, **_summarize_match(match), **rated[name]}
        for (name, rival), match in matches.items()
    ]


def format_standings(matches: Matches) -> str:
    """Ratings are left out where only one player has met the others."""
    won = next(iter(matches.values())).won
    copies = f"{won.shape[1] - 1} copies of " * (won.shape[1] > 2)
    heading = f"Win rate of each row against {copies}each column: {won.size} games, with 95% Wilson intervals"
    has_ratings = len({name for name, _ in matches}) > 1
    return "\n\n".join([heading, _format_win_rates(matches), *([_format_ratings(matches)] if has_ratings else [])])


def _compute_ratings(matches: Matches) -> dict[str, Rating]:
    """The first has the rating 0: random play if it took part, or else the last player."""
    names = list(dict.fromkeys(name for pair in matches for name in pair))
    return compute_ratings(matches, next((name for name in names if name.lower() == RANDOM), names[-1]))


def _format_ratings(matches: Matches) -> str:
    (anchor, _), *others = _compute_ratings(matches).items()
    best_first = sorted(others, key=lambda entry: -entry[1].elo)
    rows = [[name, f"{elo:.0f}", f"({low:.0f} to {high:.0f})"] for name, (elo, (low, high)) in best_first]
    return "\n".join([f"Elo ratings, where {anchor} has 0, with 95% intervals", "", *align_columns(rows, "<><")])


def _summarize_match(match: Match) -> dict[str, Any]:
    wins, games = int(match.won.sum()), match.won.size
    unfinished = games - wins - int(match.lost.sum())
    return {
        "games": games,
        "win_rate": wins / games,
        "ci95": compute_wilson_interval(wins, games),
        "unfinished": unfinished,
    }


def _format_win_rates(matches: Matches) -> str:
    """Each row's win rate against each column."""
    cells = {(row["player"], row["opponent"]): _format_cell(row) for row in standings(matches)}
    names = list(dict.fromkeys(name for name, _ in matches))
    rivals = [name for name in dict.fromkeys(name for pair in matches for name in pair) if _is_opponent(name, matches)]
    lines = [["", *rivals], *([name, *(cells.get((name, rival), "-") for rival in rivals)] for name in names)]
    return "\n".join(align_columns(lines, gap=3))


def _is_opponent(rival: str, matches: Matches) -> bool:
    return any(rival == other for _, other in matches)


def _format_cell(row: Mapping[str, Any]) -> str:
    unfinished = f", {row['unfinished']} drawn" if row["unfinished"] else ""
    return f"{row['win_rate']:.1%} ({100 * row['ci95'][0]:.1f} to {100 * row['ci95'][1]:.1f}){unfinished}"
