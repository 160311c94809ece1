"""What SB3's users do: copy one of its methods into a subclass, drive the loop by hand, swap a part."""

import dataclasses
import importlib
import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_lab
from sb3_lab.studies.tuning.space import read_space
from sb3_lab.studies.tuning.space_validation import find_incompatible_settings
from tests.learners.tasks import SMALL, OneState, Strict, weights
from tests.learners.test_live_changes import TASKS, AtStep

TINY = SMALL | {"batch_size": 8, "train_freq": 1}


def with_sb3s(base, method, source=OffPolicyAlgorithm):
    original = getattr(source, method)
    return type("Copied", (base,), {method: lambda self, *args, **kwargs: original(self, *args, **kwargs)})


def test_a_loop_of_ones_own_sees_changes_between_its_steps():
    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **TINY)
    _, callback = model._setup_learn(100)
    layer, seen = model.q_net.q_net[0], []
    for step in range(6):
        layer.requires_grad_(step < 3)
        model.collect_rollouts(model.env, callback, model.train_freq, model.replay_buffer)
        model.train(1, 8)
        seen.append(layer.weight.tolist())
    assert seen[1] != seen[2] == seen[5]


def test_a_schedule_may_change_the_model():
    frozen = []

    def rate(remaining):
        if remaining < 0.3 and not frozen:
            frozen.append(model.q_net.q_net[0].requires_grad_(False).weight.tolist())
        return 0.01

    model = sb3_lab.DQN("MlpPolicy", "CartPole-v1", rate, **TINY)
    assert model.learn(40).q_net.q_net[0].weight.tolist() == frozen[0]


@pytest.mark.parametrize("method", ["collect_rollouts", "_store_transition"])
@pytest.mark.parametrize("convention", ["info", "method"])
def test_masks_returns_and_statistics_are_followed_under_sb3s_own_methods(method, convention):
    def trained(cls):
        settings = {"distributional": True, "normalize_observations": True, "exploration_duration": 3}
        return cls("MlpPolicy", Strict(convention), **settings, **TINY).learn(40)

    assert np.array_equal(weights(trained(with_sb3s(sb3_lab.DQN, method))), weights(trained(sb3_lab.DQN)))


@pytest.mark.parametrize("method", ["collect_rollouts", "_sample_action"])
def test_sb3s_own_methods_get_a_noise_for_each_environment(method):
    env = DummyVecEnv([lambda: OneState(spaces.Box(-1, 1, (1,)))] * 2)
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    model = with_sb3s(sb3_lab.TD3, method)("MlpPolicy", env, action_noise=noise, **TINY | {"learning_starts": 0})
    assert len(set(model.learn(12).replay_buffer.actions[5].ravel())) == 2


def test_the_support_covers_rewards_that_a_subclass_adds():
    class Generous(sb3_lab.DQN):
        def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
            super()._store_transition(buffer, action, new_obs, reward + 500, dones, infos)

    model = Generous("MlpPolicy", "CartPole-v1", distributional=True, **TINY).learn(25)
    assert model.q_net.head.support.atoms[-1] > 500


def test_overridden_hooks_see_every_step():
    class Watching(sb3_lab.DQN):
        def _update_info_buffer(self, infos, dones=None):
            seen.append("info")
            super()._update_info_buffer(infos, dones)

    seen, model = [], Watching("MlpPolicy", OneState(spaces.Discrete(2)), **TINY)
    step_wait = model.env.step_wait
    model.env.step_wait = lambda: seen.append("step") or step_wait()
    assert len(model.learn(10).ep_info_buffer) == 2
    assert seen == ["step", "info"] * 10


def test_a_callback_may_bring_another_environment_with_its_masks():
    class Curriculum(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            if self.n_calls == 6:
                self.model.set_env(harder)
                self.model._last_obs = harder.reset()

    harder = DummyVecEnv([lambda: Strict("method")])
    sb3_lab.DQN("MlpPolicy", Strict("method"), **TINY).learn(41, Curriculum())
    assert harder.envs[0].unwrapped.steps == 35 % 4


@pytest.mark.parametrize(("name", "action", "stored"), [("DQN", 1, 1), ("SAC", np.float32([1]), 0.5)])
def test_random_actions_come_from_a_spaces_own_sample(name, action, stored):
    env = gym.make(TASKS[name])
    env.action_space.sample = lambda: action
    assert (getattr(sb3_lab, name)("MlpPolicy", env, **TINY).learn(15).replay_buffer.actions[:15] == stored).all()


@pytest.mark.parametrize("name", TASKS)
def test_a_replaced_policy_is_the_one_that_plays(name):
    model, other = (getattr(sb3_lab, name)("MlpPolicy", TASKS[name], **TINY | {"seed": seed}) for seed in (0, 5))
    model.learn(25).policy = other.policy
    rows = np.random.default_rng(0).normal(0, 4, (64, *model.observation_space.shape))
    assert np.allclose(model.predict(rows, deterministic=True)[0], other.predict(rows, deterministic=True)[0])


def test_a_sample_unpacks_as_sb3s_and_keeps_its_weights_when_changed():
    sample = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **TINY).learn(5).replay_buffer.sample(3)
    _, _, _, _, rewards, _ = changed = sample._replace(rewards=sample.rewards * 2)
    assert rewards.tolist() == [[2.0]] * 3 and changed.weights is sample.weights and changed.indices is sample.indices


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_a_saved_actor_with_layer_norms_loads(name, tmp_path):
    actor = getattr(sb3_lab, name)("MlpPolicy", "Pendulum-v1", layer_norm=True, **TINY).actor
    actor.save(tmp_path / "actor")
    assert type(actor).load(tmp_path / "actor").parameters_to_vector().tolist() == actor.parameters_to_vector().tolist()


