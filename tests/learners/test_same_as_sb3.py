"""With no switch set, our learners do SB3's maths and honour its extension points."""

from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import buffers, callbacks, envs, logger
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

import sb3_lab
from sb3_lab.errors import UserError
from tests.learners.tasks import SMALL, weights
from tests.systems import needs_fork


class Normed(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 8, bias=False), nn.BatchNorm1d(8))

    def forward(self, observations):
        return self.layers(observations)


def train_both_on_the_same_batches(name, env, updates=5, **settings):
    policy_kwargs = settings.pop("policy_kwargs", {})
    settings |= {"buffer_size": 500, "learning_starts": 1000, "seed": 0}
    theirs = getattr(sb3, name)("MlpPolicy", env, policy_kwargs=dict(policy_kwargs), **settings).learn(200)
    ours = getattr(sb3_lab, name)("MlpPolicy", env, policy_kwargs=dict(policy_kwargs), compile=False, **settings)
    ours.learn(1).set_parameters(theirs.get_parameters())
    ours.replay_buffer, start = theirs.replay_buffer, weights(ours)
    for model in (theirs, ours):
        np.random.seed(1)
        torch.manual_seed(1)
        model.train(updates, batch_size=settings.get("batch_size", 32))
    assert np.abs(weights(ours) - start).max() > 1e-5
    return ours, theirs


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        {},
        {"optimizer_kwargs": {"weight_decay": 0.1, "eps": 1e-4}},
        {"optimizer_class": torch.optim.AdamW},
        {"optimizer_class": torch.optim.RMSprop},
        {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {"momentum": 0.9}},
        {"features_extractor_class": Normed},
        {"net_arch": [256, 256]},
    ],
)
def test_dqn_updates_equal_sb3s(policy_kwargs):
    settings = {"learning_rate": 1e-3, "max_grad_norm": 0.3, "policy_kwargs": policy_kwargs}
    ours, theirs = train_both_on_the_same_batches("DQN", "CartPole-v1", **settings)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(theirs.logger.name_to_value["train/loss"], rel=1e-4)


@pytest.mark.parametrize(
    "policy_kwargs", [{}, {"n_critics": 2}, {"features_extractor_class": Normed, "share_features_extractor": True}]
)
def test_ddpg_updates_equal_sb3s(policy_kwargs):
    policy_kwargs = {"net_arch": [32, 32], **policy_kwargs}
    ours, theirs = train_both_on_the_same_batches("DDPG", "Pendulum-v1", tau=0.1, policy_kwargs=policy_kwargs)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
    for key in ("train/actor_loss", "train/critic_loss"):
        assert ours.logger.name_to_value[key] == pytest.approx(theirs.logger.name_to_value[key], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("TD3", {}),
        ("TD3", {"policy_delay": 3, "target_noise_clip": 0.1, "policy_kwargs": {"n_critics": 3}}),
        ("SAC", {}),
        ("SAC", {"ent_coef": 0.3, "target_update_interval": 2}),
        ("SAC", {"ent_coef": "auto_0.1", "target_entropy": 2.0, "policy_kwargs": {"net_arch": [256, 256]}}),
        ("SAC", {"use_sde": True}),
        ("SAC", {"policy_kwargs": {"features_extractor_class": Normed, "share_features_extractor": True}}),
    ],
)
def test_td3_and_sac_updates_equal_sb3s_on_the_same_noise(name, settings):
    settings = {**settings, "policy_kwargs": {"net_arch": [32, 32], **settings.get("policy_kwargs", {})}}
    ours, theirs = train_both_on_the_same_batches(name, "Pendulum-v1", tau=0.1, **settings)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=2e-5)
    logged = [{k: v for k, v in m.logger.name_to_value.items() if k.startswith("train/")} for m in (ours, theirs)]
    assert logged[0] == pytest.approx(logged[1], rel=1e-3)


def test_the_optimisers_state_is_sb3s_too():
    ours, theirs = train_both_on_the_same_batches("DQN", "CartPole-v1")
    states = [model.policy.optimizer.state_dict()["state"] for model in (ours, theirs)]
    torch.testing.assert_close(*states, check_dtype=False)


class Witness(callbacks.BaseCallback, logger.KVWriter):
    def __init__(self):
        super().__init__()
        self.keys, self.events = set(), []

    def write(self, key_values, key_excluded, step=0):
        self.keys |= set(key_values)

    def _on_rollout_start(self):
        self.events.append("rollout")

    def _on_step(self):
        shapes = [self.locals[name].shape for name in ("actions", "buffer_actions", "new_obs", "rewards", "dones")]
        rate = getattr(self.model, "exploration_rate", None)
        self.events.append((self.num_timesteps, self.model._n_updates, rate, shapes, len(self.locals["infos"])))
        return True


