"""Learning from a dataset: the batches, the losses, the estimate and the commands."""

import functools
import json
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import sb3_lab
from sb3_lab.algorithms.offline.losses import constrain_actor_loss
from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.runs.reporting import curve
from sb3_lab.runs.training import datasets, run_callback
from tests.runs.commands import command, train, weights

SMALL = "policy_kwargs.net_arch:[16] batch_size:16 compile:false"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(curve, "draw_curve", lambda *arguments: None)


def balance_pole(observation):
    return int(observation[2] + 0.5 * observation[3] > 0)


def make_tracking_dataset(episode_count=100):
    """Episodes of 10 steps with uniform states and actions. The reward is -(action - state)**2."""
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (2, episode_count, 11, 1))
    rewards = -np.square(actions - states)[:, :10, 0]
    episodes = zip(states, actions[:, :10], rewards, [False] * episode_count, strict=True)
    return Dataset.from_episodes("tracking", list(episodes))


class Tracking(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -float(action[0] ** 2), False, False, {}


class LinearPolicy:
    observation_space, env_spaces = Tracking.observation_space, (Tracking.observation_space, Tracking.action_space)

    def __init__(self, gain):
        self.gain = gain

    def predict(self, observations, deterministic):
        return self.gain * observations, None


def test_a_batch_has_the_n_step_windows_of_the_dataset():
    states = np.arange(12.0).reshape(4, 3)
    episodes = [(states, [[2], [0], [-1]], [1, 2, 4], True), (states[:2] + 20, [[1]], [8], False)]
    agent = sb3_lab.SAC("MlpPolicy", "Pendulum-v1", n_steps=2, buffer_size=10, seed=0)
    agent.set_dataset(Dataset.from_episodes("log", episodes))
    (batch := agent.make_batch(64)).refill(0.5)
    fields = ("observations", "actions", "rewards", "next_observations", "dones", "discounts")
    rows = np.column_stack([getattr(batch.arrays, field)[:, 0] for field in fields])
    expected = [[0, 1, 2, 6, 0, 0.25], [3, 0, 4, 9, 1, 0.25], [6, -0.5, 4, 9, 1, 0.5], [20, 0.5, 8, 23, 0, 0.5]]
    assert np.unique(rows, axis=0).tolist() == expected


def test_the_cost_multiplier_penalizes_logged_transitions():
    np.savez("log.npz", obs=np.eye(3), action=[0, 0, 0], reward=[1, 2, 4], alarm=[0, 1, 1], terminated=[0, 0, 1])
    agent = sb3_lab.SAC("MlpPolicy", "Pendulum-v1", n_steps=2, buffer_size=10, max_cost=1, seed=0)
    with pytest.raises(UserError, match="--columns cost:NAME"):
        agent.set_dataset(sb3_lab.read_dataset("log.npz"))
    agent.set_dataset(sb3_lab.read_dataset("log.npz", {"cost": "alarm"}))
    agent.replay_buffer.cost_multiplier = 10.0
    (batch := agent.make_batch(32)).refill(0.5)
    assert set(batch.arrays.rewards[:, 0].tolist()) == {1 + (2 - 10) / 2, 2 - 10 + (4 - 10) / 2, 4 - 10}


@pytest.mark.parametrize(("noise_std", "q_slope"), [(0.01, 100.0), (0.5, 0.001)])
def test_the_actor_optimum_is_a_fixed_number_of_standard_deviations_from_the_logged_mean(noise_std, q_slope):
    ratio = 0.4 / 0.6
    mean = torch.tensor(noise_std * ratio / (1 - ratio**2) ** 0.5, requires_grad=True)
    actions, logged_actions = mean.expand(2, 1), torch.tensor([[-noise_std], [noise_std]])
    q_values = q_slope * actions
    constrain_actor_loss(-q_values.mean(), actions, q_values, logged_actions, 0.6).backward()
    assert mean.grad.item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("gain", [1.0, -0.5])
def test_the_estimate_matches_the_analytic_return(gain):
    estimate = sb3_lab.estimate_return(LinearPolicy(gain), make_tracking_dataset(), updates=1_000)
    assert estimate.logged_mean == pytest.approx(-20 / 3, abs=0.5)
    assert estimate.mean == pytest.approx(-10 * (gain - 1) ** 2 / 3, abs=0.7)


@pytest.mark.parametrize("gain", [0.0, 0.3, 1.0])
def test_the_estimate_matches_the_analytic_return_of_a_policy_that_changes_episode_lengths(gain):
    """Each step pays 1. An action ``a`` terminates the episode with the probability ``max(a, 0) / 10``."""
    rng, episodes, limit = np.random.default_rng(0), [], 200
    for _ in range(500):
        actions = rng.choice([0.0, 0.3, 1.0], (limit, 1))
        length = np.argmax(rng.random(limit) < actions[:, 0] / 10) + 1
        episodes.append((np.ones((length + 1, 1)), actions[:length], np.ones(length), True))
    dataset = Dataset.from_episodes("survival", episodes)
    estimate = sb3_lab.estimate_return(LinearPolicy(gain), dataset, updates=2_500, max_episode_steps=limit)
    assert estimate.logged_mean == pytest.approx(30 / 1.3, rel=0.1)
    assert estimate.mean == pytest.approx(((1 - gain / 10) ** np.arange(limit)).sum(), rel=0.25)


def write_tracking_log(path="log.npz", episode_count=100):
    dataset = make_tracking_dataset(episode_count)
    names = ("observations", "actions", "rewards", "next_observations")
    np.savez(path, truncated=dataset.ends, **{name: getattr(dataset, name) for name in names})


def test_an_offline_run_without_an_environment_improves_on_its_logs_and_exports(monkeypatch, capsys):
    monkeypatch.setattr(datasets, "estimate_return", functools.partial(sb3_lab.estimate_return, updates=500))
    write_tracking_log()
    run = train("--dataset log.npz --offline -n 1500 --seed 0 -params policy_kwargs.net_arch:[32,32] gamma:0.5")
    states = np.linspace(-1, 1, 21, dtype=np.float32)[:, None]
    errors = [
        np.square(sb3_lab.load(run.path / name).predict(states, deterministic=True)[0] - states).mean()
        for name in ("final_model.zip", "cloned_model.zip")
    ]
    assert errors[0] < 0.1 < 0.25 < errors[1]
    report = json.loads((run.path / "offline.json").read_text())
    assert report["agent"]["low"] > report["cloning"]["high"] > report["logs"]["mean"]
    assert command(f"export {run} policy.pt2") == 0
    assert command(f"evaluate {run}") == 2
    assert "Give one with --env" in capsys.readouterr().err


def test_an_interrupted_offline_run_resumes_exactly_unless_the_dataset_has_changed(capsys):
    write_tracking_log(episode_count=10)
    settings = {"dataset": Path("log.npz"), "offline": True, "n_timesteps": 150, "seed": 0, "compile": False}
    config = sb3_lab.preset("td3", params=settings | {"batch_size": 8, "policy_kwargs.net_arch": [8]})

    def interrupt(locals_, globals_):
        if locals_["self"].num_timesteps == 50:
            raise RuntimeError("interrupted")
        return True

    unbroken = sb3_lab.train_run(config, log_folder="unbroken").folder
    with pytest.raises(RuntimeError, match="interrupted"):
        sb3_lab.train_run(config, log_folder="logs", callback=interrupt)
    Path("log.npz").rename("moved.npz")
    write_tracking_log(episode_count=11)
    assert command("train --resume logs/td3/Dataset-v0_1") == 2
    assert "has changed" in capsys.readouterr().err
    assert command("train --resume logs/td3/Dataset-v0_1 --dataset moved.npz --verbose 0") == 0
    np.testing.assert_array_equal(weights("logs/td3/Dataset-v0_1"), weights(unbroken))
    assert sb3_lab.resume_run(unbroken, changes={"n_timesteps": 200, "dataset": "moved.npz"}).agent._n_updates == 200


def test_a_run_that_is_stopped_during_pretraining_resumes_exactly(monkeypatch):
    class StopSignal(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_start(self):
            if self.model._n_updates == 50:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(run_callback, "TICK_SECONDS", 0)
    np.savez("log.npz", obs=np.eye(3), action=[-2, 0.5, 2], reward=[0, 1, 2])
    settings = {"dataset": "log.npz", "pretrain_updates": 70, "n_timesteps": 4, "eval_freq": 0, "seed": 0}
    settings |= {"compile": False, "batch_size": 8, "policy_kwargs.net_arch": [8]}
    config = sb3_lab.preset("td3", "Pendulum-v1", "default", params=settings)
    unbroken = sb3_lab.train_run(config, log_folder="unbroken").folder
    with pytest.raises(KeyboardInterrupt, match="Stopped at step 0"):
        sb3_lab.train_run(config, log_folder="logs", callback=StopSignal())
    np.testing.assert_array_equal(weights(sb3_lab.resume_run("logs/td3/Pendulum-v1_1").folder), weights(unbroken))


def test_pretraining_leaves_little_exploration_noise():
    write_tracking_log()
    params = {"dataset": "log.npz", "pretrain_updates": 500, "n_timesteps": 1, "eval_freq": 0, "seed": 0, "gamma": 0.5}
    params |= {"policy_kwargs.net_arch": [16], "batch_size": 16, "compile": False, "learning_rate": 0.003}
    agent = sb3_lab.train_run(sb3_lab.preset("sac", Tracking, params=params)).agent
    assert agent.predict(np.zeros((500, 1), np.float32))[0].std() < 0.15  # twice the target deviation


def test_a_warm_start_from_an_offline_run_keeps_its_dataset():
    np.savez("log.npz", obs=np.eye(3), action=[-2, 0.5, 2], reward=[0, 1, 2])
    offline = train(f"--dataset log.npz --offline -n 2 --verbose 0 -params {SMALL}")
    online = train(f"-i {offline} --env Pendulum-v1 -n 4 --eval-freq 0 -params pretrain_updates:3 {SMALL}")
    assert read_config(online.config).dataset_digest == sb3_lab.read_dataset("log.npz").compute_digest()
    assert sb3_lab.load(online)._n_updates == 3 + 2 * 4


def test_demonstrations_replace_the_random_warm_up():
    settings = {"demonstrations": 2, "reference": balance_pole, "pretrain_updates": 600, "n_timesteps": 200, "seed": 0}
    settings |= {"policy_kwargs.net_arch": [32], "eval_episodes": 1, "eval_freq": 200}
    config = sb3_lab.preset("dqn", "CartPole-v1", params=settings, env_kwargs={"max_episode_steps": 100})
    assert sb3_lab.train_run(config).agent.ep_info_buffer[0]["r"] > 80  # random play scores about 22
    agent = sb3_lab.train_run(config.changed(overlap=False)).agent
    assert min(episode["r"] for episode in agent.ep_info_buffer) > 50


def test_the_buffer_of_a_run_is_a_dataset_in_the_environments_units():
    flags = "--algo td3 --env Pendulum-v1 --env-kwargs max_episode_steps:10 -n 50 --eval-freq 0 --save-replay-buffer"
    dataset = sb3_lab.read_dataset(train(f"{flags} -params n_envs:2 learning_starts:50 {SMALL}").path)
    cosines, sines, velocities = dataset.observations.T
    costs = np.arctan2(sines, cosines) ** 2 + 0.1 * velocities**2 + 0.001 * dataset.actions[:, 0] ** 2
    np.testing.assert_allclose(dataset.rewards, -costs, atol=1e-5)
    assert np.flatnonzero(dataset.ends).tolist() == [9, 19, 24, 34, 44, 49]
    assert not dataset.terminated.any()


def test_columns_remains_a_setting_of_the_tabular_agents():
    class CustomTabularQ(sb3_lab.TabularQ):
        pass

    for algo in ("tabular", CustomTabularQ):
        config = sb3_lab.preset(
            algo,
            "CartPole-v1",
            params={"columns": [2, 3], "bins": 3, "bounds": [[-1, 1]] * 2, "n_timesteps": 10, "eval_freq": 0},
        )
        assert sb3_lab.train_run(config).agent.columns == [2, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset log.npz", "needs --env"),
        ("--env CartPole-v1 --offline", "need --dataset"),
        ("--env CartPole-v1 --demonstrations 2", "needs --reference"),
        ("--env Pendulum-v1 --dataset log.npz", "observation of shape (1,), but the environment's is (3,)"),
        ("--algo ppo --env Pendulum-v1 --dataset log.npz", "cannot learn from logged data"),
        ("--dataset absent.csv --offline", "is no file"),
    ],
)
def test_invalid_flags_are_rejected_before_a_directory_is_created(flags, message, capsys):
    write_tracking_log(episode_count=2)
    assert command(f"train {flags}") == 2
    assert message in capsys.readouterr().err
    assert not Path("logs").exists()
