"""Optimisers, buffers and noise: saved as the user left them, and never in the way of predicting."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.her import GoalSelectionStrategy

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from sb3_lab.storage.agent import load_agent
from sb3_lab.storage.archive import read_archive, write_archive
from tests.storage.agents import AGENTS, assert_same, lanes, off_policy, predictions


def replaced(policy, network):
    policy.optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)


def regrouped(policy, network):
    *rest, last = network.parameters()
    policy.optimizer = torch.optim.AdamW([{"params": [last], "weight_decay": 0.5}, {"params": rest}])


def frozen(policy, network):
    first, *rest = network.parameters()
    first.requires_grad_(False)
    policy.optimizer = torch.optim.Adam(rest)


def changed(name, change):
    agent = AGENTS[name]()
    owner = agent.policy.critic if name == "sac" else agent.policy
    change(owner, getattr(owner, "q_net", owner))
    return agent.learn(48)


@pytest.mark.parametrize("change", [replaced, regrouped, frozen])
@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
def test_the_optimiser_that_a_user_put_in_comes_back_from_a_model_and_from_a_checkpoint(name, change, tmp_path):
    agent, resumed = changed(name, change), AGENTS[name]()
    agent.save(tmp_path / "agent")
    write_archive(tmp_path / "state", "checkpoint", agent.get_state())
    assert_same(load_agent(tmp_path / "agent").get_parameters(), agent.get_parameters())
    agent.learn(32, reset_num_timesteps=False)
    resumed.set_state(read_archive(tmp_path / "state", "checkpoint"))
    assert_same(resumed.learn(32, reset_num_timesteps=False).get_parameters(), agent.get_parameters())


class Mine(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    "make",
    [lambda weights: Mine(weights), lambda weights: torch.optim.SGD([*weights, torch.nn.Parameter(torch.ones(1))])],
)
def test_an_optimiser_that_cannot_be_made_again_starts_afresh_with_a_warning(make, tmp_path):
    agent = AGENTS["ppo"]()
    agent.policy.optimizer = make(agent.policy.parameters())
    agent.learn(16).save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="a new one is built"):
        loaded = load_agent(tmp_path / "agent", lanes("CartPole-v1"))
    assert_same(predictions(loaded), predictions(agent))
    assert type(loaded.learn(16).policy.optimizer) is torch.optim.Adam


class Costly(BitFlippingEnv):
    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"cost": 5.0}

    def compute_reward(self, achieved, desired, infos):
        cost = np.array([info.get("cost", 0) for info in infos]) if isinstance(infos, np.ndarray) else 0
        return super().compute_reward(achieved, desired, infos) - cost


def hindsight(cls, **changes):
    kwargs = {"copy_info_dict": True, "goal_selection_strategy": GoalSelectionStrategy.FINAL}
    settings = {"replay_buffer_class": sb3.HerReplayBuffer, "replay_buffer_kwargs": kwargs}
    return off_policy(cls, Costly(4, cls is stock.SAC, 4), policy="MultiInputPolicy", **settings | changes)


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("cls", [sb3_lab.DQN, stock.SAC])
def test_a_hindsight_agent_predicts_with_no_environment_and_keeps_its_enum_and_infos(cls, tmp_path):
    agent = hindsight(cls, buffer_size=400, learning_starts=999).learn(300)
    agent.save(tmp_path / "agent")
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = load_agent(tmp_path / "agent")
    assert_same(predictions(loaded), predictions(agent))
    loaded.set_env(agent.env)
    loaded.load_replay_buffer(tmp_path / "buffer.pkl", truncate_last_traj=False)
    assert loaded.replay_buffer.goal_selection_strategy is GoalSelectionStrategy.FINAL
    assert_same(loaded.replay_buffer.infos[:300].tolist(), agent.replay_buffer.infos[:300].tolist())
    assert loaded.replay_buffer.sample(200).rewards.mean() < -3


@pytest.mark.parametrize(("steps", "size", "rows"), [(60, 2000, 1000), (60, 20, 31), (260, 2000, 100)])
def test_sb3s_buffer_loads_whole_into_an_agent_with_another_buffer_size(steps, size, rows, tmp_path):
    def make(size):
        return off_policy(stock.TD3, lanes("Pendulum-v1"), buffer_size=size, learning_starts=999, train_freq=1)

    agent, other = make(200).learn(steps), make(size)
    agent.save_replay_buffer(tmp_path / "buffer.pkl")
    other.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    saved, loaded = agent.replay_buffer, other.replay_buffer
    assert (loaded.size(), loaded.pos, loaded.buffer_size) == (saved.size(), saved.pos, rows)
    np.testing.assert_array_equal(loaded.observations[: saved.size()], saved.observations[: saved.size()])


class Counting:
    added = 0

    def add(self, *transition):
        self.added += 1
        super().add(*transition)


@pytest.mark.parametrize("base", [sb3_lab.ReplayBuffer, buffers.ReplayBuffer])
def test_a_users_buffer_keeps_its_numbers_and_is_needed_only_to_train(base, tmp_path):
    cls = type("Own", (Counting, base), {"__module__": __name__})
    agent = off_policy(sb3_lab.DQN, lanes("CartPole-v1"), replay_buffer_class=cls).learn(24)
    agent.save(tmp_path / "agent", include=["replay_buffer"])
    assert load_agent(tmp_path / "agent", trust=[cls]).replay_buffer.added == 12
    with pytest.warns(UserWarning, match="without its replay buffer"):
        untrusting = load_agent(tmp_path / "agent", lanes("CartPole-v1"))
    assert_same(predictions(untrusting), predictions(agent))
    with pytest.raises(UserError, match=r"replay_buffer_class.*trust"):
        untrusting.learn(8)


class Needy(sb3_lab.DQN):
    def __init__(self, policy, env, scale, **kwargs):
        super().__init__(policy, env, **kwargs)


def test_a_sound_file_is_not_called_damaged_when_the_code_that_opens_it_fails(tmp_path):
    AGENTS["dqn"]().save(tmp_path / "agent")
    with pytest.raises(UserError, match=r"passed its checksums, but cannot be loaded.*scale"):
        Needy.load(tmp_path / "agent")


class Trimmed(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        torch.nn.Linear(2**11, 2**11 + 99)  # as when a backbone is built, and its first layers taken


def test_a_model_at_the_readers_limits_loads(tmp_path):
    agent = off_policy(
        sb3_lab.DQN, lanes("CartPole-v1"), policy_kwargs={"net_arch": [], "features_extractor_class": Trimmed}
    )
    agent.n_envs = 2**17
    agent.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", lanes("CartPole-v1"), trust=[Trimmed])
    assert_same(predictions(loaded), predictions(agent))
