"""The player in each seat during self-play: the learner, a frozen earlier copy of it, or another player."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sb3_lab.algorithms.selfplay.turn_based import Player, TurnBasedEnv
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.dqn.networks import QNetwork, get_action_values
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.masks import FlatActions

LEARNER = -1


class FrozenCopy:
    def __init__(self, network: QNetwork) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self._actions = FlatActions(network.action_space)

    def select_actions(self, observations: Any, masks: np.ndarray | None, env_indices: np.ndarray) -> np.ndarray:
        tensors, legal = (
            tree_map(lambda rows: torch.as_tensor(rows[env_indices], device=self.network.device), batch)
            for batch in (observations, masks)
        )
        return self._actions.to_space(get_action_values(self.network).greedy(tensors, legal).cpu().numpy())


class Pool:
    """One seat of each game is always the learner's. The others are drawn by ``weights`` for every new game."""

    def __init__(self, weights: Mapping[str, float], copies: int, network: QNetwork, env: TurnBasedEnv) -> None:
        _validate_pool(weights, copies, ["current", "frozen", *env.players])
        self.env, self._frozen, self._oldest = env, [FrozenCopy(network) for _ in range(copies)], 0
        others = {name: weight for name, weight in weights.items() if name not in ("current", "frozen")}
        self._players: list[Player] = [env.players[name] for name in others]
        current, frozen = weights.get("current", 0), weights.get("frozen", 0)
        ratios = np.array([current, *[frozen / copies] * copies, *others.values()])
        self._probabilities = ratios / ratios.sum()
        self.seated = np.full((env.n_seats, env.num_envs), LEARNER)
        self.movers = env.seats.copy()  # the seats whose actions were chosen last

    def resample_seats(self, rng: np.random.Generator, seats: np.ndarray | int, env_indices: np.ndarray) -> None:
        drawn = rng.choice(len(self._probabilities), len(env_indices), p=self._probabilities) + LEARNER
        self.seated[seats, env_indices] = np.where(env_indices % len(self.seated) == seats, LEARNER, drawn)

    def override_actions(self, actions: np.ndarray, observations: Any, masks: np.ndarray | None) -> None:
        """Replace the learner's actions where another player is to move, with one batch per player."""
        self.movers = self.env.seats.copy()
        seated = self.seated[self.movers, np.arange(len(actions))]
        frozen: list[Player] = [functools.partial(copy_.select_actions, observations, masks) for copy_ in self._frozen]
        for number, player in enumerate([*frozen, *self._players]):
            if len(env_indices := np.flatnonzero(seated == number)):
                actions[env_indices] = player(env_indices)

    def freeze(self, network: QNetwork) -> None:
        self._frozen[self._oldest].network.load_state_dict(network.state_dict())
        self._oldest = (self._oldest + 1) % len(self._frozen)

    def get_state(self) -> dict[str, Any]:
        probabilities = [dict(player.network.state_dict()) for player in self._frozen]
        return {"weights": probabilities, "oldest": self._oldest, "seated": self.seated}

    def set_state(self, state: dict[str, Any]) -> None:
        for player, probabilities in zip(self._frozen, state["weights"], strict=True):
            player.network.load_state_dict(probabilities)
        self._oldest, self.seated[...] = state["oldest"], state["seated"]


def _validate_pool(weights: Mapping[str, float], copies: int, members: list[str]) -> None:
    for name in weights.keys() - members:
        raise UserError(f"The pool has no member {name!r}.{format_suggestion(name, members)} Use {', '.join(members)}.")
    if not (0 < sum(weights.values()) < np.inf and min(weights.values()) >= 0 and copies >= 1):
        raise UserError(
            "The pool needs shares of at least 0, one of them above 0, and frozen_copies of at least 1."
            f" Got pool={dict(weights)}, frozen_copies={copies}."
        )
