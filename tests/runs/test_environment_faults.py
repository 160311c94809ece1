"""Unusual rewards, exceptions and background threads in the user's environment."""

import contextlib
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.scoring import score, separate_randomness
from sb3_lab.runs.factory.env_stack import make_env
from sb3_lab.runs.training.checkpoint import read_checkpoint
from tests.runs.commands import latest_run, weights
from tests.runs.toys import Corridor

pytestmark = pytest.mark.usefixtures("no_curve")
COMMON = {"n_timesteps": 120, "n_envs": 2, "seed": 0, "eval_freq": 60, "eval_episodes": 1, "batch_size": 8}
SETTINGS = {
    "dqn": COMMON | {"learning_starts": 20, "buffer_size": 200, "train_freq": 8, "gradient_steps": 1},
    "ppo": COMMON | {"n_steps": 12, "n_epochs": 1},
}


def make_config(env, algo="dqn", **params):
    return sb3_lab.preset(algo, env, params=SETTINGS[algo] | {"policy_kwargs.net_arch": [8]} | params)


def make_constant_env(reward=100.0):
    return gym.wrappers.TransformReward(Corridor(), lambda _: reward)


@pytest.mark.parametrize(
    ("env", "params"),
    [
        (lambda: gym.wrappers.NormalizeReward(make_constant_env()), {}),
        (lambda: gym.wrappers.TransformReward(gym.wrappers.NormalizeReward(make_constant_env()), np.tanh), {}),
        (lambda: gym.wrappers.ClipReward(make_constant_env(), -1, 1), {}),
        (make_constant_env, {"env_wrapper": "gymnasium.wrappers.NormalizeReward"}),
    ],
)
def test_scores_are_in_the_tasks_units_while_the_agent_gets_normalized_rewards(env, params):
    config = make_config(env, **params)
    assert score(sb3_lab.build(config), config, 2).returns.tolist() == [1000, 1000]
    training_env = make_env(config, 1)
    training_env.reset()
    _, rewards, _, infos = [training_env.step(np.array([0])) for _ in range(10)][-1]
    assert infos[0]["episode"]["r"] == 1000
    assert rewards[0] < 2


@pytest.mark.parametrize("reward", [np.float32([2]), np.array([[2]]), torch.tensor([2.0], requires_grad=True), [2]])
def test_a_reward_of_size_1_is_converted(reward):
    config = make_config(lambda: make_constant_env(reward))
    assert score(sb3_lab.build(config), config, 1).returns.tolist() == [20]


@pytest.mark.parametrize("reward", [np.ones(2), torch.ones(2), None, {"profit": 1}])
def test_any_other_reward_is_refused_and_leaves_no_run(reward):
    with pytest.raises(UserError, match=r"returned reward=.*expected one number"):
        sb3_lab.train_run(make_config(lambda: make_constant_env(reward)), log_folder="logs")
    assert not list(Path("logs").glob("*/*"))


class Flaky(gym.Wrapper):
    """``failure`` is a role, a method, and the number of the call from which that method raises."""

    failure = None

    def __init__(self, role="training"):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=5))
        self.role = role

    def step(self, action):
        count_call(self.role, "step")
        return self.env.step(action)

    def reset(self, **kwargs):
        count_call(self.role, "reset")
        return self.env.reset(**kwargs)


class FlakyCallback(BaseCallback):
    def _on_step(self):
        count_call("training", "callback")
        return True


def count_call(role, method):
    if Flaky.failure and Flaky.failure[:2] == [role, method]:
        Flaky.failure[2] -= 1
        if Flaky.failure[2] <= 0:
            raise ArithmeticError("The solver did not converge.")


@pytest.mark.parametrize(
    ("algo", "failure"),
    [
        ("dqn", ["training", "step", 76]),
        ("dqn", ["training", "reset", 14]),
        ("dqn", ["training", "callback", 35]),
        ("dqn", ["evaluation", "step", 2]),
        ("ppo", ["training", "step", 76]),
    ],
)
def test_a_persistent_exception_writes_a_checkpoint_from_which_the_run_resumes(algo, failure, monkeypatch, capsys):
    monkeypatch.setattr(Flaky, "failure", list(failure))
    config = make_config(Flaky, algo, eval_env_kwargs={"role": "evaluation"}, step_seconds=0)
    with pytest.raises(ArithmeticError) as raised:
        sb3_lab.train_run(config, log_folder="logs", callback=FlakyCallback())
    run = latest_run()
    steps = read_checkpoint(run)["timesteps"]
    assert steps >= 40
    assert raised.traceback[-1].name == "count_call"
    assert f"Stopped at step {steps}." in raised.value.__notes__[0] and f"--resume {run}" in raised.value.__notes__[0]

    Flaky.failure = None
    outcome = sb3_lab.resume_run(run, trust=[__name__])
    assert outcome.agent.num_timesteps >= 120
    assert ("new episodes begin" in capsys.readouterr().out) == (failure[0] == "training")
    if failure[0] == "evaluation":
        np.testing.assert_array_equal(weights(run), weights(sb3_lab.train_run(config, log_folder="other").folder))


def test_evaluation_restores_the_generator_of_the_agents_device(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, device: generator.set_state(state))
    for device, expected_seed in (("mps", 7), ("cpu", 1)):
        agent = SimpleNamespace(device=torch.device(device), action_space=gym.spaces.Discrete(2))
        with separate_randomness(agent, 7):
            assert generator.initial_seed() == expected_seed
        assert generator.initial_seed() == 1


def test_evaluation_does_not_repeat_the_numbers_of_a_background_thread():
    readings, barrier = [], threading.Barrier(2)

    def poll_sensor():
        with contextlib.suppress(threading.BrokenBarrierError):
            while True:
                barrier.wait()
                readings.extend([np.random.random(), random.random()])
                barrier.wait()

    def wait_for_reading(observation):
        barrier.wait()
        barrier.wait()
        return observation

    config = make_config(lambda: gym.wrappers.TransformObservation(Corridor(), wait_for_reading, None))
    (thread := threading.Thread(target=poll_sensor)).start()
    try:
        agent = sb3_lab.build(config)
        wait_for_reading(None)
        readings.clear()
        for _ in range(2):
            score(agent, config, 2)
    finally:
        barrier.abort()
        thread.join()
    assert len(set(readings)) == len(readings) > 80


def test_compile_auto_is_never_pinned_to_true():
    config = make_config(Corridor, n_timesteps=1_000_000, train_freq=1, eval_freq=0)
    outcome = sb3_lab.train_run(config, callback=lambda *_: False)
    assert outcome.agent.will_compile(config.n_timesteps)
    assert outcome.config.compile == outcome.agent.compile == "auto"
