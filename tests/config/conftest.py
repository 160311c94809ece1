import sys
import textwrap

import pytest

USER_MODULE = """
from pathlib import Path
import gymnasium as gym

Path(__file__).with_name("imported").touch()
gym.register("Own-v0", "gymnasium.envs.classic_control:CartPoleEnv")


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


class Shaped(Scaled):
    training_only = True
"""


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "own.yml"
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    """The file that appears once the user's module `own_module` is imported."""
    import gymnasium as gym

    (tmp_path / "own_module.py").write_text(USER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "imported"
    sys.modules.pop("own_module", None)
    gym.registry.pop("Own-v0", None)