@pytest.mark.parametrize(
    ("name", "env"), [("DQN", "CartPole-v1"), *((name, "Pendulum-v1") for name in ("DDPG", "TD3", "SAC"))]
)
def test_callbacks_and_the_logger_see_what_they_see_under_sb3(name, env):
    witnesses = Witness(), Witness()
    for package, witness in zip((sb3, sb3_lab), witnesses, strict=True):
        venv = make_vec_env(env, 2, env_kwargs={"max_episode_steps": 10})
        model = getattr(package, name)("MlpPolicy", venv, train_freq=3, policy_kwargs={"net_arch": [8]}, seed=0)
        model.set_logger(logger.Logger(None, [witness]))
        model.learn(300, witness)
    assert witnesses[0].events == witnesses[1].events
    assert witnesses[0].keys == witnesses[1].keys


def test_stored_transitions_equal_sb3s_under_normalisation_and_frame_stacking():
    stored = []
    for package in (sb3, sb3_lab):
        venv = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 3, env_kwargs={"max_episode_steps": 9}), 2))
        model = package.DQN("MlpPolicy", venv, buffer_size=300, learning_starts=1000, train_freq=1, seed=0)
        model._sample_action = lambda *_: (np.array([0, 1, 1]),) * 2
        stored.append(model.learn(300).replay_buffer)
    for field in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_allclose(*(getattr(buffer, field) for buffer in stored), atol=1e-6)


def test_hindsight_replay_works():
    env = envs.BitFlippingEnv(3, max_steps=3)
    model = sb3_lab.DQN("MultiInputPolicy", env, 3e-3, replay_buffer_class=sb3.HerReplayBuffer, **SMALL)
    model.train_freq, model.target_update_interval = model.train_freq._replace(frequency=1), 100
    assert np.mean(model.learn(1200).ep_success_buffer) > 0.8


def test_a_buffer_that_cannot_honour_a_switch_is_refused():
    with pytest.raises(UserError, match="keeps no priorities"):
        sb3_lab.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=buffers.ReplayBuffer, prioritized=True)


def test_a_policy_written_for_sb3_trains_but_cannot_change_its_layers():
    class Theirs(DQNPolicy):
        pass

    model = sb3_lab.DQN(Theirs, "CartPole-v1", double=True, **SMALL)
    before = weights(model)
    assert (weights(model.learn(100)) != before).any()
    with pytest.raises(UserError, match="builds its own layers"):
        sb3_lab.DQN(Theirs, "CartPole-v1", dueling=True)


def test_discrete_observations_and_actions_that_start_elsewhere_work():
    env = gym.wrappers.TransformAction(gym.make("FrozenLake-v1"), lambda a: a - 7, gym.spaces.Discrete(4, start=7))
    model = sb3_lab.DQN("MlpPolicy", env, **SMALL).learn(100)
    assert set(model.replay_buffer.actions[:100].ravel()) == {7, 8, 9, 10}
    assert model.predict(0, deterministic=True)[0] in env.action_space


def test_frozen_layers_stay_frozen_and_replaced_weights_go_on_learning():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **SMALL).learn(50)
    first, last = model.q_net.q_net[0].requires_grad_(False), model.q_net.q_net[-1]
    model.learn(50).q_net.load_from_vector(model.q_net.parameters_to_vector() * 2)
    before = first.weight.clone(), last.weight.clone()
    model.train(3, 32)
    assert torch.equal(first.weight, before[0])
    assert not torch.equal(last.weight, before[1])


def test_an_environment_may_keep_its_own_frames_under_the_name_of_our_count():
    env = gym.make("CartPole-v1")
    env.unwrapped.stacked_frames = deque(maxlen=4)
    assert sb3_lab.DQN("MlpPolicy", env, **SMALL).learn(24).replay_buffer.size() == 24


@needs_fork
def test_dict_observations_from_subprocesses_need_not_have_the_declared_dtype():
    def make():
        space = gym.spaces.Dict(side=gym.spaces.Box(0, 1, (4,), np.uint8))
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: {"side": (x > 0) * 1}, space)

    env = SubprocVecEnv([make], start_method="fork")
    model = sb3_lab.DQN("MultiInputPolicy", env, exploration_final_eps=0, **SMALL).learn(40)
    env.close()
    assert set(model.replay_buffer.observations["side"].ravel()) == {0, 1}
