"""Whatever a user changes, the next update uses, as in SB3."""

import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from torch import nn

import sb3_lab
from sb3_lab.engine import engine
from sb3_lab.errors import UserError
from tests.learners.tasks import SMALL, is_compiled, weights

TASKS = {"DQN": "CartPole-v1", "DDPG": "Pendulum-v1", "TD3": "Pendulum-v1", "SAC": "Pendulum-v1"}


def network(model):
    return model.q_net if hasattr(model, "q_net") else model.critic


def holder(model):
    return model.policy if hasattr(model, "q_net") else model.critic


def layer(model, rng, kind=nn.Linear):
    return rng.choice([module for module in network(model).modules() if isinstance(module, kind)])


def replace_optimizer(model, rng):
    kind = rng.choice([torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
    holder(model).optimizer = kind(network(model).parameters(), lr=1e-3)


def split_into_groups(model, rng):
    first, *others = network(model).parameters()
    groups = [{"params": [first], "weight_decay": 0.3}, {"params": others, "betas": (0.5, 0.9)}]
    holder(model).optimizer = torch.optim.Adam(groups)


def train_last_layer_only(model, rng):
    holder(model).optimizer = torch.optim.Adam([*network(model).parameters()][-2:])


def change_group(model, rng):
    group = rng.choice(holder(model).optimizer.param_groups)
    key, value = rng.choice([("eps", 1e-3), ("weight_decay", rng.random()), ("betas", (0.7, 0.9))])
    if key in group:
        group[key] = value


def freeze_or_thaw(model, rng):
    weight = layer(model, rng).weight
    weight.requires_grad_(not weight.requires_grad)


def replace_data(model, rng):
    weight = layer(model, rng).weight
    weight.data = weight.data * 0.5


def replace_target_data(model, rng):
    target = getattr(model, "q_net_target", None) or model.critic_target
    target.load_from_vector(target.parameters_to_vector() * 0.9)


def reload_optimizer(model, rng):
    holder(model).optimizer.load_state_dict(copy.deepcopy(holder(model).optimizer.state_dict()))


def clear_optimizer(model, rng):
    holder(model).optimizer.state.clear()


def step_by_hand(model, rng):
    optimizer = holder(model).optimizer
    optimizer.zero_grad()
    [*network(model).parameters()][-1].square().sum().backward()
    optimizer.step()


def change_number(model, rng):
    names = ["gamma", "tau", "target_policy_noise", "target_entropy", *["max_grad_norm"] * hasattr(model, "q_net")]
    setattr(model, rng.choice([name for name in names if hasattr(model, name)]), rng.uniform(0.01, 0.9))


def change_layer(model, rng):
    layer(model, rng, nn.LeakyReLU).negative_slope = rng.random()


def toggle_hook(model, rng):
    if handle := vars(model).pop("handle", None):
        handle.remove()
    elif rng.random() < 0.5:
        model.handle = layer(model, rng).register_forward_hook(lambda _, inputs, output: output * 0.5)
    elif (bias := [*network(model).parameters()][-1]).requires_grad:
        model.handle = bias.register_hook(lambda gradient: -gradient)


CHANGES = [
    *[replace_optimizer, split_into_groups, train_last_layer_only, change_group, reload_optimizer, clear_optimizer],
    *[freeze_or_thaw, freeze_or_thaw, replace_data, replace_target_data, step_by_hand, change_number, change_number],
    *[change_layer, toggle_hook],
]


def twins(name, compile):
    settings = {"learning_rate": 3e-3, "buffer_size": 200, "learning_starts": 1000, "seed": 0}
    layers = {"net_arch": [8, 8], "activation_fn": nn.LeakyReLU}
    theirs = getattr(sb3, name)("MlpPolicy", TASKS[name], policy_kwargs=dict(layers), **settings).learn(100)
    ours = getattr(sb3_lab, name)("MlpPolicy", TASKS[name], policy_kwargs=dict(layers), compile=compile, **settings)
    ours.set_parameters(copy.deepcopy(theirs.get_parameters()))
    ours.set_logger(Logger(None, []))
    ours.replay_buffer, ours._current_progress_remaining = theirs.replay_buffer, theirs._current_progress_remaining
    return theirs, ours


def assert_same_after(changes, name, compile, seed):
    models, compiled = twins(name, compile), 0
    for number, change in enumerate([lambda *_: None, *changes]):
        for model in models:
            change(model, random.Random(seed * 100 + number))
            np.random.seed(number)
            torch.manual_seed(number)
            model.train(2, batch_size=16)
        np.testing.assert_allclose(*map(weights, models), atol=3e-5, err_msg=f"after {changes[:number]}")
        compiled += is_compiled(models[1])
    return compiled


@pytest.fixture(autouse=True)
def rebuilds_without_end(monkeypatch):
    monkeypatch.setattr(engine, "FREE_REBUILDS", 1000)


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("seed", range(6))
def test_random_changes_give_sb3s_weights_eagerly(name, seed):
    assert not assert_same_after(random.Random(seed).choices(CHANGES, k=10), name, False, seed)


@pytest.mark.parametrize(("name", "seed"), [("DQN", 10), ("DQN", 11), ("DQN", 12), ("TD3", 13), ("SAC", 14)])
def test_random_changes_give_sb3s_weights_compiled(name, seed):
    assert assert_same_after(random.Random(seed).choices(CHANGES, k=5), name, True, seed)


def test_a_thawed_layer_and_a_changed_one_stay_compiled():
    def first_layer_learns(learns):
        return lambda model, rng: model.q_net.q_net[0].requires_grad_(learns)

    changes = [first_layer_learns(False), first_layer_learns(True), change_layer]
    assert assert_same_after(changes, "DQN", True, 0) == 4


class AtStep(BaseCallback):
    def __init__(self, step, change):
        super().__init__()
        self.step, self.change = step, change

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.change(self.model)
        return True


def small_dqn(env="CartPole-v1", **settings):
    return sb3_lab.DQN("MlpPolicy", env, 1e-2, policy_kwargs={"net_arch": [8]}, **{**SMALL, **settings})


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("fixed", "name", "value"),
    [
        ({}, "target_network", False),
        ({}, "loss", "mse"),
        ({}, "n_steps", 3),
        ({}, "prioritized", True),
        ({"distributional": True, "v_min": 0, "v_max": 1}, "v_max", 50),
    ],
)
def test_a_switch_set_in_a_callback_acts_as_if_set_from_the_start(fixed, name, value, compile):
    from_start = small_dqn(**{**fixed, name: value}).learn(60)
    model = small_dqn(**fixed, compile=compile)
    model.learn(60, AtStep(20, lambda model: setattr(model, name, value)))
    np.testing.assert_allclose(weights(model), weights(from_start), atol=1e-4)
    assert not np.allclose(weights(model), weights(small_dqn(**fixed).learn(60)), atol=1e-4)


def test_a_switch_that_needs_other_layers_is_refused():
    with pytest.raises(UserError, match="dueling shapes the network's layers"):
        small_dqn().learn(60, AtStep(30, lambda model: setattr(model, "dueling", True)))


def test_an_environment_may_change_the_model_too():
    class Freezing(gym.Wrapper):
        def step(self, action):
            if model.num_timesteps == 40:
                self.then = model.q_net.q_net[0].requires_grad_(False).weight.clone()
            return super().step(action)

    model = small_dqn(env := Freezing(gym.make("CartPole-v1")))
    assert torch.equal(model.learn(80).q_net.q_net[0].weight, env.then)


def test_a_callback_finds_the_gradients_that_sb3_leaves():
    theirs, ours = twins("DQN", False)
    for model in (theirs, ours):
        np.random.seed(0)
        model.max_grad_norm = 0.01
        model.train(2, batch_size=16)
    torch.testing.assert_close(*([each.grad for each in model.q_net.parameters()] for model in (ours, theirs)))


def test_a_copied_model_trains_its_own_weights():
    model = small_dqn().learn(40)
    twin, before = copy.deepcopy(model), weights(model)
    twin.train(3, 32)
    np.testing.assert_array_equal(weights(model), before)
    assert (weights(twin) != before).any()


def test_a_model_that_keeps_changing_goes_on_eagerly_and_says_so_once(monkeypatch, capsys):
    monkeypatch.setattr(engine, "FREE_REBUILDS", 1)

    class Clipping(BaseCallback):
        def _on_step(self):
            weight = self.model.q_net.q_net[0].weight
            weight.data = weight.data.clamp(-0.1, 0.1)
            return True

    models = [small_dqn(compile=compile).learn(60, Clipping()) for compile in (True, False)]
    np.testing.assert_allclose(*map(weights, models), atol=1e-5)
    assert capsys.readouterr().err.count("keeps changing") == 1
