import io
import pickle
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from sb3_lab.storage.agent import load_agent
from sb3_lab.storage.values import build_space, describe_space
from tests.storage.agents import AGENTS, assert_same, lanes, off_policy, on_policy, predictions


def forbid_unpickling(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("unpickled")

    for module in (pickle, cloudpickle):
        for name in ("load", "loads", "Unpickler"):
            monkeypatch.setattr(module, name, refuse, raising=False)


@pytest.mark.parametrize("name", AGENTS)
def test_every_agent_loads_without_unpickling_and_trains_on(name, tmp_path, monkeypatch):
    agent = AGENTS[name]().learn(64)
    agent.save(tmp_path / "agent")
    with monkeypatch.context() as patch:
        forbid_unpickling(patch)
        patch.setattr(torch, "load", None)
        loaded = load_agent(tmp_path / "agent")
    assert type(loaded) is type(agent)
    assert_same(loaded.get_parameters(), agent.get_parameters())
    if name != "random":
        assert_same(predictions(loaded), predictions(agent))
    again = type(agent).load(tmp_path / "agent.zip", agent.get_env())
    assert again.num_timesteps == agent.num_timesteps
    assert again.learn(32, reset_num_timesteps=False).num_timesteps >= agent.num_timesteps


def test_a_model_goes_through_a_file_object():
    agent, file = AGENTS["ppo"](), io.BytesIO()
    agent.save(file)
    assert_same(stock.PPO.load(file).get_parameters(), agent.get_parameters())


@pytest.mark.parametrize("less", [{"exclude": ["policy.optimizer"]}, {"for_playing": True}])
def test_a_model_saved_with_less_is_smaller_and_plays_the_same(less, tmp_path):
    agent = AGENTS["dqn"]().learn(64)
    agent.save(tmp_path / "small", **less)
    agent.save(tmp_path / "whole")
    assert (tmp_path / "small.zip").stat().st_size < (tmp_path / "whole.zip").stat().st_size
    assert_same(predictions(sb3_lab.DQN.load(tmp_path / "small")), predictions(agent))


def test_the_wrong_algorithm_and_the_wrong_task_are_named(tmp_path):
    AGENTS["ppo"]().save(tmp_path / "agent")
    with pytest.raises(UserError, match="holds a PPO, not a QRDQN"):
        stock.QRDQN.load(tmp_path / "agent")
    with pytest.raises(UserError, match="trained on another task"):
        stock.PPO.load(tmp_path / "agent", gym.make("Acrobot-v1"))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.array([1, 2.0]), dtype=np.float64),
        spaces.Box(0, 255, (2, 3, 3), np.uint8),
        spaces.Box(0, 1, (), np.float32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [0, 0]]),
        spaces.MultiBinary([2, 3]),
        spaces.Dict([("z", spaces.MultiBinary(2)), ("a", spaces.Tuple([spaces.Discrete(2), spaces.Text(4)]))]),
        spaces.OneOf([spaces.Discrete(2), spaces.Sequence(spaces.Discrete(3))]),
    ],
)
def test_spaces_come_back_equal_and_in_order(space):
    rebuilt = build_space(describe_space(space))
    assert rebuilt == space and repr(rebuilt) == repr(space)


def test_a_linear_schedule_is_data(tmp_path):
    AGENTS["dqn"]().save(tmp_path / "agent")
    assert sb3_lab.DQN.load(tmp_path / "agent").lr_schedule(0.5) == pytest.approx(0.0055)


@pytest.mark.parametrize(("cls", "setting"), [("DQN", "learning_rate"), ("PPO", "clip_range")])
def test_a_lambda_schedule_predicts_and_must_be_passed_again_to_train(cls, setting, tmp_path):
    cls, make = (sb3_lab.DQN, off_policy) if cls == "DQN" else (stock.PPO, on_policy)
    agent = make(cls, lanes("CartPole-v1"), **{setting: lambda remaining: 0.01}).learn(32)
    agent.save(tmp_path / "agent")
    loaded = cls.load(tmp_path / "agent", lanes("CartPole-v1"))
    assert_same(predictions(loaded), predictions(agent))
    with pytest.raises(UserError, match=f"{setting}=..."):
        loaded.learn(32)
    for again in ({setting: lambda remaining: 0.01}, {"custom_objects": {setting: 0.01}}):
        assert cls.load(tmp_path / "agent", lanes("CartPole-v1"), **again).learn(32).num_timesteps == 32


