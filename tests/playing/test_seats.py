"""Every algorithm in every kind of seat: it gets its action mask, and its own recurrent state."""

import functools
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import RecurrentPPO

import sb3_lab
from sb3_lab.games.labyrinth.every_seat import EverySeat
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.games.labyrinth.seated_game import Seat, SeatedGame
from sb3_lab.games.labyrinth.window.game import LabyrinthGame
from sb3_lab.playing.episode_viewer import EpisodeViewer
from sb3_lab.runs.evaluation.aec_matches import AgentPlayer, Arena
from sb3_lab.storage.agent import with_safe_files
from sb3_lab_envs.agents import accepts_keyword
from sb3_lab_envs.labyrinth import aec
from sb3_lab_envs.labyrinth.table import Table
from sb3_lab_envs.labyrinth.tables import Tables
from tests.playing.web import Site

ENV_ID, TURN_COUNT = "Labyrinth5x5-v0", 4
MASKED = ["dqn", "rainbow", "self-play", "ppo", "maskable-ppo", "ppo-lstm", "random"]
UNMASKED = ["a2c", "trpo", "qrdqn"]


@functools.cache
def build_agent(algo, action_mode="flat"):
    settings = {"n_envs": 1, "env_kwargs": {"action_mode": action_mode}}
    if algo in ("dqn", "rainbow", "self-play", "qrdqn"):
        settings["buffer_size"] = 100
    if algo == "qrdqn":
        settings["policy_kwargs"] = {"n_quantiles": 2}
    preset = "raw" if (algo, action_mode) == ("maskable-ppo", "phased") else None
    return sb3_lab.build(sb3_lab.preset(algo, ENV_ID, preset).changed(**settings), seed=0)


def play_by_direct_calls(agent):
    player = sb3_lab.labyrinth_player(agent)
    for seed in range(2):
        table = Table(5, 2, seed)
        for _ in range(2 * TURN_COUNT):
            table.play(player(table.observation()))
        getattr(player, "reset", list)()


def play_as_env_opponent(agent):
    env = sb3_lab.make_vec_env(ENV_ID, 3, seed=0, env_kwargs={"opponent": agent, "max_turns": TURN_COUNT})
    observations = env.reset()
    for _ in range(2 * TURN_COUNT):
        observations = env.step(observations["action_mask"].argmax(axis=1))[0]


def play_in_self_play_pool(agent):
    env = EverySeat(sb3_lab.make_vec_env(ENV_ID, 3, env_kwargs={"opponent": agent, "max_turns": TURN_COUNT}))
    env.seed(0)
    env.reset()
    for _ in range(4 * TURN_COUNT):
        env.step(env.players["opponent"](np.arange(3)))


def play_tournament_match(agent):
    player = sb3_lab.labyrinth_player(agent)
    play_match(player, player, 4, 0, Rules(5, 2, TURN_COUNT))


def play_two_seated_games(agent):
    """The window and the web server share one player among seats and games in this way."""
    seat = Seat("agent", sb3_lab.labyrinth_player(agent))
    games = [SeatedGame(5, [seat, seat], seed) for seed in range(2)]
    for _ in range(2):
        for game in games * (2 * TURN_COUNT):
            game.play(game.select_computer_turn())
        games[0].restart()
        games[1].restart()


def play_pettingzoo_match(agent):
    player = AgentPlayer(agent)
    arena = Arena(functools.partial(aec.env, 5, 2, TURN_COUNT), 4, 0, opening=0)
    arena.play(player, player)
    return [len(game.moves) for game in arena.games]


SEATS = [
    play_by_direct_calls,
    play_as_env_opponent,
    play_in_self_play_pool,
    play_tournament_match,
    play_two_seated_games,
    play_pettingzoo_match,
]


@pytest.fixture
def legality(monkeypatch):
    """Whether each action played in any game of Labyrinth was legal."""
    flags, play = [], Tables.play

    def record(*args, **kwargs):
        flags.extend(is_legal := play(*args, **kwargs))
        return is_legal

    monkeypatch.setattr(Tables, "play", record)
    return flags


@pytest.mark.parametrize("play", SEATS)
@pytest.mark.parametrize("algo", MASKED + UNMASKED)
def test_every_algorithm_takes_every_seat_and_obeys_a_mask_if_it_can(algo, play, legality):
    move_counts = play(build_agent(algo))  # In a PettingZoo match, an illegal move ends the game unplayed.
    assert algo in UNMASKED or (legality and all(legality) and move_counts in (None, [2 * TURN_COUNT] * 2))


