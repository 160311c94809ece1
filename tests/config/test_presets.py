import importlib.util
import inspect

import pydantic
import pytest
import torch
from stable_baselines3.common.utils import LinearSchedule

from sb3_lab import preset
from sb3_lab.config.document import read_document
from sb3_lab.config.entries import list_entries
from sb3_lab.config.presets import PRESET_FOLDER, build_config
from sb3_lab.errors import UserError
from sb3_lab.registry import get_algorithm_spec, get_algorithm_specs

SUPPLIED_BY_BUILD = {"policy", "env", "seed", "device", "verbose", "tensorboard_log", "action_noise"}
SUPPLIED_BY_BUILD |= {"normalize_observations", "normalize_actions", "ignore_masks"}  # from settings of every run
UNUSED = {"value-iteration": {"learning_rate"}, "random": {"learning_rate", "stats_window_size"}}
DQN_WITH_OTHER_DEFAULTS = {"rainbow", "dqn2013", "neural-q"}


def constructor_defaults(learner):
    """Each argument's default, following `**kwargs` up to the class that takes them."""
    defaults = {}
    for cls in (cls for cls in learner.__mro__ if "__init__" in vars(cls)):
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} | defaults
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return {name: value for name, value in defaults.items() if name not in SUPPLIED_BY_BUILD and name[0] != "_"}


@pytest.mark.parametrize(
    "algo", [spec.name for spec in get_algorithm_specs() if spec.settings and spec.name not in DQN_WITH_OTHER_DEFAULTS]
)
def test_settings_and_constructor_have_the_same_arguments_and_defaults(algo):
    ours = build_config(None, algo, "CartPole-v1", {}).get_learner_arguments()
    theirs = constructor_defaults(get_algorithm_spec(algo).get_learner_class())
    theirs = {name: value for name, value in theirs.items() if name not in UNUSED.get(algo, ())}
    assert {name: None if value == {} else value for name, value in ours.items()} == {
        name: f"lin_{value.start}" if isinstance(value, LinearSchedule) else value for name, value in theirs.items()
    }


@pytest.mark.parametrize("path", sorted(PRESET_FOLDER.glob("*.yml")), ids=lambda path: path.stem)
def test_every_shipped_entry_is_valid(path):
    for entry in list_entries(read_document(path)):
        assert build_config(entry, path.stem, entry.env, {}).algo == path.stem


def test_a_config_is_frozen_and_a_changed_copy_is_checked():
    config = preset("ppo", "CartPole-v1")
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.gamma = 0.5
    with pytest.raises(UserError, match="gamma should be"):
        config.changed(gamma=9.9)
    assert (config.changed(gamma=0.5).gamma, config.gamma) == (0.5, 0.99)


def test_a_class_given_from_python_is_held_by_name():
    config = preset("ppo", "CartPole-v1").changed(policy_kwargs={"activation_fn": torch.nn.ELU, "net_arch": (8,)})
    assert config.policy_kwargs == {"activation_fn": "torch.nn.modules.activation.ELU", "net_arch": [8]}


def test_conf_replaces_the_preset_and_params_change_single_keys(write):
    path = write("CartPole-v1:\n  gamma: 0.5\n  n_epochs: 2\n  policy_kwargs: dict(ortho_init=False)\n")
    config = preset("ppo", "CartPole-v1", conf=path, params={"gamma": 0.7, "policy_kwargs.net_arch": [8]})
    assert (config.gamma, config.n_epochs, config.n_envs) == (0.7, 2, 1)
    assert config.policy_kwargs == {"ortho_init": False, "net_arch": [8]}
    assert preset("ppo", "CartPole-v1", params={"gamma": 0.7}).n_envs == preset("ppo", "CartPole-v1").n_envs > 1


def test_a_mistake_in_params_is_not_blamed_on_the_file():
    with pytest.raises(UserError, match=r"^n_envs should be greater"):
        preset("ppo", "CartPole-v1", params={"n_envs": 0})


def test_the_nearest_entry_wins_and_a_name_picks_another(write):
    path = write("""
        default: {n_envs: 1}
        atari: {n_envs: 2}
        CartPole-v1: {n_envs: 3}
        CartPole-v1@wide: {n_envs: 4}
    """)
    asked = [("Acrobot-v1", None), ("CartPole-v1", None), ("CartPole-v1", "wide")]
    assert [preset("ppo", env, name, conf=path).n_envs for env, name in asked] == [1, 3, 4]
    with pytest.raises(UserError, match="Did you mean 'wide'"):
        preset("ppo", "CartPole-v1", "wid", conf=path)
    pytest.importorskip("ale_py")
    assert preset("ppo", "ALE/Pong-v5", conf=path).n_envs == 2


def test_case_dashes_and_our_namespace_do_not_matter():
    assert preset("Maskable_PPO", "sb3_lab/Reacher-v0") == preset("maskableppo", "sb3_lab:Reacher-v0")
    assert preset("PPO", "sb3_lab/Reacher-v0") == preset("ppo", "Reacher-v0")


@pytest.mark.parametrize(
    ("algo", "env", "hint"),
    [
        ("rainbw", "CartPole-v1", "'rainbow'"),
        ("dqn", "cartpole-v1", "'CartPole-v1'"),
        ("dqn", "Labyrint-v0", "'Labyrinth-v0'"),
        ("dqn", "Zzzzzz", "--gym-packages"),
        ("dqn", "no_such_module:Own-v0", "Cannot import 'no_such_module'"),
    ],
)
def test_an_unknown_name_gets_a_hint(algo, env, hint):
    with pytest.raises(UserError, match=hint):
        preset(algo, env)


@pytest.mark.parametrize(("env", "extra"), [("LunarLander-v3", "box2d"), ("PongNoFrameskip-v4", "atari")])
def test_a_missing_extra_is_named_before_anything_is_built(monkeypatch, env, extra):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"pip install 'sb3-lab\[{extra}\]'|ale-py, which has no build"):
        preset("dqn", env)
