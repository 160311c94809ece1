"""The environment interface for self-play."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab import registry

Player = Callable[[np.ndarray], np.ndarray]
"""From indices of environments to the action of the seat to move in each."""


class TurnBasedEnv(VecEnv):
    """A step is one move of ``seats[i]`` in each environment. A finished game is followed by a new one at once.

    A step returns what the *next* seat sees, with that seat's reward, ending and info since its own last move. A seat
    therefore gets a game's ``done`` at its first turn in another. A subclass is made from the user's ``VecEnv``.
    """

    n_seats: int
    seats: np.ndarray
    ages: np.ndarray  # moves made in each game: 0 after the step that ended the one before
    gains: np.ndarray  # what the last step's movers earned by it; only a duel needs it
    moves_in_rounds = False  # all environments have the same seat to move, and go round the seats in order
    players: Mapping[str, Player]  # the game's own, for the pool
    default_pool: Mapping[str, float]

    @staticmethod
    @abstractmethod
    def seats_in(observation_space: spaces.Space[Any]) -> int | None:
        """Return the seat count for these observations, or None if they are not this game's."""

    @property
    def is_open_duel(self) -> bool:
        """Return whether the game is two-player and zero-sum, with perfect information."""
        return False


def find_turn_based_class(observation_space: spaces.Space[Any]) -> Any:
    """Return the ``turn_based`` class of the registered game with this ``observation_space``, or None."""
    games = (registry.import_reference(game.turn_based) for game in registry.get_game_specs() if game.turn_based)
    return next((game for game in games if game.seats_in(observation_space)), None)
