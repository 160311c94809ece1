"""Stock Stable-Baselines3 plays the ``.zip`` that we export."""

import base64
import json
import zipfile

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_lab
from sb3_lab.config.values import parse_pairs
from sb3_lab.dqn.policies import DQNPolicy
from sb3_lab.errors import UserError
from tests.exporting.tasks import CLASSES, FORCES, fresh_inputs, task, trained

STOCK = {"dqn": sb3.DQN, "ddpg": sb3.DDPG, "td3": sb3.TD3, "sac": sb3.SAC, "ppo": sb3.PPO}
STOCK |= {"qrdqn": sb3_contrib.QRDQN, "maskable-ppo": sb3_contrib.MaskablePPO}
TIGHT = {"normalize_observations": {"clip": 0.5}}
CASES = [
    *((algo, "vector", {}) for algo in ("dqn", "ddpg", "td3", "sac", "ppo", "qrdqn")),
    ("dqn", "vector", {"dueling": True, "noisy": True, "double": True, "prioritized": True, "n_steps": 3} | TIGHT),
    ("dqn", "vector", {"dueling": True, "policy_kwargs": {"net_arch": []}}),
    ("dqn", "image", {"dueling": True, "noisy": True}),
    ("dqn", "dict with image", {"noisy": True}),
    ("td3", "dict", TIGHT),
    ("sac", "vector", {"use_sde": True} | TIGHT),
    ("sac", "image", {"policy_kwargs": {"share_features_extractor": True}}),
    ("ppo", "dict", {"actions": FORCES, "policy_kwargs": {"net_arch": {"pi": [], "vf": [8]}}}),
    ("ppo", "vector", {"actions": FORCES, "normalize_actions": True}),
    ("sac", "vector", {"normalize_actions": True}),
    ("maskable-ppo", "masked", {}),
]


class OwnPolicy(DQNPolicy):
    pass


class OwnStockPolicy(ActorCriticPolicy):
    pass


def score(model, env):
    venv = DummyVecEnv([lambda: Monitor(env)])
    venv.seed(3)
    return evaluate_policy(model, venv, 3)[0]


@pytest.mark.parametrize(("algo", "kind", "settings"), CASES, ids=lambda each: str(each)[:16])
def test_stock_sb3_plays_the_export_to_the_same_score_and_trains_on(algo, kind, settings, tmp_path):
    agent, env = trained(algo, kind, **settings), task(algo, kind, settings.get("actions"))
    file = sb3_lab.export_agent(agent, tmp_path / "agent.zip", verbose=0)
    fields = json.loads(zipfile.ZipFile(file).read("data")).values()
    pickles = [base64.b64decode(each[":serialized:"]) for each in fields if isinstance(each, dict) and ":type:" in each]
    assert not any(b"sb3_lab" in each for each in pickles)

    observations, keywords = fresh_inputs(env, 100)
    expected = agent.predict(observations, deterministic=True, **keywords)[0]
    assert len(np.unique(expected, axis=0)) > 1
    for model in (CLASSES[algo].load(file), stock := STOCK[algo].load(file, env)):
        actions = model.predict(observations, deterministic=True, **keywords)[0]
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=2e-3 if expected.dtype.kind == "f" else 0)
    assert score(stock, env) == pytest.approx(score(agent, env), rel=1e-4)
    assert (stock.gamma, stock.seed, stock.learn(4, reset_num_timesteps=False).num_timesteps >= 36) == (0.99, 0, True)


def test_rescaled_actions_keep_their_spread(tmp_path):
    agent = trained("ppo", "vector", FORCES, normalize_actions=True)
    stock = sb3.PPO.load(sb3_lab.export_agent(agent, tmp_path / "agent.zip", verbose=0))
    np.testing.assert_allclose((stock.policy.log_std - agent.policy.log_std).exp().detach(), [0.005, 30], rtol=1e-5)


@pytest.mark.parametrize("env", ["CartPoleEnv", "PendulumEnv"])
def test_the_default_recipe_is_refused_with_a_cure_that_works(env, tmp_path):
    def exported(params):
        sizes = {"n_timesteps": 64, "buffer_size": 64, "n_envs": 2, "learning_starts": 56}
        config = sb3_lab.preset("auto", f"gymnasium.envs.classic_control:{env}", params=sizes | params)
        return sb3_lab.export_agent(sb3_lab.build(config, seed=0).learn(64), tmp_path / "agent.zip", verbose=0)

    with pytest.raises(UserError, match="train with -params") as refusal:
        exported({})
    assert exported(parse_pairs(str(refusal.value).partition("-params ")[2].rstrip(".").split())).exists()


def test_a_users_own_policy_goes_along_as_it_is(tmp_path):
    agent = trained("ppo", "vector", policy=OwnStockPolicy, normalize_observations=False)
    file = sb3_lab.export_agent(agent, tmp_path / "agent.zip", verbose=0)
    assert type(sb3.PPO.load(file).policy) is OwnStockPolicy


def test_the_critics_and_the_values_come_along(tmp_path):
    agent = trained("td3", "dict", **TIGHT)
    stock = sb3.TD3.load(sb3_lab.export_agent(agent, tmp_path / "agent.zip", verbose=0))
    seen = agent.policy.obs_to_tensor(fresh_inputs(task("td3", "dict"), 50)[0])[0]
    values = [each.critic_target(seen, agent.actor(seen))[1].detach() for each in (agent, stock)]
    np.testing.assert_allclose(*values, atol=1e-4)

    agent = trained("dqn", "vector", dueling=True)
    stock = sb3.DQN.load(sb3_lab.export_agent(agent, tmp_path / "agent.zip", verbose=0))
    seen = agent.policy.obs_to_tensor(fresh_inputs(task("dqn", "vector"), 50)[0])[0]
    np.testing.assert_allclose(agent.q_net(seen).detach(), stock.q_net(seen).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("algo", "kind", "settings", "cause"),
    [
        ("dqn", "vector", {"distributional": True}, "distributional=True"),
        ("sac", "vector", {"layer_norm": True}, "layer_norm=True"),
        ("ppo", "vector", {"actions": spaces.Box(0, np.inf, (2,)), "normalize_actions": True}, "normalize_actions"),
        ("dqn", "masked", {}, "action masks"),
        ("dqn", "vector", {"policy": OwnPolicy}, "the policy OwnPolicy"),
        ("ppo", "vector", {"policy": OwnStockPolicy}, "normalize_observations in the policy OwnStockPolicy"),
        ("dqn", "vector", {"actions": spaces.MultiDiscrete([2, 2])}, "the actions MultiDiscrete"),
        ("ppo", "vector", {"actions": FORCES} | TIGHT, "the clipping of normalize_observations"),
    ],
)
def test_what_stock_sb3_cannot_express_is_named(algo, kind, settings, cause, tmp_path):
    with pytest.raises(UserError, match=f"cannot express {cause}.*Export to .onnx"):
        sb3_lab.export_agent(trained(algo, kind, **settings), tmp_path / "agent.zip")
    assert not list(tmp_path.iterdir())
