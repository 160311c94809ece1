"""A user's networks, losses and overrides do what they say, compiled or not."""

import collections
import dataclasses
import math
import multiprocessing
import numbers
import pickle
import random
import threading
import time
import types

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import callbacks, noise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

import sb3_lab
from sb3_lab.engine import engine
from sb3_lab.errors import UserError
from tests.learners.tasks import SMALL, Crossed, OneState, Strict, is_compiled, weights
from tests.learners.test_live_changes import AtStep
from tests.systems import needs_cpp_exceptions


@pytest.fixture(autouse=True)
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(engine, "MIN_UPDATES_TO_COMPILE", 1)


def with_extractor(forward, compilable=False, **settings):
    fields = {"forward": forward, "compilable": compilable, "calls": 0}
    layers = {"features_extractor_class": type("Extractor", (FlattenExtractor,), fields), "net_arch": [8]}
    return sb3_lab.DQN("MlpPolicy", "CartPole-v1", 1e-2, policy_kwargs=layers, **{**SMALL, **settings})


def counting(self, obs):
    self.calls += 1
    return obs * (1 if self.calls < 8 else 5)


STATEFUL = [
    counting,
    lambda self, obs: obs * (5 if random.random() < 0.2 else 1),
    lambda self, obs: obs + float(np.random.rand()),
    lambda self, obs: obs if obs.sum() > 0 else -obs,
    lambda self, obs: torch.from_numpy(np.tanh(obs.numpy())),
    lambda self, obs: obs + obs[obs > 0].sum(),
]


@pytest.mark.parametrize("forward", STATEFUL)
@pytest.mark.parametrize("compilable", [False, True])
def test_auto_computes_what_eager_does_even_where_the_author_was_wrong_to_vouch(forward, compilable, capsys):
    auto = with_extractor(forward, compilable, compile="auto")
    assert not auto.will_compile(60)
    assert not is_compiled(auto.learn(60))
    assert len(capsys.readouterr().err.splitlines()) == 1
    np.testing.assert_array_equal(weights(auto), weights(with_extractor(forward, compilable).learn(60)))


@pytest.mark.parametrize("forward", STATEFUL)
def test_a_network_that_cannot_be_traced_is_an_error_under_true(forward):
    with pytest.raises(UserError, match="cannot be compiled"):
        with_extractor(forward, compile=True).learn(40)


def test_a_network_that_is_vouched_for_is_compiled_and_its_attributes_are_watched():
    def run(compile):
        model = with_extractor(lambda self, obs: obs * self.settings["scale"], True, compile=compile)
        settings = model.q_net.features_extractor.settings = {"scale": 1.0}
        model.q_net_target.features_extractor.settings = settings
        return model.learn(60, AtStep(40, lambda _: settings.update(scale=5.0)))

    auto = run("auto")
    assert is_compiled(auto)
    np.testing.assert_allclose(weights(auto), weights(run(False)), atol=1e-5)


