"""``overlap``: the updates of a rollout run during its last step, with the same result wherever that step runs."""

import functools
import sys

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper

import sb3_lab

SETTINGS = {"learning_starts": 4, "batch_size": 4, "buffer_size": 200, "compile": False, "seed": 0, "overlap": True}


class AsynchronousEnv(DummyVecEnv):
    def count_busy_workers(self):
        return 1

    def step_async(self, actions):
        self.events.append("start")
        super().step_async(actions)

    def step_wait(self):
        self.events.append("finish")
        return super().step_wait()


def make_agent(vec_env_class, **settings):
    env = vec_env_class([functools.partial(gym.make, "Pendulum-v1")] * 2)
    env.events = []
    return sb3_lab.SAC("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **SETTINGS | settings)


def get_weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters())


def test_updates_run_inside_the_last_step_of_each_rollout():
    agent = make_agent(AsynchronousEnv, train_freq=2, gradient_steps=-1)
    agent.train = lambda gradient_steps, batch_size: agent.env.events.append(gradient_steps)
    agent.learn(12)
    step = ["start", "finish"]
    assert agent.env.events == [*step * 3, "start", 4, "finish", *step, "start", 4, "finish"]


@pytest.mark.parametrize("train_freq", [1, 3])
def test_update_count_is_that_of_the_serial_order(train_freq):
    counts = {make_agent(DummyVecEnv, train_freq=train_freq, overlap=x).learn(30)._n_updates for x in (False, True)}
    assert counts == {{1: 13, 3: 5}[train_freq]}


def test_weights_are_the_same_in_worker_processes():
    start_method = "fork" if sys.platform == "linux" else None  # which saves importing torch again
    agent = make_agent(functools.partial(SubprocVecEnv, start_method=start_method))
    weights = get_weights(agent.learn(60))
    agent.env.close()
    assert torch.equal(weights, get_weights(make_agent(DummyVecEnv).learn(60)))
    assert not torch.equal(weights, get_weights(make_agent(DummyVecEnv, overlap=False).learn(60)))


def test_an_overridden_step_of_a_wrapper_is_called():
    class CountingWrapper(VecEnvWrapper):
        step_count = 0

        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def step(self, actions):
            self.step_count += 1
            return super().step(actions)

    agent = make_agent(AsynchronousEnv)
    agent.set_env(wrapper := CountingWrapper(agent.env))
    agent.learn(20)
    assert wrapper.step_count == 10


def test_an_interrupted_update_leaves_no_step_pending():
    agent = make_agent(AsynchronousEnv).learn(10)

    def interrupt(**_):
        raise KeyboardInterrupt

    agent.train = interrupt
    with pytest.raises(KeyboardInterrupt):
        agent.learn(10, reset_num_timesteps=False)
    assert agent.env.events[-2:] == ["start", "finish"]
    del agent.train
    assert agent.learn(10, reset_num_timesteps=False).num_timesteps == 20
