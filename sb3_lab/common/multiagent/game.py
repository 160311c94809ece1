"""One game of a PettingZoo AEC environment, with seats as indices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY

MAX_MOVES = 10_000  # of all seats; a game that goes on longer is truncated
EnvFactory = Callable[..., Any]


class View(NamedTuple):
    """A seat's result from ``env.last()``. ``reward`` is accumulated since its last move."""

    seat: int
    observation: Any
    reward: float
    info: dict[str, Any]
    terminated: bool = False
    truncated: bool = False


class Game:
    """``turn`` is for the seat to move, or None once all have left. ``endings`` are for those that have just left.

    `replay` restores a game from its ``seed`` and ``moves``.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.names = env, list(env.possible_agents)
        self._seats = {name: seat for seat, name in enumerate(self.names)}
        self.observation_space, self.action_space = _get_shared_spaces(env)
        self.first_action, self.n_actions = int(self.action_space.start), int(self.action_space.n)
        self.seed, self.moves, self.returns = 0, list[int](), [0.0] * len(self.names)
        self.turn: View | None = None
        self.endings: list[View] = []
        self.agent_states: dict[int, Any] = {}  # the recurrent state of the agent in each seat

    def start(self, seed: int) -> None:
        self.seed, self.moves, self.returns = int(seed), [], [0.0] * len(self.names)
        self.agent_states = {}
        self.env.reset(seed=self.seed)
        self._find_mover()

    def play(self, action: int) -> float:
        """Play ``action`` and return the mover's immediate reward."""
        assert self.turn
        mover = self.names[self.turn.seat]
        self.moves.append(action)
        self.env.step(action)
        gain = self.env._cumulative_rewards.get(mover, 0.0)
        self._find_mover()
        return gain

    def play_or_forfeit(self, action: int) -> None:
        """For a player that may ignore the masks. An illegal move ends the game, which that seat loses."""
        assert self.turn
        if (mask := self.mask()) is None or mask[action - self.first_action]:
            self.play(action)
        else:
            self.returns = [-float(seat == self.turn.seat) for seat in range(len(self.names))]
            self.turn, self.endings = None, []

    def replay(self, seed: int, moves: Sequence[int]) -> None:
        self.start(seed)
        for action in moves:
            self.play(int(action))

    def mask(self) -> Any:
        """The mover's, from its observation or its info. None where the game has no masks."""
        assert self.turn
        observation = self.turn.observation
        has_own = isinstance(observation, dict) and MASK_KEY in observation
        return observation[MASK_KEY] if has_own else self.turn.info.get(MASK_KEY)

    def legal_actions(self) -> np.ndarray:
        legal = np.arange(self.n_actions) if (mask := self.mask()) is None else np.flatnonzero(mask)
        if not len(legal):
            mover = self.env.agent_selection
            raise UserError(f"{mover} is to move but its action mask is empty. End the game there, or add a pass.")
        return legal + self.first_action

    def random_action(self, rng: np.random.Generator) -> int:
        legal = self.legal_actions()
        return int(legal[rng.integers(len(legal))])

    def _find_mover(self) -> None:
        env, self.turn, self.endings = self.env, None, []
        while env.agents:
            observation, reward, terminated, truncated, info = env.last()
            seat = self._seats[env.agent_selection]
            self.returns[seat] += float(reward)
            view = View(seat, observation, float(reward), info, bool(terminated), bool(truncated))
            if terminated or truncated:
                self.endings.append(view)
                env.step(None)
            elif len(self.moves) >= MAX_MOVES:
                self._truncate(view)
                return
            else:
                self.turn = view
                return

    def _truncate(self, mover: View) -> None:
        self.endings.append(mover._replace(truncated=True))
        for name in self.env.agents:
            if (seat := self._seats[name]) != mover.seat:
                self.returns[seat] += (reward := float(self.env._cumulative_rewards[name]))
                self.endings.append(View(seat, self.env.observe(name), reward, self.env.infos[name], truncated=True))


def _get_shared_spaces(env: Any) -> tuple[spaces.Space[Any], spaces.Discrete]:
    first, *others = env.possible_agents
    observations, actions = env.observation_space(first), env.action_space(first)
    if not isinstance(actions, spaces.Discrete):
        raise UserError(f"A turn-based game needs Discrete actions, but those of {first} are {type(actions).__name__}.")
    for name in others:
        if (env.observation_space(name), env.action_space(name)) != (observations, actions):
            raise UserError(
                f"{first} and {name} have different spaces, but one network takes every seat. Pad them to one size."
            )
    return observations, actions


def unwrap_validation(env: Any) -> Any:
    """``env`` without PettingZoo's checks of order and legality, which cost half as much again as a simple game."""
    from pettingzoo.utils import wrappers

    checks = wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper, wrappers.TerminateIllegalWrapper
    while type(env) in checks:
        env = env.env
    return env