def test_a_users_modules_keep_their_classes_and_memory_layout():
    class Viewing(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layers = nn.Sequential(nn.Conv2d(4, 4, 1).double())

        def forward(self, obs):
            planes = self.layers(obs.double()[:, :, None, None].expand(-1, -1, 2, 2).contiguous())
            assert planes.is_contiguous() and type(self.layers) is nn.Sequential
            return planes.mean(dim=(2, 3)).float()

    layers = {"features_extractor_class": Viewing}
    assert sb3_lab.DQN("MlpPolicy", "CartPole-v1", policy_kwargs=layers, **SMALL).learn(40)._n_updates == 5


class Shaped(sb3_lab.DQN):
    bonus = 0.0

    def q_targets(self, batch):
        return super().q_targets(batch) + self.bonus


class VouchedFor(sb3_lab.DQN):
    compilable = True
    bonus, delta = 0.0, 1.0

    def q_targets(self, batch):
        return super().q_targets(batch) + self.bonus


class Huber(VouchedFor):
    compilable = True

    def q_loss(self, batch, values, targets):
        return nn.functional.huber_loss(values, targets, reduction="none", delta=self.delta)


class Annealing(callbacks.BaseCallback):
    def _on_step(self):
        self.model.bonus = -self.num_timesteps / 10
        return True


def learned(cls, callback, compile):
    settings = {**SMALL, "compile": compile, "policy_kwargs": {"net_arch": [8]}}
    return cls("MlpPolicy", "CartPole-v1", 1e-2, **settings).learn(80, callback)


@pytest.mark.parametrize(("cls", "compiles"), [(Shaped, False), (VouchedFor, True)])
def test_a_callback_anneals_a_coefficient_of_a_users_loss(cls, compiles, capsys):
    auto = learned(cls, Annealing(), "auto")
    assert is_compiled(auto) == compiles
    assert ("Shaped.q_targets may hold state" in capsys.readouterr().err) != compiles
    np.testing.assert_allclose(weights(auto), weights(learned(cls, Annealing(), False)), atol=1e-5)
    assert not np.allclose(weights(auto), weights(learned(cls, None, False)), atol=1e-3)


def test_a_coefficient_that_torch_wants_as_a_number_is_followed_too():
    models = [learned(Huber, AtStep(40, lambda model: setattr(model, "delta", 0.1)), mode) for mode in ("auto", False)]
    assert is_compiled(models[0])
    np.testing.assert_allclose(*map(weights, models), atol=1e-5)


@dataclasses.dataclass(slots=True)
class SlotSettings:
    offset: float = 0.0


GLOBAL_SETTINGS = {"offset": 0.0}
GLOBAL_OFFSET = 0.0


def make_closure_case():
    offset = 0.0

    def set_offset(model):
        nonlocal offset
        offset = 3.0

    return None, lambda model: offset, set_offset


STATE_CASES = {
    "slots": lambda: (
        SlotSettings(),
        lambda model: model.state.offset,
        lambda model: setattr(model.state, "offset", 3.0),
    ),
    "deque": lambda: (collections.deque([0.0]), lambda model: model.state[-1], lambda model: model.state.append(3.0)),
    "array in a namespace": lambda: (
        types.SimpleNamespace(values=np.zeros(2)),
        lambda model: float(model.state.values[1]),
        lambda model: model.state.values.fill(3),
    ),
    "buffer": lambda: (None, lambda model: 3.0 * (model.replay_buffer.size() > 40), lambda model: None),
    "closure": make_closure_case,
    "global": lambda: (None, lambda model: GLOBAL_OFFSET, lambda model: globals().update(GLOBAL_OFFSET=3.0)),
    "global dict": lambda: (
        None,
        lambda model: GLOBAL_SETTINGS["offset"],
        lambda model: GLOBAL_SETTINGS.update(offset=3),
    ),
    "iterator": lambda: (iter(range(99)), lambda model: next(model.state), lambda model: None),
    "list that grows": lambda: ([], lambda model: model.state.append(0) or len(model.state), lambda model: None),
    "clock": lambda: (None, lambda model: 3.0 * (time.time() > 0), lambda model: None),
}


@pytest.mark.parametrize("case", STATE_CASES)
def test_a_compilable_loss_never_keeps_a_stale_value(case, monkeypatch):
    monkeypatch.setattr(engine, "FREE_REBUILDS", 1)

    def train(compile):
        globals().update(GLOBAL_OFFSET=0.0, GLOBAL_SETTINGS={"offset": 0.0})
        state, get_offset, change = STATE_CASES[case]()

        class Offset(sb3_lab.DQN):
            compilable = True

            def q_targets(self, batch):
                return 0.1 * super().q_targets(batch) - get_offset(self)

        model = Offset(
            "MlpPolicy", "CartPole-v1", 1e-2, policy_kwargs={"net_arch": [8]}, **SMALL | {"compile": compile}
        )
        model.state = state
        return model.learn(60, AtStep(40, change))

    auto = train("auto")
    np.testing.assert_allclose(weights(auto), weights(train(False)), atol=1e-5)
    assert is_compiled(auto) == (case not in ("buffer", "iterator", "list that grows", "clock"))


def test_tracing_leaves_the_random_stream_of_another_thread_alone():
    numbers, is_done = [], threading.Event()

    def draw_numbers():
        while not is_done.wait(0.001):
            numbers.append(np.random.random())

    model = VouchedFor("MlpPolicy", "CartPole-v1", **SMALL | {"compile": True})
    (thread := threading.Thread(target=draw_numbers)).start()
    try:
        model.learn(30)
    finally:
        is_done.set()
        thread.join()
    assert is_compiled(model) and len(set(numbers)) == len(numbers) > 0


@pytest.mark.parametrize(
    "share",
    [
        lambda model: model.policy.share_memory(),
        lambda model: multiprocessing.reduction.ForkingPickler.dumps(model.policy.state_dict()),
        lambda model: multiprocessing.reduction.ForkingPickler.dumps(model.policy.optimizer.state_dict()),
    ],
)
def test_training_goes_on_in_memory_that_was_shared(share):
    shared = learned(sb3_lab.DQN, AtStep(40, share), True)
    np.testing.assert_allclose(weights(shared), weights(learned(sb3_lab.DQN, None, False)), atol=1e-5)
    tensors = [*shared.policy.parameters(), *(state["exp_avg"] for state in shared.policy.optimizer.state.values())]
    assert any(tensor.is_shared() for tensor in tensors)


def test_pickled_weights_are_no_larger_after_training():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **SMALL)
    size = len(pickle.dumps(model.policy.state_dict()))
    assert len(pickle.dumps(model.learn(40).policy.state_dict())) < 1.1 * size


