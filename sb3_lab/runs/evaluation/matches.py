"""Matches between the players of a turn-based game, and the ratings that their results give."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

from sb3_lab.runs.evaluation.measures import Interval

ELO = 400 / math.log(10)  # points for each unit of log odds
RANDOM = "random"
Name = TypeVar("Name", bound=Hashable)
Player = TypeVar("Player")


class Match(NamedTuple):
    """One player against copies of another in the remaining seats. Both arrays are bool ``[seeds, seats]``."""

    won: np.ndarray
    lost: np.ndarray  # a draw, or a game that reaches the turn limit, is neither

    @property
    def points(self) -> float:
        """A game is a duel with each rival, so equals expect a half: a loser draws with the other losers."""
        rivals = self.won.shape[1] - 1
        return (self.won.size + self.won.sum() - self.lost.sum() / rivals) / 2


Matches = Mapping[tuple[str, str], Match]


class Rating(NamedTuple):
    elo: float
    ci95: Interval


def play_round_robin[Player](
    players: Mapping[str, Player], play: Callable[[Player, Player], Match], only_first: bool = False
) -> dict[tuple[str, str], Match]:
    """Every player against every other, or the first against each of the rest. A duel serves both ways round."""
    matches: dict[tuple[str, str], Match] = {}
    for name, rival in itertools.permutations(players, 2):
        if only_first and name != next(iter(players)):
            continue
        earlier = matches.get((rival, name))
        is_played = earlier is not None and earlier.won.shape[1] == 2
        matches[name, rival] = Match(*earlier[::-1]) if earlier and is_played else play(players[name], players[rival])
    return matches


def compute_ratings[Name: Hashable](matches: Mapping[tuple[Name, Name], Match], anchor: Name) -> dict[Name, Rating]:
    """Elo ratings above ``anchor``'s, by the Bradley-Terry model, with intervals from its curvature.

    Each match gets one more game, a draw, so that a player who never lost has a finite rating.
    """
    names = list(dict.fromkeys([anchor, *itertools.chain(*matches)]))
    distinct = {frozenset(pair) if match.won.shape[1] == 2 else pair: pair for pair, match in matches.items()}
    pairs = list(distinct.values())
    signs = np.array([[(name == first) - (name == second) for name in names[1:]] for first, second in pairs], float)
    points, games = np.array([(matches[pair].points + 0.5, matches[pair].won.size + 1) for pair in pairs]).T
    strengths = np.zeros(len(names) - 1)
    for _ in range(100):  # Newton's method, in steps short enough not to overshoot
        probabilities = special.expit(signs @ strengths)
        covariance = np.linalg.inv(signs.T * (games * probabilities * (1 - probabilities)) @ signs)
        step = covariance @ signs.T @ (points - games * probabilities)
        strengths += step / max(np.abs(step).max(), 1)
    margins = special.ndtri(0.975) * np.sqrt(covariance.diagonal())
    rows = zip(names, [0.0, *(ELO * strengths).tolist()], [0.0, *(ELO * margins).tolist()], strict=True)
    return {name: Rating(elo, (elo - margin, elo + margin)) for name, elo, margin in rows}
