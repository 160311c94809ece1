"""RL Zoo's own files, read from the installed package without importing it."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from sb3_lab import build, preset
from sb3_lab.config.document import read_document
from sb3_lab.config.entries import list_entries
from sb3_lab.config.environments import find_spec
from sb3_lab.config.presets import build_config
from sb3_lab.errors import UserError

ZOO = importlib.util.find_spec("rl_zoo3")
pytestmark = pytest.mark.skipif(ZOO is None, reason="needs RL Zoo's YAML: pip install --no-deps rl_zoo3")
A_FEW_STEPS = {"buffer_size": 64, "learning_starts": 2, "batch_size": 2, "train_freq": 4, "gradient_steps": 1}


def entries(algo):
    return list_entries(read_document(Path(ZOO.origin).with_name("hyperparams") / f"{algo}.yml")) if ZOO else []


def installed_env(algo, key):
    without_entry = "FrozenLake-v1" if "dqn" in algo else "InvertedPendulum-v5"
    env = {"atari": "PongNoFrameskip-v4", "default": without_entry}.get(key, key)
    try:
        return find_spec(env).id
    except UserError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("algo", ["dqn", "ddpg", "td3", "qrdqn", "ppo", "sac"])
def test_every_entry_is_accepted_unchanged(algo):
    for entry in entries(algo):
        assert build_config(entry, algo, entry.env, {}).n_timesteps == int(entry.settings["n_timesteps"])


@pytest.mark.filterwarnings("ignore:.*is out of date")
@pytest.mark.parametrize(
    ("algo", "entry"),
    [
        pytest.param(algo, entry, id=f"{algo}-{entry.key}")
        for algo in ("dqn", "ddpg", "td3", "qrdqn")
        for entry in entries(algo)
        if "Bullet" not in entry.key or importlib.util.find_spec("pybullet_envs_gymnasium")
    ],
)
def test_every_entry_with_an_installed_environment_builds_and_trains(algo, entry):
    agent = build(preset(algo, installed_env(algo, entry.key), conf=entry.document.path, params=A_FEW_STEPS), seed=0)
    before = agent.policy.parameters_to_vector().copy()
    after = agent.learn(8).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert not np.array_equal(before, after)
