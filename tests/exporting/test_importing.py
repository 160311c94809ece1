"""We play what stock Stable-Baselines3 and RL Zoo wrote, and unpickle none of it."""

import json
import pickle
import textwrap
import zipfile

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from tests.exporting.tasks import CLASSES, FORCES, Noise, fresh_inputs, lively, settings_for, task
from tests.exporting.test_stock_zip import STOCK
from tests.runs.commands import command

TANH = {"policy_kwargs": {"activation_fn": torch.nn.Tanh, "optimizer_class": torch.optim.RMSprop}}
CASES = [
    ("dqn", "vector", {"learning_rate": LinearSchedule(1e-3, 1e-4, 0.5), "train_freq": 2, "n_steps": 3} | TANH),
    ("dqn", "image", {}),
    ("ddpg", "dict", {"action_noise": NormalActionNoise(np.zeros(2), np.ones(2) / 4), "train_freq": (1, "episode")}),
    ("td3", "dict with image", {}),
    ("sac", "vector", {"use_sde": True}),
    ("sac", "discrete", {"ent_coef": 0.3}),
    ("ppo", "dict", {"actions": FORCES, "clip_range": LinearSchedule(0.3, 0.1, 1), "use_sde": True}),
    ("ppo", "image", {"actions": spaces.MultiDiscrete([2, 3])}),
    ("qrdqn", "vector", {"policy_kwargs": {"n_quantiles": 5}}),
    ("maskable-ppo", "dict with mask", {}),
]


@pytest.fixture(autouse=True)
def no_unpickling(monkeypatch, tmp_path):
    def refuse(*_, **__):
        pytest.fail("something was unpickled")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cloudpickle, "loads", refuse)


def saved(algo, kind, actions=None, **changes):
    model = lively(STOCK[algo](env=task(algo, kind, actions), **settings_for(algo, kind, **changes)).learn(32))
    model.save("stock")
    return model


@pytest.mark.parametrize(("algo", "kind", "settings"), CASES, ids=lambda each: str(each)[:16])
def test_a_stock_zip_acts_alike_and_trains_on(algo, kind, settings, monkeypatch):
    model, env = saved(algo, kind, **settings), task(algo, kind, settings.get("actions"))
    with monkeypatch.context() as patched:
        for name in ("load", "loads", "Unpickler"):
            patched.setattr(pickle, name, cloudpickle.loads)
        agents = sb3_lab.load("stock.zip"), CLASSES[algo].load("stock", env)
    agents[0].save("ours")
    observations, keywords = fresh_inputs(env, 50)
    expected = model.predict(observations, deterministic=True, **keywords)[0]
    for agent in (*agents, sb3_lab.load("ours")):
        assert type(agent) in (CLASSES[algo], getattr(sb3_lab, CLASSES[algo].__name__, None))  # or its drop-in
        assert (agent.observation_space, agent.action_space) == (model.observation_space, model.action_space)
        np.testing.assert_allclose(agent.predict(observations, deterministic=True, **keywords)[0], expected, atol=1e-5)
    for name in ("gamma", "n_steps", "train_freq", "num_timesteps", "log_ent_coef", "ent_coef", "action_noise"):
        assert repr(getattr(agents[1], name, None)) == repr(getattr(model, name, None))
    assert agents[1].lr_schedule(0.8) == model.lr_schedule(0.8)
    torch.testing.assert_close(
        *({name: state.get("state") for name, state in each.get_parameters().items()} for each in (agents[1], model))
    )
    assert agents[1].learn(8, reset_num_timesteps=False).num_timesteps >= 40


class Doubling(FlattenExtractor):
    def __init__(self, space, function=None):
        super().__init__(space)

    def forward(self, observations):
        return 2 * observations


def test_what_exists_only_as_a_pickle_is_asked_for_by_name():
    saved("dqn", "vector", learning_rate=lambda left: left / 100)
    with pytest.raises(UserError, match=r"load\(path, env, learning_rate=...\)"):
        sb3_lab.DQN.load("stock", task("dqn", "vector")).learn(8)
    assert sb3_lab.DQN.load("stock", task("dqn", "vector"), learning_rate=0.1).learn(8).lr_schedule(1) == 0.1

    keywords = {"net_arch": [4], "features_extractor_class": Doubling, "features_extractor_kwargs": {"function": abs}}
    saved("ppo", "vector", policy_kwargs=keywords)
    with pytest.raises(UserError, match="Pass policy_kwargs= to load"):
        sb3_lab.load("stock")
    assert type(sb3_lab.load("stock", policy_kwargs=keywords).policy.features_extractor) is Doubling

    env = Noise(spaces.Box(0, np.arange(1, 1100), dtype=np.int64), spaces.Discrete(2))
    sb3.PPO("MlpPolicy", env).save("stock")
    with pytest.raises(UserError, match="Pass env= or observation_space= to load"):
        sb3_lab.load("stock")
    assert sb3_lab.load("stock", env=env).observation_space == env.observation_space