def as_number(value):
    return value if isinstance(value, float) else 0


@pytest.mark.parametrize(
    ("bonus_of", "stays_an_input"),
    [
        (lambda model, targets: model.bonus if isinstance(model.bonus, float) else 0, True),
        (lambda model, targets: as_number(1 - np.float32(0.5) * model.bonus / 2), True),
        (lambda model, targets: model.bonus if isinstance(model.bonus, numbers.Real) else 0, True),
        (lambda model, targets: 0 if torch.is_tensor(model.bonus) or hasattr(model.bonus, "shape") else 1, True),
        (lambda model, targets: targets.clamp(max=model.bonus) * (model.bonus < targets), True),
        (lambda model, targets: torch.where(targets > model.bonus, model.bonus, -targets), True),
        (lambda model, targets: model.bonus if type(model.bonus) is float else 0, False),
        (lambda model, targets: (model.bonus > 1) is True, False),
        (lambda model, targets: math.exp(model.bonus) + np.tanh(model.bonus), False),
        pytest.param(
            lambda model, targets: torch.tensor([model.bonus]) + model.bonus.is_integer(),
            False,
            marks=needs_cpp_exceptions,
        ),
        (lambda model, targets: len(str(model.bonus)), False),
    ],
)
def test_a_float_of_the_model_is_a_float_to_a_compiled_loss(bonus_of, stays_an_input):
    class Asking(sb3_lab.DQN):
        compilable, bonus = True, 2.0

        def q_targets(self, batch):
            targets = super().q_targets(batch)
            return 0.1 * targets + bonus_of(self, targets) - 0.5

    models = [learned(Asking, AtStep(40, lambda model: setattr(model, "bonus", 0.25)), mode) for mode in (True, False)]
    np.testing.assert_allclose(*map(weights, models), atol=1e-5)
    assert is_compiled(models[0]) and (models[0]._engine._rebuild_count == 1) == stays_an_input


@pytest.mark.parametrize("cls", [VouchedFor, Huber])
def test_a_users_loss_deals_in_expected_values_where_the_network_is_distributional(cls):
    settings = {"gamma": 0.5, "train_freq": 1, "target_update_interval": 2, "v_min": 0, "v_max": 10, **SMALL}
    model = cls("MlpPolicy", OneState(spaces.Discrete(1)), lambda left: 0.01 * left, distributional=True, **settings)
    model.bonus = 2.0
    assert model.learn(300).q_net(torch.ones(1, 1)).item() == pytest.approx((1 + 2) / (1 - 0.5), abs=0.2)


def test_targets_of_the_wrong_shape_are_refused():
    class Flat(sb3_lab.DQN):
        def q_targets(self, batch):
            return super().q_targets(batch).squeeze(1)

    with pytest.raises(UserError, match=r"q_targets must return a tensor of shape \[32, 1\], not \[32\]"):
        learned(Flat, None, False)


def test_a_train_written_for_sb3_gives_its_weights_and_rollouts_are_in_evaluation_mode():
    class Own(sb3_lab.DQN):
        train = sb3.DQN.train

    modes = []
    model = learned(Own, callbacks.ConvertCallback(lambda own, _: not modes.append(own["self"].q_net.training)), "auto")
    np.testing.assert_allclose(weights(model), weights(learned(sb3_lab.DQN, None, False)), atol=1e-5)
    assert not any(modes) and not is_compiled(model)


class AlwaysLast(DQNPolicy):
    def _predict(self, obs, deterministic=True):
        return torch.full((len(obs),), 4)


class AlwaysHalf(TD3Policy):
    def _predict(self, obs, deterministic=True):
        return torch.full((len(obs), 1), 0.5)


GREEDY = {**SMALL, "compile": "auto", "exploration_initial_eps": 0, "exploration_final_eps": 0, "learning_starts": 0}


