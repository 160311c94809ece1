"""A one-reply search over a network's Q-values, averaged over the cards that the next player might hold."""

import numpy as np
import torch

from sb3_lab.games.labyrinth.features.moves import parse_observations
from sb3_lab.games.labyrinth.policy import MoveNetwork
from sb3_lab_envs.labyrinth.observations import Observation
from sb3_lab_envs.labyrinth.opponents import BatchPlayer
from sb3_lab_envs.labyrinth.positions import make_tables
from sb3_lab_envs.labyrinth.rules import NOBODY
from sb3_lab_envs.labyrinth.tables import Tables


class LookAhead(BatchPlayer):
    """Tries the network's ``candidates`` best shifts, plays the network's reply, and evaluates the position.

    It rebuilds the game from the mover's observation, so it knows no hidden card. With each card that the next player
    might hold, ``draw_count`` of those that the mover might turn up next are tried.
    """

    def __init__(self, network: MoveNetwork, gamma: float, candidates: int = 8, draw_count: int = 2) -> None:
        self.network, self.gamma, self.candidates, self.draw_count = network, gamma, candidates, draw_count

    def act(self, observations: Observation) -> np.ndarray:
        rows = range(len(observations["target"]))
        with torch.no_grad():
            return np.array(
                [self._select_action({key: part[row, None] for key, part in observations.items()}) for row in rows]
            )

    def _select_action(self, observation: Observation) -> int:
        """``observation`` is a batch of one."""
        actions, hidden = self._select_candidates(observation), _get_hidden_cards(observation)
        tables = make_tables(observation, copies=len(actions) * len(hidden))
        before, indices = tables.scores()[:, 0], np.arange(len(tables.games))
        tables.play(indices, np.repeat(actions, len(hidden)))
        if tables.players > 1:
            _set_top_card(tables, 1, np.tile(hidden, len(actions)))
            indices = _get_active_indices(tables)
            tables.play(indices, self._select_best(tables, indices, seat=1)[0])
        values = tables.scores()[:, 0] - before + self.gamma * self._estimate_next_values(tables, hidden)
        return int(actions[values.reshape(len(actions), -1).mean(axis=1).argmax()])

    def _select_candidates(self, observation: Observation) -> np.ndarray:
        """The best move of each of the best outcomes, best first."""
        moves, outputs = self.network.score_moves(parse_observations(observation))
        order = np.argsort(-self.network.head.values(outputs).cpu().numpy(), kind="stable")
        _, firsts = np.unique(moves.outcome_of[order], return_index=True)
        return moves.actions[order[np.sort(firsts)[: self.candidates]]]

    def _estimate_next_values(self, tables: Tables, hidden: np.ndarray) -> np.ndarray:
        """The value of the mover's next turn in each game."""
        indices, values = _get_active_indices(tables), np.zeros(len(tables.games))
        drew = (tables.games["finds"][:, 0] > 0) & (tables.games["cards_left"][:, 0] > 0)
        draws = max(min(self.draw_count, len(hidden) - 1), 1)
        values[indices[~drew[indices]]] = self._select_best(tables, indices[~drew[indices]], seat=0)[1]
        for draw in range(1, draws + 1):  # never the card that the next player holds in that game
            _set_top_card(tables, 0, np.resize(np.roll(hidden, draw), len(values)))
            values[indices[drew[indices]]] += self._select_best(tables, indices[drew[indices]], seat=0)[1] / draws
        return values

    def _select_best(self, tables: Tables, indices: np.ndarray, seat: int) -> tuple[np.ndarray, np.ndarray]:
        if not len(indices):
            return indices, np.zeros(0)
        actions, outputs = self.network.best(tables.observe(indices, np.full(len(indices), seat)), None)
        return actions.cpu().numpy(), self.network.head.values(outputs).cpu().numpy()


def _get_hidden_cards(observation: Observation) -> np.ndarray:
    """The treasures that a hidden card may show; one placeholder if there is none."""
    is_own = (observation["treasures"] == observation["target"]) & (observation["cards_left"][0, 0] > 0)
    hidden = np.flatnonzero(observation["unfound"].astype(bool) & ~is_own)
    return hidden if len(hidden) else np.zeros(1, np.int64)


def _get_active_indices(tables: Tables) -> np.ndarray:
    return np.flatnonzero(tables.games["winner"] == NOBODY)


def _set_top_card(tables: Tables, seat: int, cards: np.ndarray) -> None:
    left = tables.games["cards_left"][:, seat]
    indices = np.flatnonzero(left)
    tables.games["deck"][indices, (left[indices] - 1) * tables.players + seat] = cards[indices]
