"""Rules of SB3's ``save``, ``load`` and ``set_parameters``. Each test also runs on SB3, as the reference."""

import copy
from typing import TYPE_CHECKING

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

import sb3_lab
from tests.storage.agents import lanes, off_policy

if TYPE_CHECKING:
    from numpy.typing import NDArray


@pytest.fixture(params=[sb3.TD3, sb3_lab.TD3], ids=["sb3", "sb3_lab"])
def agent(request):
    return off_policy(request.param, lanes("Pendulum-v1"), gamma=0.5)


def test_include_overrides_exclude_and_the_exclusions_of_a_subclass(agent, tmp_path):
    class Subclass(type(agent)):
        cache: NDArray  # undefined at run time

        def _excluded_save_params(self):
            return [*super()._excluded_save_params(), "cache"]

    agent.__class__, agent.cache = Subclass, [1, 2]
    agent.save(tmp_path / "agent", exclude=["gamma", "tau"], include=["gamma", "cache"])
    loaded = Subclass.load(tmp_path / "agent")
    assert (loaded.gamma, loaded.cache) == (0.5, [1, 2])


def test_custom_objects_replaces_stored_attributes_and_adds_none(agent, tmp_path):
    agent.save(tmp_path / "agent")
    loaded = agent.load(tmp_path / "agent", custom_objects={"gamma": 0.25, "tensorboard_log": "tb", "clip_range": 0.2})
    assert (loaded.gamma, loaded.tensorboard_log, hasattr(loaded, "clip_range")) == (0.25, "tb", False)


def test_set_parameters_raises_value_error_for_an_object_and_runtime_error_for_a_tensor(agent):
    parameters = agent.get_parameters()
    with pytest.raises(ValueError, match="unknown"):
        agent.set_parameters(parameters | {"unknown": {}}, exact_match=False)
    key, _ = parameters["policy"].popitem()
    with pytest.raises(RuntimeError, match=key):
        agent.set_parameters(parameters)


def test_set_parameters_accepts_the_name_of_a_submodule(agent):
    agent.set_parameters({"actor": {"mu.0.bias": torch.ones(8)}}, exact_match=False)
    assert agent.actor.mu[0].bias.tolist() == [1] * 8


def test_a_replay_buffer_loads_after_the_agents_was_released(agent, tmp_path):
    expected, policy = copy.deepcopy(agent.learn(16).replay_buffer), agent.policy
    agent.save_replay_buffer(tmp_path / "buffer")
    agent.replay_buffer = None
    agent.load_replay_buffer(tmp_path / "buffer")
    for name in ("observations", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(agent.replay_buffer, name), getattr(expected, name))
    assert agent.learn(16, reset_num_timesteps=False).replay_buffer.size() == 16 and agent.policy is policy