def test_a_policys_own_predict_chooses_in_predict_and_in_rollouts():
    model = sb3_lab.DQN(AlwaysLast, OneState(spaces.Discrete(5)), **GREEDY).learn(20)
    assert set(model.replay_buffer.actions[:20].ravel()) == {4} and model.predict(np.ones(1))[0] == 4
    model = sb3_lab.TD3(AlwaysHalf, OneState(spaces.Box(0, 4, (1,))), learning_starts=0, batch_size=4).learn(5)
    assert set(model.replay_buffer.actions[:5].ravel()) == {0.5} and model.predict(np.ones(1))[0] == 3


def test_a_policys_own_choice_gives_way_where_it_is_illegal():
    buffer = sb3_lab.DQN(AlwaysLast, Strict("method"), **GREEDY).learn(40).replay_buffer
    np.testing.assert_array_equal(buffer.actions[:40, 0, 0] == 4, buffer.observations[:40, 0, 4] == 1)


def test_a_models_own_predict_collects_as_in_sb3():
    class Scripted(sb3_lab.DQN):
        def predict(self, observation, *args, **kwargs):
            return np.array([3]), None

    model = Scripted("MlpPolicy", OneState(spaces.Discrete(5)), **GREEDY).learn(20)
    assert set(model.replay_buffer.actions[:20].ravel()) == {3}


@pytest.mark.parametrize("settings", [{}, {"dueling": True}, {"distributional": True}])
def test_a_hook_on_the_network_changes_what_is_played(settings):
    model = sb3_lab.DQN("MlpPolicy", OneState(spaces.Discrete(5)), **GREEDY, **settings)
    model.q_net.register_forward_hook(lambda _, inputs, values: values + torch.tensor([0, 0, 99.0, 0, 0]))
    assert set(model.learn(20).replay_buffer.actions[:20].ravel()) == {2} and model.predict(np.ones(1))[0] == 2


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        (spaces.Discrete(4), {}),
        (spaces.Discrete(4, start=3), {"dueling": True, "noisy": True, "distributional": True}),
        (spaces.MultiDiscrete([2, 3]), {"layer_norm": True}),
    ],
)
def test_an_exported_policy_plays_its_real_actions(actions, settings):
    model = sb3_lab.DQN("MlpPolicy", OneState(actions), **SMALL, **settings).learn(24)
    inputs = 30 * torch.randn(64, 1, generator=torch.Generator().manual_seed(0))
    wanted, policy = model.predict(inputs.numpy(), deterministic=True)[0], model.policy
    assert len(np.unique(wanted, axis=0)) > 1
    np.testing.assert_array_equal(torch.export.export(policy, (inputs,)).module()(inputs), wanted)


def test_learning_without_end_is_stopped_by_a_callback():
    model = sb3_lab.DQN("MlpPolicy", Crossed(), **SMALL).learn(math.inf, callbacks.StopTrainingOnMaxEpisodes(3))
    assert model.num_timesteps == 15


@pytest.mark.parametrize("kind", [noise.NormalActionNoise, noise.OrnsteinUhlenbeckActionNoise])
@pytest.mark.parametrize(("shape", "distinct"), [((3,), 3), ((1,), 1), ((2, 3), 6), ((2, 1), 2)])
def test_noise_broadcasts_over_actions_as_in_sb3(kind, shape, distinct):
    class Still(TD3Policy):
        def _predict(self, obs, deterministic=True):
            return torch.zeros(len(obs), 6)

    env, drawn = OneState(spaces.Box(-1, 1, (2, 3))), kind(np.zeros(shape), np.full(shape, 0.1))
    model = sb3_lab.DDPG(Still, env, action_noise=drawn, learning_starts=0, train_freq=3, gradient_steps=0).learn(3)
    assert len(set(model.replay_buffer.actions[2, 0])) == distinct


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_an_environment_may_reuse_its_arrays(wrap):
    class Reusing(VecEnvWrapper):
        def reset(self):
            self.array = self.venv.reset()
            return self.array

        def step_wait(self):
            self.array[:], *rest = self.venv.step_wait()
            return self.array, *rest

    envs = [wrap(each(sb3_lab.make_vec_env("CartPole-v1", 2, 0))) for each in (Reusing, lambda env: env)]
    stored = [sb3_lab.DQN("MlpPolicy", env, **SMALL).learn(60).replay_buffer.observations[:30] for env in envs]
    np.testing.assert_array_equal(*stored)
