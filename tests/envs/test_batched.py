"""Gymnasium's ``VectorEnv`` and users' ``VecEnv``, against the arithmetic of a counting task."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as vector_wrappers
from stable_baselines3.common.buffers import NStepReplayBuffer

import sb3_lab
from sb3_lab import stock
from sb3_lab.common.envs.gymnasium_vec_env import adapt_vector_env
from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.errors import UserError
from tests.envs.batched_tasks import CounterBatch, make_sync, make_three_sb3_envs

WITHOUT_IDLE_STEPS = {
    **{mode.name: functools.partial(make_sync, mode) for mode in AutoresetMode},
    "simultaneous": functools.partial(CounterBatch, stagger=0),
    "recorded": lambda **kwargs: vector_wrappers.RecordEpisodeStatistics(make_sync(AutoresetMode.DISABLED, **kwargs)),
}
WITH_IDLE_STEPS = {
    "staggered": CounterBatch,
    "wrapped": lambda **kwargs: vector_wrappers.RecordEpisodeStatistics(make_sync(**kwargs)),
}
FACTORIES = WITHOUT_IDLE_STEPS | WITH_IDLE_STEPS
SMALL = {"learning_starts": 1000, "buffer_size": 300, "seed": 0}


def assert_transitions(observations, next_observations, rewards, terminated):
    steps, lengths = np.reshape(observations, (-1, 2)).T
    assert len(steps) and (steps < lengths).all()
    np.testing.assert_array_equal(np.reshape(next_observations, (-1, 2)), np.stack([steps + 1, lengths], axis=1))
    np.testing.assert_array_equal(np.ravel(rewards), steps + 1)
    np.testing.assert_array_equal(np.ravel(terminated), (steps + 1 == lengths) & (lengths % 2 == 1))


@pytest.mark.parametrize("name", FACTORIES)
def test_steps_follow_sb3s_contract(name):
    venv = adapt_vector_env(FACTORIES[name]())
    observations, idle_count, episode_count = venv.reset(), 0, 0
    for _ in range(30):
        next_observations, rewards, dones, infos = venv.step(np.zeros(3, int))
        for index, info in enumerate(infos):
            if IDLE_KEY in info:
                idle_count += 1
                assert dones[index] and not rewards[index] and "episode" not in info
                assert next_observations[index, 0] == venv.unwrapped.reset_infos[index]["steps"] == 0
                continue
            reached = info["terminal_observation"] if dones[index] else next_observations[index]
            terminated = dones[index] and not info["TimeLimit.truncated"]
            assert_transitions(observations[index], reached, rewards[index], terminated)
            assert info["steps"] == reached[0] and dones[index] == (reached[0] == reached[1]) == ("episode" in info)
            if dones[index]:
                episode_count += 1
                assert (info["episode"]["l"], info["episode"]["r"]) == (reached[1], sum(range(int(reached[1]) + 1)))
        observations = next_observations
    assert episode_count >= 18 and bool(idle_count) == (name in WITH_IDLE_STEPS)


@pytest.mark.parametrize("name", FACTORIES)
def test_dqn_stores_only_transitions_and_obeys_masks(name):
    agent = sb3_lab.DQN("MlpPolicy", FACTORIES[name](has_masks=True), **SMALL).learn(120)
    buffer = agent.replay_buffer
    rows = slice(buffer.size())
    terminated = buffer.dones[rows] * (1 - buffer.timeouts[rows])
    assert_transitions(buffer.observations[rows], buffer.next_observations[rows], buffer.rewards[rows], terminated)
    assert {episode["r"] for episode in agent.ep_info_buffer} <= {6, 10, 15}


@pytest.mark.parametrize("make_agent", [sb3_lab.DQN, stock.QRDQN])
def test_n_step_returns_never_cross_an_idle_step(make_agent):
    agent = make_agent("MlpPolicy", CounterBatch(), n_steps=3, gamma=1.0, **SMALL).learn(240)
    assert isinstance(agent.replay_buffer, sb3_lab.ReplayBuffer | NStepReplayBuffer)
    batch = agent.replay_buffer.sample(500)
    (first, lengths), (last, next_lengths) = batch.observations.T, batch.next_observations.T
    assert (lengths == next_lengths).all() and (first < last).all()
    assert (batch.rewards[:, 0] == (last * (last + 1) - first * (first + 1)) / 2).all()
    assert (batch.dones[:, 0] == ((last == lengths) & (lengths % 2 == 1))).all()


def test_a_rollout_holds_no_idle_step():
    agent = sb3_lab.build(sb3_lab.preset("a2c", CounterBatch, params={"n_envs": 3, "n_steps": 20})).learn(60)
    steps, lengths = agent.rollout_buffer.observations.reshape(-1, 2).T
    assert (steps < lengths).all()


def test_a_table_learns_nothing_about_terminal_states():
    settings = {"bins": 8, "bounds": [[0, 8], [0, 8]], "initial_value": 7.0, "seed": 0}
    agent = sb3_lab.TabularQ("MlpPolicy", "test/CounterBatch-v0", **settings).learn(300)
    first, terminal = agent.q_values[agent.grid.states_of(np.float32([[0, 3], [3, 3]]))]
    assert (first != 7).all() and (terminal == 7).all()


@pytest.mark.parametrize("name", FACTORIES)
def test_evaluation_counts_whole_episodes(name):
    agent = sb3_lab.RandomAgent("MlpPolicy", CounterBatch())
    _, lengths = sb3_lab.evaluate_policy(agent, FACTORIES[name](has_masks=True), 6, return_episode_rewards=True)
    assert sorted(lengths) == ([3] * 6 if name == "simultaneous" else [3, 3, 4, 4, 5, 5])


@pytest.mark.parametrize("stagger", [0, 1])
def test_a_step_limit_cuts_only_the_long_episodes(stagger):
    venv = sb3_lab.make_vec_env(
        CounterBatch, 4, env_kwargs={"max_episode_steps": 4 if stagger else 2, "stagger": stagger}
    )
    agent = sb3_lab.RandomAgent("MlpPolicy", venv)
    returns, _ = sb3_lab.evaluate_policy(agent, venv, 12, return_episode_rewards=True)
    assert sorted(returns) == ([6] * 3 + [10] * 9 if stagger else [3] * 12)


def test_a_seed_gives_the_episodes_of_single_environments():
    batched, single = adapt_vector_env(gym.make_vec("CartPole-v1", 3, "sync")), sb3_lab.make_vec_env("CartPole-v1", 3)
    for venv in (batched, single):
        venv.seed(5)
    np.testing.assert_array_equal(batched.reset(), single.reset())
    for actions in np.random.default_rng(0).integers(2, size=(60, 3)):
        for actual, expected in zip(batched.step(actions)[:3], single.step(actions)[:3], strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_envpool_is_reset_partially():
    envpool = pytest.importorskip("envpool", exc_type=ImportError)  # under Wine 8 one of its DLLs does not load
    venv = adapt_vector_env(envpool.make_gymnasium("CartPole-v1", num_envs=4, num_threads=1))
    observations, episode_count = venv.reset(), 0
    for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
        next_observations, rewards, dones, infos = venv.step(actions)
        reached = np.array(
            [info.get("terminal_observation", row) for info, row in zip(infos, next_observations, strict=True)]
        )
        np.testing.assert_allclose(reached[:, ::2], observations[:, ::2] + 0.02 * observations[:, 1::2], atol=1e-6)
        assert (rewards == 1).all() and (abs(next_observations[dones]) <= 0.05).all()
        observations, episode_count = next_observations, episode_count + dones.sum()
    assert episode_count > 10


@pytest.mark.parametrize("env", ["test/CounterBatch-v0", CounterBatch, make_sync, make_three_sb3_envs])
def test_a_run_takes_an_id_a_class_or_a_function(env, tmp_path):
    params = {"n_timesteps": 60, "learning_starts": 1000, "final_episodes": 3, "eval_freq": 60, "eval_episodes": 3}
    config = sb3_lab.preset("dqn", env, params=params | ({} if env is make_three_sb3_envs else {"n_envs": 3}))
    assert config.n_envs == 3
    outcome = sb3_lab.train_run(config, log_folder=tmp_path)
    assert sorted(outcome.evaluations[-1].returns) == [6, 10, 15]


def test_a_fixed_batch_size_is_not_overridden_in_silence():
    with pytest.raises(UserError, match=r"n_envs=5, but .* makes 3 environments"):
        sb3_lab.build(sb3_lab.preset("dqn", make_three_sb3_envs, params={"n_envs": 5}))
