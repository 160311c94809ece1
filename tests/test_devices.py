"""``device="auto"``, with torch's device that holds no data standing in for a GPU."""

import pytest
import torch
from stable_baselines3.common import base_class

import sb3_lab

GPU = "meta"


@pytest.fixture(autouse=True)
def has_a_gpu(monkeypatch):
    monkeypatch.setattr(base_class, "get_device", lambda device: torch.device(GPU if device == "auto" else device))


def devices(model):
    buffer = getattr(model, "replay_buffer", None) or model.rollout_buffer
    return {model.device.type, buffer.device.type, *(weight.device.type for weight in model.policy.parameters())}


@pytest.mark.parametrize(("algo", "env"), [("sac", "Pendulum-v1"), ("dqn", "CartPole-v1"), ("ppo", "CartPole-v1")])
def test_a_small_network_stays_on_the_cpu_when_built_and_when_loaded(algo, env, tmp_path):
    model = sb3_lab.build(sb3_lab.preset(algo, env))
    model.save(tmp_path / "model.zip")
    assert devices(model) == devices(sb3_lab.load(tmp_path / "model.zip")) == {"cpu"}


@pytest.mark.parametrize(
    ("policy", "env", "settings"),
    [
        ("CnnPolicy", "FlappyBirdPixels-v0", {}),
        ("MlpPolicy", "CartPole-v1", {"batch_size": 4096, "policy_kwargs": {"net_arch": [256, 256]}}),
        ("MlpPolicy", "CartPole-v1", {"device": GPU}),
    ],
)
def test_a_large_network_or_one_that_asks_for_it_gets_the_gpu(policy, env, settings):
    assert devices(sb3_lab.DQN(policy, env, buffer_size=10, **settings)) == {GPU}
