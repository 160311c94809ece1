"""A PettingZoo game as a Gymnasium environment, for commands that expect one."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_lab.common.multiagent.game import EnvFactory, Game, View
from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY

MAX_RESET_ATTEMPTS = 1_000


class SeatEnv(gym.Env):
    """One seat, drawn for each game, against random players. ``make_game`` gives the game itself, with all seats."""

    def __init__(self, make_game: EnvFactory, render_mode: str | None = None) -> None:
        self.make_game, self._game, self._seat, self._early_reward = make_game, Game(make_game()), 0, 0.0
        self.observation_space, self.action_space = self._game.observation_space, self._game.action_space
        self.metadata = {"render_modes": [], "render_fps": 2, **getattr(self._game.env, "metadata", {})}
        self.render_mode = render_mode if render_mode in self.metadata["render_modes"] else None
        self.n_seats = len(self._game.names)
        self._shown: Game | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(MAX_RESET_ATTEMPTS):  # a game may be over before this seat has had a move
            self._seat = int(self.np_random.integers(self.n_seats))
            self._game.start(int(self.np_random.integers(2**31)))
            if (view := self._advance_to_seat()) and not (view.terminated or view.truncated):
                self._early_reward = view.reward
                return view.observation, self._copy_info(view)
        raise UserError(f"{MAX_RESET_ATTEMPTS} games in a row ended before the agent had a move. Check reset().")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._game.play(int(action))
        if (view := self._advance_to_seat()) is None:
            raise UserError("A seat left the game without a last step(None). Check it with pettingzoo.test.api_test.")
        reward, self._early_reward = view.reward + self._early_reward, 0.0
        return view.observation, reward, view.terminated, view.truncated and not view.terminated, self._copy_info(view)

    def _advance_to_seat(self) -> View | None:
        game = self._game
        while True:
            for view in filter(None, (*game.endings, game.turn)):
                if view.seat == self._seat:
                    return view
            if game.turn is None:
                return None
            game.play(game.random_action(self.np_random))

    def _copy_info(self, view: View) -> dict[str, Any]:
        return {key: np.array(value) if key == MASK_KEY else value for key, value in view.info.items()}

    def render(self) -> Any:
        """Replay the moves in a second instance, since some games with a ``render_mode`` render at every reset."""
        if self.render_mode is None:
            return None
        game = self._game
        shown = self._shown = self._shown or Game(self.make_game(render_mode=self.render_mode))
        if not (shown.turn and shown.seed == game.seed and shown.moves == game.moves[: len(shown.moves)]):
            shown.start(game.seed)
        for action in game.moves[len(shown.moves) :]:
            shown.play(action)
        return shown.env.render()

    def close(self) -> None:
        for game in filter(None, (self._game, self._shown)):
            game.env.close()

    def get_state(self) -> dict[str, Any]:
        game, stream = self._game, self.np_random
        return {"seed": game.seed, "moves": game.moves, "seat": self._seat, "early": self._early_reward, "rng": stream}

    def set_state(self, state: dict[str, Any]) -> None:
        self._game.replay(state["seed"], state["moves"])
        self._seat, self._early_reward, self.np_random = state["seat"], state["early"], state["rng"]
