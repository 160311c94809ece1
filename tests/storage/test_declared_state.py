"""Every stored attribute is declared, so that a rename cannot drop state silently."""

import gymnasium as gym
import numpy as np
import pytest

import sb3_lab
from sb3_lab import wrappers
from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.masks import MaskAsMethod
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.attributes import UnknownStateError
from sb3_lab.storage.environment import stack_state
from sb3_lab.storage.fields import has_state_methods
from sb3_lab.storage.migrations import renames
from tests.storage.agents import AGENTS, MaskOnlyInInfo, find_undeclared_names, lanes, off_policy


def make_clipping_agent():
    return off_policy(sb3_lab.DQN, wrappers.ClipReward(lanes("CartPole-v1")), compile=False)


@pytest.mark.parametrize(
    "make_wrapper",
    [
        lambda: wrappers.ClipReward(lanes("CartPole-v1")),
        lambda: wrappers.TerminationPenalty(lanes("CartPole-v1")),
        lambda: RewardNormalizer(lanes("CartPole-v1"), 10.0, 0.99, 1e-8),
        lambda: wrappers.FrameSkip(gym.make("CartPole-v1"), 2),
        lambda: MaskAsMethod(MaskOnlyInInfo(gym.make("MountainCar-v0"))),
    ],
)
def test_a_wrapper_without_get_state_declares_its_attributes(make_wrapper):
    wrapper = make_wrapper()
    wrapper.reset()
    wrapper.step(0 if isinstance(wrapper, gym.Env) else np.zeros(2, int))
    assert has_state_methods(wrapper) or not find_undeclared_names(wrapper, stack_state(wrapper)[0][1])


def test_an_unknown_attribute_in_a_model_raises_until_a_row_renames_it(tmp_path, monkeypatch):
    off_policy(sb3_lab.DQN, lanes("CartPole-v1"), priority_beta=0.25).save(tmp_path / "agent")
    model = read_archive(tmp_path / "agent", "model")
    model["attributes"]["old_beta"] = model["attributes"].pop("priority_beta")
    write_archive(tmp_path / "agent", "model", model)
    with pytest.raises(UnknownStateError, match=r"\['old_beta'\], which DQN does not declare"):
        sb3_lab.DQN.load(tmp_path / "agent")
    monkeypatch.setitem(renames.RENAMED_ATTRIBUTES, "old_beta", "priority_beta")
    assert sb3_lab.DQN.load(tmp_path / "agent").priority_beta == 0.25


def test_an_unknown_attribute_in_a_checkpoint_raises_before_anything_changes():
    state, agent = make_clipping_agent().learn(32).get_state(), make_clipping_agent()
    state["attributes"]["old_name"] = 1
    with pytest.raises(UnknownStateError, match="old_name"):
        agent.set_state(state)
    assert agent.num_timesteps == 0


def test_an_unknown_attribute_of_a_wrapper_raises_until_rows_rename_it(monkeypatch):
    state, agent = make_clipping_agent().learn(32).get_state(), make_clipping_agent()
    state["environment"][0][:2] = "OldClipReward", {"old_high": 0.5}
    monkeypatch.setitem(renames.RENAMED_LAYERS, "OldClipReward", "ClipReward")
    with pytest.raises(UnknownStateError, match="old_high"):
        agent.set_state(state)
    monkeypatch.setitem(renames.RENAMED_LAYER_ATTRIBUTES, "ClipReward", {"old_high": "_high"})
    assert agent.set_state(state)
    assert agent.env.step(np.zeros(2, int))[1].tolist() == [0.5, 0.5]


def test_data_set_on_an_instance_is_restored_and_code_is_reported(tmp_path):
    agent, resumed = AGENTS["ppo"](), AGENTS["ppo"]()
    agent.notes = {"stage": 2}
    resumed.set_state(agent.get_state())
    agent.hook = lambda: None
    agent.save(tmp_path / "agent")
    with pytest.warns(UserWarning, match=r"\['hook'\]"):
        loaded = type(agent).load(tmp_path / "agent", lanes("CartPole-v1"))
    assert loaded.learn(16).notes == resumed.notes == {"stage": 2}
