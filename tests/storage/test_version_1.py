"""Files of format version 1, which every later release must still open. Never write them anew."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_lab.storage.agent import load_agent
from sb3_lab.storage.archive import read_archive
from tests.storage.agents import AGENTS

FOLDER = Path(__file__).parent / "version_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_an_old_model_predicts_as_it_did(name):
    observations, actions = EXPECTED["models"][name]
    agent = load_agent(FOLDER / name)
    observations = np.array(observations, agent.observation_space.dtype)
    np.testing.assert_allclose(agent.predict(observations, deterministic=True)[0], actions, atol=1e-4)


def test_an_old_replay_buffer_holds_its_transitions():
    agent = AGENTS["dqn"]()
    agent.load_replay_buffer(FOLDER / "buffer")
    np.testing.assert_allclose(
        agent.replay_buffer.observations[agent.replay_buffer.size() - 1], EXPECTED["last observations"]
    )


def test_an_old_checkpoint_resumes():
    agent = AGENTS["rainbow"]()
    assert agent.set_state(read_archive(FOLDER / "checkpoint", "checkpoint"))
    assert agent.learn(32, reset_num_timesteps=False).num_timesteps == 96
