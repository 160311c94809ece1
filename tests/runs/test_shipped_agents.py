"""Every agent that comes with the package plays its game well."""

import pytest

import sb3_lab
from sb3_lab.runs.directory.loading import AGENTS

# game: (keywords, the least mean return). Random play scores under a tenth of each.
GOOD_PLAY = {
    "Labyrinth-v0": ({}, 3),
    "FlappyBird-v0": ({"max_episode_steps": 2_000}, 200),
    "FlappyBirdPixels-v0": ({"max_episode_steps": 1_000}, 80),
    "Reacher-v0": ({}, 38),
}


@pytest.mark.parametrize("game", sorted(folder.name for folder in AGENTS.iterdir() if folder.is_dir()))
def test_a_shipped_agent_plays_well(game):
    kwargs, least = GOOD_PLAY[game]
    env = sb3_lab.make_vec_env(game, 10, seed=123, env_kwargs=kwargs)
    assert sb3_lab.evaluate_policy(sb3_lab.pretrained(game), env, 10)[0] > least
