"""Matches in any PettingZoo game, and an agent's rating against random play and its earlier selves."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from sb3_lab.common.multiagent.game import EnvFactory, Game, unwrap_validation
from sb3_lab.common.multiagent.observing import PolicyObservationAdapter
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.matches import RANDOM, Match, compute_ratings
from sb3_lab.runs.evaluation.measures import RATING, Measure
from sb3_lab.runs.factory.env_stack import make_env
from sb3_lab_envs.agents import SeatPredictor

MAX_CONCURRENT_GAMES = 64
RANDOM_OPENING = 2  # moves. Two agents would otherwise play one game over and over.
Player = Callable[[Sequence[Game], np.random.Generator], Sequence[int]]


def choose_random_actions(games: Sequence[Game], rng: np.random.Generator) -> list[int]:
    return [game.random_action(rng) for game in games]


class AgentPlayer:
    def __init__(self, agent: Any) -> None:
        self._predictor = SeatPredictor(agent)

    def __call__(self, games: Sequence[Game], rng: np.random.Generator) -> list[int]:
        space, turns = games[0].observation_space, [game.turn for game in games if game.turn]
        batch: Any = create_empty_array(space, len(games))
        observations = concatenate(space, [turn.observation for turn in turns], batch)
        masks = None if games[0].mask() is None else np.array([game.mask() for game in games])
        states, seats = [game.agent_states for game in games], [turn.seat for turn in turns]
        return self._predictor.predict(observations, masks, states, seats).tolist()


def get_game_factory(config: Config) -> EnvFactory | None:
    """What makes the config's game as it is evaluated, if that is one of PettingZoo's."""
    with closing(make_env(config, 1, training=False)) as env:
        return env.get_attr("make_game")[0] if env.has_attr("make_game") else None


def make_agent_player(agent: Any, config: Config | None, game: Game, name: str) -> AgentPlayer:
    """Refuse an agent that could not play ``game`` as it stands."""
    expected = PolicyObservationAdapter(game.observation_space).space, game.action_space
    if agent.env_spaces != expected or (config and (config.env_wrapper or config.vec_env_wrapper)):
        raise UserError(
            f"{name} was trained with other spaces or wrappers than this game has: "
            f"its spaces are {agent.env_spaces}; expected {expected}, with no env_wrapper or vec_env_wrapper."
        )
    return AgentPlayer(agent)


class Arena:
    """Plays ``games`` games a match, rounded up so that each seed and random opening is played from every seat."""

    def __init__(
        self,
        make_game: EnvFactory,
        games: int,
        seed: int,
        opening: int = RANDOM_OPENING,
        max_open_games: int | None = None,
    ) -> None:
        with closing(make_game()) as env:
            self.seats = len(Game(env).names)
        self._deals = np.random.SeedSequence(seed).generate_state(-(-games // self.seats)) % 2**31
        self.games = [Game(unwrap_validation(make_game())) for _ in self._deals[:MAX_CONCURRENT_GAMES][:max_open_games]]
        self._seed, self._opening = seed, opening
        self._rated: dict[tuple[Any, Any], Match] = {}

    def play(self, player: Player, rival: Player) -> Match:
        rng, shape = np.random.default_rng(self._seed), (len(self._deals), self.seats)
        player_returns, best_rival_returns = np.zeros(shape), np.zeros(shape)
        for start, seat in itertools.product(range(0, len(player_returns), len(self.games)), range(self.seats)):
            rows = slice(start, start + len(self.games))
            returns = self._play_deals(self._deals[rows], seat, player, rival, rng)
            player_returns[rows, seat], best_rival_returns[rows, seat] = (
                returns[:, seat],
                np.delete(returns, seat, axis=1).max(axis=1),
            )
        return Match(player_returns > best_rival_returns, player_returns < best_rival_returns)

    def _play_deals(self, deals: np.ndarray, seat: int, player: Player, rival: Player, rng: Any) -> np.ndarray:
        games = self.games[: len(deals)]
        for game, deal in zip(games, deals, strict=True):
            game.start(deal)
            opening_rng = np.random.default_rng(
                [deal, 1]
            )  # a game that seeds numpy with the game's seed has another stream
            while game.turn and len(game.moves) < self._opening:
                game.play(game.random_action(opening_rng))
        while any(game.turn for game in games):
            for is_player, mover in ((True, player), (False, rival)):
                waiting = [game for game in games if game.turn and (game.turn.seat == seat) == is_player]
                for game, action in zip(waiting, mover(waiting, rng) if waiting else (), strict=True):
                    game.play_or_forfeit(action)
        return np.array([game.returns for game in games])

    def rate(self, agent: Any) -> Measure:
        """On a ladder: random play, each earlier self, the agent. The agent also meets the first and the last but one.

        Earlier selves never change, so their matches are played once, and all ratings of a run share one scale.
        """
        snapshots = {steps: AgentPlayer(snapshot) for steps, snapshot in agent.earlier_selves().items()}
        ladder: dict[Any, Player] = {RANDOM: choose_random_actions, **snapshots}
        for below, above in itertools.pairwise(ladder):
            if (above, below) not in self._rated:
                self._rated[above, below] = self.play(ladder[above], ladder[below])
        rivals = dict.fromkeys([RANDOM, *list(ladder)[-2:]])
        latest = {("agent", rival): self.play(AgentPlayer(agent), ladder[rival]) for rival in rivals}
        return Measure(RATING.name, *compute_ratings(self._rated | latest, RANDOM)["agent"])

    def close(self) -> None:
        for game in self.games:
            game.env.close()
