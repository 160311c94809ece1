"""An agent's Q-values as advice. They depend only on the mover's observation, so they reveal no other card."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sb3_lab.games.labyrinth.features.moves import parse_observations
from sb3_lab.games.labyrinth.policy import MoveNetwork
from sb3_lab.games.labyrinth.seated_game import Turn
from sb3_lab_envs.labyrinth.board import count_distinct_rotations, insertions
from sb3_lab_envs.labyrinth.table import Table

MIN_VALUE_LOSS = 0.02  # in treasures; closer values are within the noise of the estimate


class ScoredTurn(NamedTuple):
    turn: Turn
    value: float


class Mistake(NamedTuple):
    number: int  # the turn's index in its game
    played: ScoredTurn
    best: ScoredTurn

    @property
    def loss(self) -> float:
        return self.best.value - self.played.value


class Adviser:
    def __init__(self, label: str, network: MoveNetwork) -> None:
        self.label, self._network = label, network

    def values(self, table: Table) -> np.ndarray:
        """The Q-value of each move, ``[shifts, cells]``, and minus infinity where it is illegal."""
        batch = parse_observations({key: part[None] for key, part in table.observation().items()})
        with torch.no_grad():
            moves, outputs = self._network.score_moves(batch)
            scores = self._network.head.values(outputs).float().cpu().numpy()
        rotations = count_distinct_rotations(table.scene(None).tiles[-1])
        values = np.full((rotations * insertions(table.size), table.size**2), -np.inf)
        values.flat[moves.actions] = scores
        return np.tile(values, (4 // rotations, 1))

    def get_best_moves(self, table: Table, count: int) -> list[ScoredTurn]:
        """The best move at each of the best arrows, since variants of one move would teach little."""
        values, gates = self.values(table), insertions(table.size)
        best_at: dict[int, int] = {}
        for shift in np.argsort(-values.max(axis=1), kind="stable").tolist():
            best_at.setdefault(shift % gates, shift * table.size**2 + int(values[shift].argmax()))
        actions = list(best_at.values())[:count]
        return [ScoredTurn(Turn.from_action(table, action), float(values.flat[action])) for action in actions]

    def find_mistakes(self, turns: Sequence[Turn], seat: int, count: int) -> list[Mistake]:
        """Return up to ``count`` turns of ``seat`` with the largest value loss, largest first."""
        compared = [self._compare_with_best(number, turn) for number, turn in enumerate(turns) if turn.seat == seat]
        worst = sorted(compared, key=lambda mistake: -mistake.loss)[:count]
        return [mistake for mistake in worst if mistake.loss >= MIN_VALUE_LOSS]

    def _compare_with_best(self, number: int, turn: Turn) -> Mistake:
        values = self.values(turn.before)
        best = ScoredTurn(Turn.from_action(turn.before, int(values.argmax())), float(values.max()))
        return Mistake(number, ScoredTurn(turn, float(values.flat[turn.action])), best)
