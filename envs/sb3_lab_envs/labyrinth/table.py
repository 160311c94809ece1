"""One game with any seat to move, for programs that seat people and players themselves."""

import copy
from typing import Any

import numpy as np

from sb3_lab_envs.labyrinth.observations import Observation, get_action_count
from sb3_lab_envs.labyrinth.opponents import as_player
from sb3_lab_envs.labyrinth.rules import NOBODY
from sb3_lab_envs.labyrinth.scene import Scene, make_scene
from sb3_lab_envs.labyrinth.tables import Tables
from sb3_lab_envs.streams import make_stream

_LANE = np.zeros(1, np.int64)


class Table:
    """`cards` shortens the game: each player is dealt at most so many."""

    def __init__(self, size: int = 7, players: int = 2, seed: int | None = None, cards: int | None = None) -> None:
        self.tables = Tables(1, size, players)
        self.size, self._most_cards = self.tables.size, cards
        self.tables.streams[0] = make_stream(seed)
        self.deal()

    def deal(self) -> None:
        """Start the next game, with seat 0 to move."""
        self.tables.deal(_LANE)
        if self._most_cards is not None:
            self.tables.games["cards_left"] = self.tables.games["cards_left"].clip(max=self._most_cards)

    def copy(self) -> Table:
        """The same position, to play on without changing this game."""
        twin = copy.copy(self)
        twin.tables = copy.copy(self.tables)
        twin.tables.games, twin.tables.streams = self.tables.games.copy(), self.tables.streams.copy()
        twin.tables.agent_states = copy.deepcopy(self.tables.agent_states)
        return twin

    @property
    def mover(self) -> int:
        return int(self.tables.games["mover"][0])

    @property
    def winner(self) -> int | None:
        seat = int(self.tables.games["winner"][0])
        return None if seat == NOBODY else seat

    def observation(self) -> Observation:
        """The mover's, as the environment gives it in flat mode."""
        return {key: part[0] for key, part in self.tables.observe(_LANE).items()}

    def scene(self, viewer: int | None) -> Scene:
        return make_scene(self.tables.games[0], viewer)

    def choice_of(self, player: Any) -> int:
        """The flat action of anything that `opponent=` accepts, in the mover's place."""
        return int(as_player(player).moves(self.tables, _LANE)[0])

    def destinations(self, shift: int) -> list[int]:
        """The cells in the mover's reach after `shift`, which is `rotation * insertions + insertion`."""
        return self.observation()["action_mask"].reshape(-1, self.size**2)[shift].nonzero()[0].tolist()

    def preview(self, shift: int, viewer: int | None) -> Scene:
        """The scene after `shift` and before the walk. The game itself stays as it is."""
        trial = self.copy()
        trial.tables.play(_LANE, np.array([shift], np.int64), phased=True)
        return trial.scene(viewer)

    def play(self, action: int) -> bool:
        """Play the mover's flat action, and return whether it was legal; an illegal one loses the turn."""
        if self.winner is not None or not 0 <= action < get_action_count(self.size):
            raise ValueError(f"Action {action} cannot be played: it is outside the action space, or the game is over.")
        return bool(self.tables.play(_LANE, np.array([action], np.int64))[0])
