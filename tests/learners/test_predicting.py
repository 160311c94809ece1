"""``predict`` is compiled, and gives what the policy as it is now would give eagerly."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from torch import nn

import sb3_lab
from sb3_lab.engine import predictor
from tests.learners.tasks import OneState, Strict

OBSERVATIONS = 3 * np.random.default_rng(0).standard_normal((40, 1), np.float32)


def make(name, package=sb3_lab, **settings):
    actions = spaces.Discrete(6) if name == "DQN" else spaces.Box(-1, 3, (2,))
    layers = {"net_arch": [8, 8], "activation_fn": nn.LeakyReLU}
    return getattr(package, name)(
        "MlpPolicy", OneState(actions), policy_kwargs=layers, seed=2, buffer_size=99, **settings
    )


def graphs(model):
    return [graph for graph in model._engine.predictor._graphs.values() if graph]


def stack(model):
    return model.q_net.q_net if hasattr(model, "q_net") else getattr(model.actor, "latent_pi", None) or model.actor.mu


def halve(layer):
    layer.forward = lambda inputs: -0.5 * inputs


class Negating(nn.LeakyReLU):
    def forward(self, inputs):
        return -inputs


def hook_anew(layer):
    layer._forward_pre_hooks = type(layer._forward_pre_hooks)()
    layer.register_forward_pre_hook(lambda _, inputs: -inputs[0])


CHANGES = {
    "weights in place": lambda layers: layers[0].weight.data.neg_(),
    "data": lambda layers: setattr(layers[0].weight, "data", -layers[0].weight.data),
    "data over the same memory": lambda layers: setattr(layers[2].weight, "data", layers[2].weight.data.T),
    "parameter": lambda layers: setattr(layers[0], "weight", nn.Parameter(-layers[0].weight)),
    "layer": lambda layers: layers.__setitem__(1, nn.Softplus()),
    "new layer": lambda layers: layers.insert(1, nn.Sequential(nn.Dropout(), nn.Sigmoid())),
    "attribute": lambda layers: setattr(layers[1], "negative_slope", -3.0),
    "hook": lambda layers: layers[0].register_forward_hook(lambda _, inputs, output: -output),
    "hook in a new table": lambda layers: hook_anew(layers[0]),
    "method": lambda layers: halve(layers[1]),
    "class": lambda layers: setattr(layers[1], "__class__", Negating),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["DQN", "TD3"])
def test_a_change_between_two_calls_takes_effect(name, change):
    model = make(name)
    before = model.predict(OBSERVATIONS, deterministic=True)[0]
    assert graphs(model)
    CHANGES[change](stack(model))
    after = model.predict(OBSERVATIONS, deterministic=True)[0]
    np.testing.assert_allclose(after, model.policy.predict(OBSERVATIONS, deterministic=True)[0], atol=1e-5)
    assert not np.allclose(before, after, atol=1e-3)


@pytest.mark.parametrize("name", ["DQN", "TD3", "SAC"])
def test_it_follows_training_statistics_and_a_new_policy(name):
    model = make(name, learning_starts=8, batch_size=4, learning_rate=0.01, normalize_observations=True)
    for change in (lambda: model.learn(16), lambda: model.learn(16), model._setup_model, lambda: None):
        expected = model.policy.predict(OBSERVATIONS, deterministic=True)[0]
        np.testing.assert_allclose(model.predict(OBSERVATIONS, deterministic=True)[0], expected, atol=1e-5)
        assert graphs(model)
        change()


def test_sac_draws_the_actions_of_sb3s():
    ours, theirs = make("SAC"), make("SAC", sb3)
    ours.policy.load_state_dict(theirs.policy.state_dict())
    drawn = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        drawn.append([model.predict(OBSERVATIONS)[0] for _ in range(2)])
    np.testing.assert_allclose(*drawn, atol=1e-5)
    assert graphs(ours)


def test_masks_in_a_dict_are_obeyed():
    model = sb3_lab.DQN("MultiInputPolicy", Strict("observation"), buffer_size=9)
    for mask in np.eye(5, dtype=np.int8):
        observation = {"state": np.ones(5, np.float32), "action_mask": mask}
        assert model.predict(observation, deterministic=True)[0] == mask.argmax()
    assert len(graphs(model)) == 1


def test_a_caller_who_keeps_changing_the_batch_or_the_weights_stops_paying_for_builds(monkeypatch):
    monkeypatch.setattr(predictor, "FREE_BUILDS", 2)
    model, builds, build = make("TD3"), [], predictor.Executable
    monkeypatch.setattr(predictor, "Executable", lambda calls: builds.append(1) or build(calls))
    for rows in range(1, 9):
        CHANGES["data"](stack(model))
        expected = model.policy.predict(OBSERVATIONS[:rows])[0]
        np.testing.assert_allclose(model.predict(OBSERVATIONS[:rows])[0], expected, atol=1e-5)
    assert len(builds) == 2


def test_threads_and_copies_each_get_their_own_answer():
    model = make("TD3")
    batches = [OBSERVATIONS + shift for shift in range(4)] * 200
    with ThreadPoolExecutor(4) as pool:
        answers = [*pool.map(lambda batch: model.predict(batch)[0], batches)]
    twin = copy.deepcopy(model)
    CHANGES["weights in place"](stack(model))
    np.testing.assert_array_equal(answers, [twin.predict(batch)[0] for batch in batches])


def test_compile_false_builds_nothing():
    model = make("DQN", compile=False)
    model.predict(OBSERVATIONS, deterministic=True)
    assert not graphs(model)


def test_autocast_applies_only_to_the_calls_inside_it():
    model = make("TD3")
    with torch.autocast("cpu"):
        rounded = model.predict(OBSERVATIONS)[0]
    exact = model.predict(OBSERVATIONS)[0]
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(model.predict(OBSERVATIONS)[0], rounded)
    np.testing.assert_allclose(exact, model.policy.predict(OBSERVATIONS)[0], atol=1e-6)
    assert np.abs(rounded - exact).max() > 1e-4


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_a_nan_observation_raises_an_error_that_names_it(name):
    with pytest.raises(ValueError, match="observation is not finite"):
        make(name).predict(np.float32([np.nan]), deterministic=True)