def test_a_schedule_assigned_after_loading_is_used(tmp_path):
    off_policy(stock.TD3, lanes("Pendulum-v1"), learning_rate=lambda remaining: 0.01).save(tmp_path / "agent")
    loaded = stock.TD3.load(tmp_path / "agent", lanes("Pendulum-v1"))
    loaded.learning_rate = 0.002
    assert loaded.learn(32).actor.optimizer.param_groups[0]["lr"] == 0.002


def test_code_in_policy_kwargs_is_asked_for_again(tmp_path):
    kwargs = {"net_arch": [8], "activation_fn": lambda: torch.nn.LeakyReLU(0.5)}
    agent = on_policy(stock.PPO, lanes("CartPole-v1"), policy_kwargs=kwargs)
    with pytest.warns(UserWarning, match="policy_kwargs holds code"):
        agent.save(tmp_path / "agent")
    with pytest.raises(UserError, match="Pass policy_kwargs="):
        stock.PPO.load(tmp_path / "agent")
    assert_same(predictions(stock.PPO.load(tmp_path / "agent", policy_kwargs=kwargs)), predictions(agent))


class Counting(stock.PPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.lock, self.visits = threading.Lock(), {(0, 1): 0}


def test_a_subclass_keeps_its_own_data_and_remakes_what_cannot_be_stored(tmp_path):
    agent = on_policy(Counting, lanes("CartPole-v1"))
    agent.visits[0, 1] = 5
    agent.save(tmp_path / "agent")
    loaded = Counting.load(tmp_path / "agent", lanes("CartPole-v1")).learn(16)
    assert loaded.visits == {(0, 1): 5} and not loaded.lock.locked()
    with pytest.raises(UserError, match="trust"):
        load_agent(tmp_path / "agent")


@pytest.fixture
def normalized(tmp_path):
    agent = off_policy(stock.TD3, VecNormalize(lanes("Pendulum-v1"))).learn(64)
    agent.save(tmp_path / "agent")
    return agent


def test_load_agent_takes_raw_observations_and_the_drop_in_load_normalised_ones(normalized, tmp_path):
    raw = np.array([1.0, 0.0, 5.0], np.float32)
    scaled = normalized.env.normalize_obs(raw)
    expected = normalized.predict(scaled)[0]
    assert expected != normalized.predict(raw)[0]
    assert load_agent(tmp_path / "agent").predict(raw)[0] == pytest.approx(expected, abs=1e-6)
    assert stock.TD3.load(tmp_path / "agent").predict(scaled)[0] == expected


def test_statistics_reach_a_new_environment_and_survive_another_save(normalized, tmp_path):
    stock.TD3.load(tmp_path / "agent").save(tmp_path / "agent")
    late = load_agent(tmp_path / "agent")
    late.set_env(lanes("Pendulum-v1"))
    for loaded in (load_agent(tmp_path / "agent", lanes("Pendulum-v1")), late):
        np.testing.assert_allclose(loaded.observation_normalizer.parts[0].center, normalized.env.obs_rms.mean, 1e-6)
        assert_same(loaded.env.ret_rms.var, normalized.env.ret_rms.var)
    for load in (stock.TD3.load, load_agent):
        wrapped = load(tmp_path / "agent", VecNormalize(lanes("Pendulum-v1")))
        assert_same(wrapped.get_vec_normalize_env().obs_rms.mean, normalized.env.obs_rms.mean)
        assert wrapped.observation_normalizer is None


def test_a_huge_buffer_is_not_allocated_to_predict(tmp_path):
    agent = AGENTS["dqn"]()
    agent.buffer_size = 10**13
    agent.save(tmp_path / "agent")
    loaded = sb3_lab.DQN.load(tmp_path / "agent", lanes("CartPole-v1"))
    assert_same(predictions(loaded), predictions(agent))
    with pytest.raises(UserError, match="would fit"):
        loaded.learn(10)


def test_the_buffer_has_its_full_size_on_first_use_and_the_networks_stay(tmp_path):
    off_policy(sb3_lab.DQN, lanes("CartPole-v1"), buffer_size=5000).save(tmp_path / "agent")
    loaded = sb3_lab.DQN.load(tmp_path / "agent")
    policy, stream = loaded.policy, torch.get_rng_state()
    assert loaded.replay_buffer.buffer_size == 2500
    assert loaded.policy is policy and torch.equal(stream, torch.get_rng_state())


@pytest.mark.parametrize("name", ["rainbow", "td3"])
def test_a_replay_buffer_is_saved_and_loaded_without_pickles(name, tmp_path, monkeypatch):
    agent, fresh = AGENTS[name]().learn(64), AGENTS[name]()
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    agent.save(tmp_path / "agent", include=["replay_buffer"])
    forbid_unpickling(monkeypatch)
    fresh.load_replay_buffer(tmp_path / "buffer.pkl", truncate_last_traj=False)
    for buffer in (fresh.replay_buffer, load_agent(tmp_path / "agent").replay_buffer):
        for field in ("observations", "next_observations", "actions", "rewards", "dones", "pos"):
            assert_same(np.array(getattr(buffer, field)), np.array(getattr(agent.replay_buffer, field)))


def test_a_buffer_of_another_number_of_environments_is_refused(tmp_path):
    AGENTS["td3"]().learn(32).save_replay_buffer(tmp_path / "buffer")
    other = off_policy(stock.TD3, "Pendulum-v1", replay_buffer_class=ReplayBuffer)
    with pytest.raises(UserError, match="Replay buffer mismatch"):
        other.load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize(("name", "env_id"), [("DQN", "CartPole-v1"), ("DDPG", "Pendulum-v1")])
def test_weights_of_a_stock_zip_are_imported_without_running_its_pickles(name, env_id, tmp_path, monkeypatch):
    theirs = off_policy(getattr(sb3, name), lanes(env_id)).learn(64)
    theirs.save(tmp_path / "stock")
    ours, warmed = (off_policy(getattr(sb3_lab, name), lanes(env_id), seed=1) for _ in range(2))
    with monkeypatch.context() as patch:
        forbid_unpickling(patch)
        ours.set_parameters(tmp_path / "stock")
        assert warmed.warm_start(tmp_path / "stock") == []
        loaded = type(ours).load(tmp_path / "stock")
    for agent in (ours, warmed, loaded):
        assert_same(agent.policy.state_dict(), theirs.policy.state_dict())
        np.testing.assert_allclose(predictions(agent), predictions(theirs), atol=1e-6)
    assert ours.learn(64).num_timesteps == 64


def test_a_partial_warm_start_takes_whole_matching_layers_only(tmp_path):
    source = off_policy(sb3_lab.DQN, lanes("CartPole-v1"), policy_kwargs={"net_arch": [8, 8]})
    source.save(tmp_path / "source")
    target = off_policy(sb3_lab.DQN, lanes("Acrobot-v1"), policy_kwargs={"net_arch": [8, 8]}, seed=1)
    first_bias = target.q_net.q_net[0].bias.clone()
    with pytest.raises(UserError, match="partial=True"):
        target.warm_start(tmp_path / "source")
    left = target.warm_start(tmp_path / "source", partial=True)
    assert {name.split(".")[2] for name in left} == {"0", "4"}
    assert torch.equal(target.q_net.q_net[2].weight, source.q_net.q_net[2].weight)
    assert torch.equal(target.q_net.q_net[0].bias, first_bias)


def test_a_warm_start_of_named_layers_leaves_the_others_fresh(tmp_path):
    source, target = (off_policy(sb3_lab.DQN, lanes("CartPole-v1"), seed=seed) for seed in (0, 1))
    source.save(tmp_path / "source")
    with pytest.raises(UserError, match=r"No saved layer has 'cnn' in its name. There are q_net.q_net.0"):
        target.warm_start(tmp_path / "source", layers="cnn")
    target.warm_start(tmp_path / "source", layers="q_net.0")
    for network in (target.q_net, target.q_net_target):
        assert torch.equal(network.q_net[0].weight, source.q_net.q_net[0].weight)
        assert not torch.equal(network.q_net[2].weight, source.q_net.q_net[2].weight)


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    on_policy(stock.PPO, lanes("Acrobot-v1"), seed=1).save(tmp_path / "other")
    agent = AGENTS["ppo"]()
    with pytest.raises(UserError, match=r"action_net.bias: saved shape=\(3,\), expected \(2,\)"):
        agent.set_parameters(tmp_path / "other")
    assert_same(agent.get_parameters(), AGENTS["ppo"]().get_parameters())
