"""The shipped agent, the passages that it reads, and the agent that release 0.1.0 shipped."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sb3_lab
from sb3_lab.config.saved import read_config
from sb3_lab.games.labyrinth.features.moves import RIVALS_PASSAGES, describe_actions, parse_observations
from sb3_lab.games.labyrinth.features.pawn_features import DESTINATION_FEATURES
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.runs.directory.loading import AGENTS
from tests.labyrinth.agents import create_midgame, to_batch
from tests.labyrinth.referee import Maze, drawn, flat

# From cell 2, row 1 leads to cell 13 once it slips right. It leads to cell 12 only as it stands, and is then shut.
ZIGZAG = ["··╷··", "·└┐··", "··╵╵·", "·····", "·····"]


def features(observation, action):
    return describe_actions(parse_observations(to_batch(observation)), np.array([action]), with_passages=True)


def position(**parts):
    return gym.make("Labyrinth5x5-v0").reset(options={"position": drawn(ZIGZAG, spare="·", **parts)})[0]


@pytest.mark.parametrize(("goal", "is_open"), [(13, True), (12, False)])
def test_a_passage_leaves_the_line_where_its_far_opening_will_be(goal, is_open):
    for_rival = features(position(pawns=[24, 2], target=20, homes=[24, goal], cards_left=[3, 0]), flat(0, 3, 24))
    for_mover = features(position(pawns=[2, 24], target=goal), flat(0, 3, 2))
    assert bool(for_rival.outcomes[0, 0, RIVALS_PASSAGES]) == is_open
    assert bool(for_mover.destinations[0, DESTINATION_FEATURES]) == is_open


def test_the_rivals_passages_come_close_to_what_its_shifts_can_reach():
    estimates, truths = [], []
    for seed in range(60):
        table = create_midgame(7, seed=seed)
        observation, action = table.observation(), table.choice_of("greedy")
        hidden = np.flatnonzero(observation["unfound"] & (observation["treasures"] != observation["target"]))
        maze = Maze(observation).played(action)
        replies = [maze.after(*shift) for shift in maze.shifts()]
        reached = {thing for reply in replies for cell in reply.reachable(1) for thing in reply.tiles[cell].things}
        truths.append(np.mean([("treasure", number) in reached for number in hidden]))
        estimates.append(features(observation, action).outcomes[0, 0, RIVALS_PASSAGES] / 2)
    assert np.abs(np.subtract(estimates, truths)).mean() < 0.06 < np.std(truths) / 3


@pytest.mark.parametrize(
    ("rival", "rules", "min_rate"), [("blocker", Rules(), 0.8), ("greedy", Rules(size=5, players=3), 0.35)]
)
def test_the_shipped_agent_wins(rival, rules, min_rate):
    players = map(sb3_lab.labyrinth_player, ("Labyrinth-v0", rival))
    assert play_match(*players, 300, 0, rules).won.mean() > min_rate


def test_the_shipped_agent_is_what_its_preset_trains():
    shipped = read_config(AGENTS / "Labyrinth-v0" / "config.yml")
    preset = sb3_lab.preset("self-play", "Labyrinth-v0")
    for name in ("policy", "policy_kwargs", "n_timesteps", "n_envs", "batch_size", "learning_rate", "gamma", "pool"):
        assert getattr(shipped, name) == getattr(preset, name)


@pytest.mark.parametrize(
    ("kwargs", "actions"),
    [
        ({}, [1012, 1513, 1694, 868, 1112, 454, 387, 2225, 367, 2125, 468, 518]),
        ({"size": 9, "players": 3}, [951, 60, 1437, 2895, 1166, 2065, 1394, 990, 1791, 2458, 1092, 428]),
    ],
)
def test_the_first_releases_agent_plays_the_moves_that_it_played_there(kwargs, actions):
    model, env = sb3_lab.load(Path(__file__).with_name("version_1.zip")), gym.make("Labyrinth-v0", **kwargs)
    observation, _ = env.reset(seed=0)
    for action in actions:
        assert model.predict(observation, deterministic=True)[0] == action
        observation, *_ = env.step(action)