def test_a_users_class_needs_trust_and_another_task_or_algorithm_is_refused():
    saved("ppo", "vector", policy_kwargs={"features_extractor_class": Doubling})
    with pytest.raises(UserError, match="--trust"):
        sb3_lab.load("stock")
    assert type(sb3_lab.load("stock", trust=[Doubling]).policy.features_extractor) is Doubling
    with pytest.raises(UserError, match="holds a PPO, not a DQN"):
        sb3_lab.DQN.load("stock")
    with pytest.raises(UserError, match="trained on another task"):
        stock.PPO.load("stock", gym.make("CartPole-v1"), trust=[Doubling])
    for other in (sb3.A2C("MlpPolicy", "CartPole-v1"), RecurrentPPO("MlpLstmPolicy", "CartPole-v1")):
        other.save("other")
        with pytest.raises(UserError, match="an algorithm that sb3_lab does not have"):
            sb3_lab.load("other")


@pytest.mark.parametrize("data", ["[1, 2]", "{", "{}", json.dumps({"policy_class": {"__module__": 3}})])
def test_damaged_settings_are_reported(data):
    with zipfile.ZipFile("stock.zip", "w") as archive:
        archive.writestr("data", data)
        archive.writestr("_stable_baselines3_version", "2.9.0")
    with pytest.raises(UserError, match=r"stock\.zip"):
        sb3_lab.load("stock.zip")


def zoo_run(tmp_path, env, settings):
    """Laid out as ``python -m rl_zoo3.train`` leaves it."""
    folder, head = tmp_path / "CartPole-v1_1", "!!python/object/apply:collections.OrderedDict\n"
    model = lively(sb3.PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, seed=4288830448).learn(8))
    model.save(folder / "CartPole-v1")
    (folder / "CartPole-v1").mkdir()
    (folder / "CartPole-v1/config.yml").write_text(f"{head}- - - n_timesteps\n    - 50000.0\n{settings}")
    arguments = """\
        - - - algo
            - ppo
          - - env
            - CartPole-v1
          - - env_kwargs
            - max_episode_steps: 7
          - - eval_env_kwargs
            - null
          - - hyperparams
            - policy_kwargs:
                activation_fn: !!python/name:torch.nn.modules.activation.ReLU ''
    """
    (folder / "CartPole-v1/args.yml").write_text(head + textwrap.dedent(arguments))
    return model, folder


@pytest.mark.filterwarnings("ignore:Path .* does not exist")
def test_a_run_of_rl_zoo_is_loaded_evaluated_and_exported(tmp_path, capsys):
    env = VecFrameStack(make_vec_env("CartPole-v1"), 2)
    model, folder = zoo_run(tmp_path, env, "  - - frame_stack\n    - 2\n  - - normalize\n    - false\n")
    seen = np.random.default_rng(0).normal(size=(50, 8))
    for agent in (stock.PPO.load(folder), sb3_lab.load(folder)):
        assert np.array_equal(agent.predict(seen, deterministic=True)[0], model.predict(seen, deterministic=True)[0])
    assert command(f"evaluate {folder} --episodes 2 --json") == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 7
    assert command(f"export {folder} agent.pt2") == 0
    assert command(f"evaluate {folder} --best") == 2
    assert "has no best_model.zip" in capsys.readouterr().err

    with (folder / "CartPole-v1/config.yml").open("a") as file:
        file.write("  - - env_wrapper\n    - their_module.Wrapper\n")
    assert command(f"evaluate {folder}") == 2
    assert "--trust their_module" in capsys.readouterr().err


def test_a_lone_zip_is_evaluated_in_the_environment_named(capsys):
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1).save("stock")
    assert command("evaluate stock.zip --env CartPole-v1 --env-kwargs max_episode_steps:5 --episodes 2 --json") == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == 5


@pytest.mark.filterwarnings("ignore:Path .* does not exist")
def test_rl_zoos_pickled_statistics_are_asked_for_and_then_kept(tmp_path, capsys):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model, folder = zoo_run(tmp_path, env, "  - - normalize\n    - true\n")
    assert command(f"evaluate {folder}") == command(f"train --algo ppo --env CartPole-v1 -i {folder}") == 2
    assert capsys.readouterr().err.count("vecnormalize.pkl") == 2
    with pytest.raises(UserError, match=r"env=VecNormalize.load\(.*vecnormalize.pkl"):
        stock.PPO.load(folder)

    sb3_lab.load(folder, env=env).save("ours")
    raw = np.random.default_rng(0).normal(size=(50, 4)) / 10
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    assert np.array_equal(sb3_lab.load("ours").predict(raw, deterministic=True)[0], expected)
