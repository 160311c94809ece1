"""Controllers and annotated constructors in the settings."""

import functools
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Optional

import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab.config.imports import get_reference, get_trust
from sb3_lab.config.saved import read_config, write_config
from sb3_lab.config.tasks import open_single_env
from sb3_lab.errors import UserError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class AnnotatedEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, size: Optional[int], data: Path | None, goal: NDArray | None = None):  # noqa: UP045
        self.arguments = size, data


class AnnotatedWrapper(gym.Wrapper):
    def __init__(self, env, is_scaled: bool, scale: NDArray | None = None):
        super().__init__(env)
        self.is_scaled = is_scaled


class AnnotatedAgent(sb3_lab.TabularQ):
    def __init__(self, *args, prior: NDArray | None = None, bonus: float = 1, **kwargs):
        super().__init__(*args, **kwargs)


class Controller:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, observation):
        return 0


def test_annotations_that_name_type_checking_imports_leave_the_other_keywords_typed():
    params = {"bonus": "2", "env_wrapper": {AnnotatedWrapper: {"is_scaled": "false"}}}
    config = sb3_lab.preset(AnnotatedAgent, AnnotatedEnv, params=params, env_kwargs={"size": "1e3", "data": Path("a")})
    with open_single_env(config) as env:
        assert (config.bonus, env.is_scaled, env.unwrapped.arguments) == (2.0, False, (1000, Path("a")))
    with pytest.raises(UserError, match="bonus should be a valid number"):
        config.changed(bonus="high")


@pytest.mark.parametrize(
    "controller", [lambda observation: 0, Controller(), Controller().__call__, functools.partial(max, 0)]
)
def test_a_reference_object_survives_changes_and_is_dropped_from_a_saved_config(controller, tmp_path):
    config = sb3_lab.preset("dqn", "FrozenLake-v1", params={"reference": controller}).changed(gamma=0.5)
    assert get_reference(config) is controller
    write_config(config, tmp_path / "config.yml")
    assert read_config(tmp_path / "config.yml", get_trust(config)).reference is None


def test_a_saved_reference_is_imported_only_with_trust(import_marker, tmp_path):
    path = tmp_path / "config.yml"
    write_config(sb3_lab.preset("random", "CartPole-v1", params={"reference": "own_module:Scaled"}), path)
    with pytest.raises(UserError, match="--trust own_module"):
        read_config(path)
    assert read_config(path, for_playing=True).reference is None and not import_marker.exists()
    assert get_reference(read_config(path, ["own_module"], for_playing=True)).__name__ == "Scaled"


@pytest.mark.parametrize("name", ["math", "math:pi", "math:missing", "no_such_module:act"])
def test_an_invalid_reference_is_named(name):
    with pytest.raises(UserError, match=f"reference.*{name}"):
        get_reference(sb3_lab.preset("random", "CartPole-v1", params={"reference": name}))