@pytest.mark.parametrize(("algo", "mode"), [("maskable-ppo", "phased"), ("random", "phased"), ("random", "factored")])
def test_masks_are_obeyed_in_other_action_modes(algo, mode, legality):
    play_as_env_opponent(build_agent(algo, mode))
    assert legality and all(legality)


def test_a_saved_maskable_agent_moves_legally_in_the_browser_and_the_window(tmp_path):
    build_agent("maskable-ppo").save(path := tmp_path / "masked.zip")
    visitor = Site("--env", ENV_ID, "--seats", path, path).start(f"flag:{path}", f"flag:{path}")
    for _ in range(6):
        visitor.post("advance")
    window = LabyrinthGame(5, visitor.game.seats, 0)
    while len(window._game.turns) < 2:
        next(window._script)
    assert [bool(turn.route) for turn in visitor.game.turns + window._game.turns] == [True] * 8


class HistoryAgent:
    """Its state is its seat's home cell and turn count. ``turn_counts`` records the count at each call."""

    def __init__(self):
        self.observation_space, self.turn_counts = Table(5).tables.space, []

    def predict(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        homes = observation["homes"][:, 0]
        if state is None:
            assert episode_start.all()
            state = homes, np.zeros(len(homes), int)
        assert (episode_start | (state[0] == homes)).all()
        counts = np.where(episode_start, 0, state[1]) + 1
        self.turn_counts += counts.tolist()
        return action_masks.argmax(axis=1), (homes, counts)


@pytest.mark.parametrize("play", SEATS)
def test_state_is_carried_within_one_seat_of_one_game(play):
    play(agent := HistoryAgent())
    episode_counts = np.bincount(agent.turn_counts)
    # An environment's opponent that moves first has one more turn.
    assert len(episode_counts) <= TURN_COUNT + 2 and episode_counts[2] == episode_counts[TURN_COUNT] >= 4


def test_direct_calls_restart_the_state_when_a_new_game_is_dealt():
    player, table = sb3_lab.labyrinth_player(agent := HistoryAgent()), Table(5, 2, 0)
    first_calls = []
    for _ in range(2):
        first_calls.append(len(agent.turn_counts))
        while table.winner is None:
            player(table.observation())
            table.play(table.choice_of("greedy"))
        table.deal()
    assert agent.turn_counts[first_calls[1] :][:6] == [1, 1, 2, 2, 3, 3] and agent.turn_counts[first_calls[1] - 1] > 3


def test_an_opponents_state_is_restored_with_its_environment():
    agents = HistoryAgent(), HistoryAgent()
    envs = [gym.make(ENV_ID, opponent=agent).unwrapped for agent in agents]
    for env in envs:
        env.reset(seed=0)
    for _ in range(3):
        envs[0].step(envs[0].action_masks().argmax())
    envs[1].set_state(envs[0].get_state())
    for env in envs:
        env.step(env.action_masks().argmax())
    assert agents[1].turn_counts[-1] == agents[0].turn_counts[-1] >= 4


def test_a_recurrent_policy_acts_in_a_seat_as_it_does_in_sb3s_loop():
    agent, table = with_safe_files(RecurrentPPO)("MultiInputLstmPolicy", gym.make(ENV_ID), seed=0), Table(5, 2, 0)
    player, states = sb3_lab.labyrinth_player(agent), [None, None]
    for _ in range(6):
        expected, states[table.mover] = agent.predict(table.observation(), states[table.mover], deterministic=True)
        assert table.choice_of(player) == expected
        np.testing.assert_array_equal(table.tables.agent_states[0][table.mover], states[table.mover])
        table.play(table.choice_of("greedy"))


def test_a_watched_agent_keeps_its_state_until_the_episode_ends():
    steps = []

    class Counter:
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            steps.append(0 if episode_start[0] else state + 1)
            return np.zeros(1, int), steps[-1]

    window = EpisodeViewer(Counter(), sb3_lab.preset("random", "CartPole-v1", env_kwargs={"max_episode_steps": 3}), 0)
    for _ in range(5):
        window._step()
    assert steps == [0, 1, 2, 0, 1]


def test_a_keyword_is_accepted_only_if_every_override_forwards_it():
    class Forwarding(HistoryAgent):
        def predict(self, observation, **kwargs): ...

    class Narrow(HistoryAgent):
        def predict(self, observation, deterministic): ...

    agents = Forwarding(), Narrow(), SimpleNamespace(predict=Forwarding().predict)
    assert [accepts_keyword(agent, "action_masks") for agent in agents] == [True, False, False]