def test_a_plain_policy_loads_with_sb3s_class(tmp_path):
    policy = sb3_lab.DQN("MlpPolicy", "CartPole-v1", **TINY).policy
    policy.save(tmp_path / "policy")
    assert np.array_equal(
        sb3.dqn.MlpPolicy.load(tmp_path / "policy").parameters_to_vector(), policy.parameters_to_vector()
    )


def test_an_agent_of_sb3s_class_can_be_pickled():
    agent = sb3_lab.build(sb3_lab.preset("a2c", "CartPole-v1").changed(n_envs=1))
    assert type(twin := pickle.loads(pickle.dumps(agent))) is type(agent)
    assert np.array_equal(twin.policy.parameters_to_vector(), agent.policy.parameters_to_vector())


def test_a_train_of_ones_own_gets_no_switch_that_it_would_ignore():
    class Logging(sb3_lab.SAC):
        def train(self, *args, **kwargs):
            super().train(*args, **kwargs)

    copied = with_sb3s(sb3_lab.SAC, "train", sb3.SAC)
    own, extended = (sb3_lab.preset(cls, "MountainCarContinuous-v0") for cls in (copied, Logging))
    assert extended.get_learner_arguments() == sb3_lab.preset("sac", "MountainCarContinuous-v0").get_learner_arguments()
    assert (own.scale_rewards, own.distributional, own.n_steps) == (False, False, 1)
    with pytest.warns(UserWarning, match="replaces the update that uses .*scale_rewards"):
        copied("MlpPolicy", "Pendulum-v1", scale_rewards=True, **TINY).learn(1)


def test_nor_does_its_search_space_hold_one():
    start = sb3_lab.preset(with_sb3s(sb3_lab.DQN, "train", sb3.DQN), "Taxi-v4").changed(n_envs=1, buffer_size=10)
    assert find_incompatible_settings(start, read_space(start).dimensions).keys() == {
        "prioritized",
        "priority_alpha",
        "distributional",
    }


@dataclasses.dataclass
class Options:
    bonus: float = 1.0


@pytest.mark.parametrize("holder", ["object", "array", "tuple", "class"])
def test_a_graph_follows_values_that_are_held_inside_attributes(holder):
    def trained(compile):
        class Scaling(FlattenExtractor):
            compilable, factor = True, 1.0

            def forward(self, obs):
                return obs * self.factor

        class Bonus(sb3_lab.DQN):
            compilable = True

            def q_targets(self, batch):
                return super().q_targets(batch) + self.options.bonus * float(self.array[0]) * self.parts[0]["bonus"]

        layers = {"policy_kwargs": {"net_arch": [8], "features_extractor_class": Scaling}, "compile": compile}
        model = Bonus("MlpPolicy", "CartPole-v1", 0.01, loss="mse", **TINY | layers)
        model.options, model.array, model.parts = Options(), np.ones(1), ({"bonus": 1.0},)
        changes = {
            "object": lambda _: setattr(model.options, "bonus", -9.0),
            "array": lambda _: model.array.fill(-9.0),
            "tuple": lambda _: model.parts[0].update(bonus=-9.0),
            "class": lambda _: setattr(Scaling, "factor", -9.0),
        }
        return weights(model.learn(35, AtStep(25, changes[holder])))

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=0)


@pytest.mark.parametrize("algorithm", ["dqn", "ddpg", "td3", "sac"])
@pytest.mark.parametrize("module", ["{}", "{}.policies", "{0}.{0}"])
def test_changing_the_package_in_an_import_of_sb3s_gives_a_subclass(algorithm, module):
    theirs, ours = (
        importlib.import_module(f"{name}.{module.format(algorithm)}") for name in ("stable_baselines3", "sb3_lab")
    )
    classes = {name: value for name, value in vars(theirs).items() if isinstance(value, type)}
    names = [name for name, cls in classes.items() if cls.__module__ == theirs.__name__ or module == "{}"] or classes
    assert names and all(issubclass(getattr(ours, name), classes[name]) for name in names)
