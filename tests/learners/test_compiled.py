"""The compiled update against the eager one."""

import copy
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import sb3_lab
from sb3_lab.engine import engine
from sb3_lab.engine.compiler.fast_matmuls import has_fast_bfloat16
from tests.learners.tasks import SMALL, SWITCHES, Crossed, Strict, is_compiled, weights
from tests.learners.test_same_as_sb3 import Normed


def assert_compiled_equals_eager(algorithm, policy, make_env, steps=60, **settings):
    models = [
        algorithm(policy, make_env(), 1e-3, **copy.deepcopy(SMALL | settings | {"compile": mode}))
        for mode in (True, False)
    ]
    start = weights(models[0])
    for model in models:
        model.set_random_seed(0)
        model.learn(steps)
    assert is_compiled(models[0]) and not is_compiled(models[1])
    compiled, eager = map(weights, models)
    # Adam turns a rounding error in a gradient near zero into a whole step, so a few weights may stray.
    assert np.abs(compiled - eager).mean() < 1e-3 * np.abs(eager - start).mean()


def test_compiled_rainbow_with_masks_and_wide_layers_equals_eager():
    settings = {"n_steps": 3, "batch_size": 128, "policy_kwargs": {"net_arch": [128, 128]}, "target_update_interval": 9}
    assert_compiled_equals_eager(
        sb3_lab.DQN, "MlpPolicy", lambda: Strict("method"), **dict.fromkeys(SWITCHES, True), **settings
    )


CONTINUOUS = {"prioritized": True, "weight_decay": 0.01, "batch_size": 32, "policy_kwargs": {"net_arch": [16, 16]}}


def test_compiled_sac_equals_eager():
    switches = {"layer_norm": True, "scale_rewards": True, "normalize_observations": True, "exploration_duration": 4}
    assert_compiled_equals_eager(sb3_lab.SAC, "MlpPolicy", lambda: "Pendulum-v1", 40, **CONTINUOUS, **switches)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("DDPG", {}), ("TD3", {}), ("SAC", {"policy_delay": 2, "ent_coef": 0.1, "target_update_interval": 2})],
)
def test_the_traced_actor_and_critic_equal_eager(name, settings):
    assert_compiled_equals_eager(
        getattr(sb3_lab, name), "MlpPolicy", lambda: "Pendulum-v1", 40, **CONTINUOUS, **settings
    )


@pytest.mark.parametrize(
    ("policy", "make_env", "settings"),
    [
        *[("MlpPolicy", lambda: "CartPole-v1", {switch: True}) for switch in SWITCHES],
        ("MlpPolicy", lambda: "FrozenLake-v1", {"target_network": False}),
        ("MlpPolicy", Crossed, {}),
        (
            "MlpPolicy",
            lambda: "CartPole-v1",
            {"layer_norm": True, "scale_rewards": True, "normalize_observations": True},
        ),
        ("MlpPolicy", lambda: "CartPole-v1", {"policy_kwargs": {"features_extractor_class": Normed}}),
        ("MultiInputPolicy", lambda: Strict("observation"), {}),
        ("Dqn2013Policy", lambda: gym.make("FlappyBirdPixels-v0"), {"batch_size": 4, "steps": 28}),
    ],
)
def test_the_traced_graph_equals_eager(policy, make_env, settings):
    assert_compiled_equals_eager(sb3_lab.DQN, policy, make_env, **settings)


def test_auto_compiles_long_runs_only_and_asking_changes_nothing():
    asked, unasked = (sb3_lab.DQN("MlpPolicy", "CartPole-v1", seed=0, learning_starts=20) for _ in range(2))
    assert asked.will_compile(1_000_000) and not asked.will_compile(1_000)
    np.testing.assert_array_equal(weights(asked.learn(60)), weights(unasked.learn(60)))


def test_rates_gamma_and_tau_share_one_compiled_update(tmp_path, monkeypatch):
    def built(**settings):
        settings |= {**SMALL, "compile": True, "policy_kwargs": {"net_arch": [8]}}
        sb3_lab.DDPG("MlpPolicy", "Pendulum-v1", **settings).learn(22)
        return set(tmp_path.rglob("*.o"))

    monkeypatch.setenv("SB3_LAB_CACHE", str(tmp_path))
    assert built(learning_rate=0.1, gamma=0.5, tau=1, max_grad_norm=1) == built(max_grad_norm=2.5, n_steps=2) != set()


@pytest.mark.skipif(not has_fast_bfloat16(), reason="this CPU has no bfloat16 products")
def test_bfloat16_is_close_to_float32_but_not_the_same():
    settings = {"batch_size": 64, "policy_kwargs": {"net_arch": [256, 256]}, **SMALL}
    models = [sb3_lab.DQN("MlpPolicy", "CartPole-v1", bfloat16=half, **settings).learn(24) for half in (True, False)]
    rounded, exact = (model.logger.name_to_value["train/loss"] for model in models)
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("tracing.intercept_operators", ImportError("cannot import name 'TorchDispatchMode'")),
        ("machine_code._compile_object_code", RuntimeError("LLVM IR parsing error\n<string>:1:1: expected a type")),
    ],
)
@pytest.mark.parametrize("compile", [True, "auto"])
def test_a_failed_build_is_tried_once_and_its_cause_is_one_line(target, error, compile, tmp_path, monkeypatch, capsys):
    eager = sb3_lab.TD3("MlpPolicy", "Pendulum-v1", **SMALL, **CONTINUOUS).learn(30)
    monkeypatch.setenv("SB3_LAB_CACHE", str(tmp_path))
    monkeypatch.setattr(engine, "MIN_UPDATES_TO_COMPILE", 1)
    monkeypatch.setattr(f"sb3_lab.engine.compiler.{target}", build := mock.Mock(side_effect=error))
    model = sb3_lab.TD3("MlpPolicy", "Pendulum-v1", **SMALL | {"compile": compile}, **CONTINUOUS).learn(30)
    np.testing.assert_array_equal(weights(model), weights(eager))
    np.testing.assert_array_equal(model.predict(np.ones(3))[0], eager.predict(np.ones(3))[0])
    (line,) = capsys.readouterr().err.splitlines()
    assert " ".join(str(error).split()) in line and build.call_count == 1


@pytest.mark.parametrize("target", ["tracing.get_written_arguments", "machine_code._compile_object_code"])
def test_ctrl_c_during_a_build_trains_nothing_and_is_no_failure(target, tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LAB_CACHE", str(tmp_path))
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **SMALL | {"compile": True})
    before = weights(model)
    with (
        mock.patch(f"sb3_lab.engine.compiler.{target}", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model.learn(40)
    np.testing.assert_array_equal(weights(model), before)
    assert is_compiled(model.learn(40))


def test_a_second_learn_keeps_its_programs_unless_a_setting_changed():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **{**SMALL, "compile": True})
    first = model.learn(40)._engine.programs
    assert model.learn(40)._engine.programs is first
    model.double = True
    assert model.learn(40)._engine.programs is not first
