"""The three PPO classes against SB3's and sb3-contrib's."""

import copy
import random
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

import sb3_lab
from sb3_lab.engine import engine
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.ppo import lstm
from tests.learners import test_live_changes as live
from tests.learners.tasks import is_compiled, weights

STOCK = {"PPO": sb3.PPO, "MaskablePPO": sb3_contrib.MaskablePPO, "RecurrentPPO": sb3_contrib.RecurrentPPO}
VECTOR = spaces.Box(-1, 1, (3,))
HYBRID = spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(0, 2, (1,)))


class Noise(gym.Env):
    """Random observations and episode ends. With ``option_counts``, it has masks and raises if one is disobeyed."""

    def __init__(self, action_space, observation_space=VECTOR, option_counts=None):
        self.action_space, self.observation_space = copy.deepcopy(action_space), copy.deepcopy(observation_space)
        if option_counts:
            self.action_masks = lambda: np.concatenate(
                [np.arange(count) != self.step_count % count for count in option_counts]
            )
        self.option_counts = option_counts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        if self.option_counts:
            options = np.ravel(action["gear"] if isinstance(action, dict) else action)
            assert (options != self.step_count % np.array(self.option_counts)).all()
        self.step_count += 1
        reward = float(np.sum(action["throttle"] if isinstance(action, dict) else action))
        return self.observation_space.sample(), reward, self.np_random.random() < 0.1, self.step_count == 7, {}


def make_model(cls, env_arguments, policy_kwargs=None, **settings):
    is_recurrent = issubclass(cls, sb3_contrib.RecurrentPPO)
    env = make_vec_env(lambda: Noise(*env_arguments), 2)
    policy = f"{'MultiInput' if isinstance(env.observation_space, spaces.Dict) else 'Mlp'}{'Lstm' * is_recurrent}Policy"
    layers = {"net_arch": [8], **({"lstm_hidden_size": 6} if is_recurrent else {}), **(policy_kwargs or {})}
    settings = {"n_steps": 12, "batch_size": 12, "n_epochs": 2, "ent_coef": 0.01, "seed": 0, **settings}
    return cls(policy, env, 3e-3, policy_kwargs=layers, **settings)


class CustomBuffer(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(2 * last_values, dones)


DICT = spaces.Dict(cell=spaces.Discrete(4), position=VECTOR)
CASES = {
    "discrete": ("PPO", [spaces.Discrete(3)], {}),
    "box": ("PPO", [spaces.Box(-1, 1, (2,))], {"clip_range_vf": 0.1, "batch_size": 10}),
    "factors": ("PPO", [spaces.MultiDiscrete([2, 3, 3]), DICT], {"target_kl": 1e-5}),
    "binary": ("PPO", [spaces.MultiBinary(3), spaces.Discrete(5)], {"normalize_advantage": False}),
    "sde": ("PPO", [spaces.Box(-1, 1, (2,))], {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "custom buffer": ("PPO", [spaces.Discrete(3)], {"rollout_buffer_class": CustomBuffer}),
    "masks": ("MaskablePPO", [spaces.MultiDiscrete([4, 3]), VECTOR, [4, 3]], {}),
    "lstm": ("RecurrentPPO", [spaces.Discrete(3)], {"policy_kwargs": {"n_lstm_layers": 2}}),
    "shared lstm": (
        "RecurrentPPO",
        [spaces.Box(-1, 1, (2,)), DICT],
        {"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}, "batch_size": 10},
    ),
    "actor lstm": ("RecurrentPPO", [spaces.Discrete(3)], {"policy_kwargs": {"enable_critic_lstm": False}}),
}


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
@pytest.mark.parametrize(
    ("case", "compile"),
    [*((case, False) for case in CASES), *((case, True) for case in ("box", "factors", "masks", "lstm"))],
)
def test_a_seed_gives_the_weights_logs_and_actions_of_the_stock_class(case, compile):
    name, env_arguments, settings = CASES[case]
    stock = make_model(STOCK[name], env_arguments, **settings).learn(48)
    model = make_model(getattr(sb3_lab, name), env_arguments, compile=compile, **settings).learn(48)
    np.testing.assert_allclose(weights(model), weights(stock), atol=2e-5)
    assert dict(model.logger.name_to_value) == pytest.approx(dict(stock.logger.name_to_value), abs=1e-4)
    assert is_compiled(model) == compile
    (actions, state), (expected, expected_state) = (
        agent.predict(stock._last_obs, deterministic=True) for agent in (model, stock)
    )
    np.testing.assert_allclose(actions, expected, atol=1e-4, strict=True)
    np.testing.assert_allclose(state or 0, expected_state or 0, atol=1e-4)


@pytest.mark.parametrize("name", STOCK)
def test_a_policy_with_a_hook_runs_its_own_methods(name):
    models, arguments = [], [spaces.Discrete(3), VECTOR, [3] if name == "MaskablePPO" else None]
    for cls in (STOCK[name], getattr(sb3_lab, name)):
        model = make_model(cls, arguments)
        model.policy.register_forward_hook(lambda _, inputs, outputs: (outputs[0], outputs[1] + 1, *outputs[2:]))
        models.append(model.learn(48))
    np.testing.assert_allclose(*map(weights, models), atol=2e-5)


def change_setting(model, rng):
    name, value = rng.choice(
        [("ent_coef", 0.3), ("vf_coef", 2), ("target_kl", 1e-4), ("batch_size", 8), ("n_epochs", 1)]
    )
    setattr(model, name, value)
    model.max_grad_norm, model.normalize_advantage = rng.random(), rng.random() < 0.5
    clip_range = rng.random() / 10
    model.clip_range = model.clip_range_vf = lambda _: clip_range


@pytest.mark.parametrize(
    ("name", "compile", "seed"), [*((name, False, seed) for name in STOCK for seed in range(2)), ("PPO", True, 2)]
)
def test_random_changes_give_the_weights_of_the_stock_class(name, compile, seed, monkeypatch):
    monkeypatch.setattr(engine, "FREE_REBUILDS", 1000)
    monkeypatch.setattr(live, "network", lambda model: model.policy)
    monkeypatch.setattr(live, "holder", lambda model: model.policy)
    excluded = (live.replace_target_data, live.change_number)
    changes = [change for change in live.CHANGES if change not in excluded] + [change_setting] * 5
    arguments, layers = (
        [spaces.Discrete(3), VECTOR, [3] if name == "MaskablePPO" else None],
        {"activation_fn": nn.LeakyReLU},
    )
    stock = make_model(STOCK[name], arguments, layers).learn(24)
    model = make_model(getattr(sb3_lab, name), arguments, layers, compile=compile).learn(24)
    for index, change in enumerate(random.Random(seed).choices(changes, k=4 if compile else 8)):
        for agent in (stock, model):
            change(agent, random.Random(index))
            np.random.seed(index)
            agent.train()
        np.testing.assert_allclose(weights(model), weights(stock), atol=1e-4, err_msg=change.__name__)


def test_a_callback_finds_sb3s_local_variables():
    class Recorder(BaseCallback):
        def _on_step(self):
            names = ("actions", "clipped_actions", "values", "log_probs", "obs_tensor", "new_obs", "dones", "n_steps")
            self.step = {name: copy.deepcopy(self.locals[name]) for name in names}
            self.locals["rewards"] *= -1
            return True

    stock, recorder = Recorder(), Recorder()
    models = [
        make_model(cls, [spaces.Box(-1, 1, (2,))]).learn(24, callback)
        for cls, callback in [(sb3.PPO, stock), (sb3_lab.PPO, recorder)]
    ]
    torch.testing.assert_close(recorder.step, stock.step)
    np.testing.assert_allclose(*map(weights, models), atol=2e-5)


@pytest.mark.parametrize("change", ["replace_data", "transpose_weight", "add_hook", "replace_layer"])
def test_change_made_by_the_environment_applies_from_the_next_step(change):
    def apply_change(layers):
        if change in ("replace_data", "transpose_weight"):
            layers[2].weight.data = 3 * layers[2].weight.data if change == "replace_data" else layers[2].weight.data.T
        elif change == "add_hook":
            layers.register_forward_hook(lambda _, inputs, outputs: -outputs)
        else:
            layers[1] = nn.ReLU()

    def collect_values(cls, **settings):
        def transform_reward(reward):
            layers = model.policy.mlp_extractor.value_net
            if model.num_timesteps == 3 and change == "add_hook":
                layers._forward_hooks = OrderedDict()  # the usual way to remove all hooks
            elif model.num_timesteps == 5:
                apply_change(layers)
            return reward

        env = gym.wrappers.TransformReward(Noise(spaces.Discrete(3)), transform_reward)
        model = cls("MlpPolicy", env, n_steps=12, batch_size=12, seed=0, **settings)
        return model.learn(12).rollout_buffer.values

    np.testing.assert_allclose(collect_values(sb3_lab.PPO, compile=True), collect_values(sb3.PPO), atol=1e-5)


def test_environment_may_keep_the_actions_that_it_receives():
    actions = []
    env = gym.wrappers.TransformAction(
        Noise(spaces.MultiDiscrete([5, 5])), lambda action: actions.append(action) or action, None
    )
    model = sb3_lab.PPO("MlpPolicy", env, n_steps=8, batch_size=8, seed=0, compile=False).learn(8)
    np.testing.assert_array_equal(actions, model.rollout_buffer.actions)


def test_packed_sequences_have_the_outputs_and_gradients_of_torchs_lstm():
    torch.manual_seed(0)
    layer, features = nn.LSTM(3, 10, num_layers=2), 3 * torch.randn(23, 3)
    states, starts = (torch.randn(23, 2, 10), torch.randn(23, 2, 10)), torch.zeros(23, dtype=torch.bool)
    starts[bounds := [0, 1, 9, 12, 20]] = True
    parts = [
        layer(features[start:end], (states[0][start], states[1][start]))[0]
        for start, end in zip(bounds, [*bounds[1:], 23], strict=True)
    ]
    results = [
        (outputs, *torch.autograd.grad(outputs.sin().sum(), [*layer.parameters()]))
        for outputs in (lstm.run_sequences(layer, features, states, starts), torch.cat(parts))
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("cls", [sb3_lab.MaskablePPO, sb3_lab.RecurrentPPO])
def test_masks_combine_with_hybrid_actions_and_memory(cls, tmp_path):
    model = make_model(cls, [HYBRID, VECTOR, [3]], compile=True).learn(48)
    model.save(tmp_path / "model")
    for agent in (model, sb3_lab.load(tmp_path / "model")):
        for gear in range(3):
            action, _ = agent.predict(np.zeros(3, np.float32), action_masks=np.arange(3) == gear)
            assert action["gear"] == gear and HYBRID.contains(action)


class MaskedRecall(gym.Env):
    """The first observation holds a cue, and the fourth action is rewarded if its parity equals the cue.

    A random half of the actions is masked, with one of each parity left. A policy without memory averages 0.5.
    """

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count, self.legal_half = self.np_random.integers(2), 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1]), {}

    def action_masks(self):
        return np.arange(4) // 2 == self.legal_half

    def step(self, action):
        assert self.action_masks()[action]
        self.step_count, self.legal_half = self.step_count + 1, self.np_random.integers(2)
        terminated = self.step_count == 4
        return np.float32([0]), float(terminated and action % 2 == self.cue), terminated, False, {}


def test_recurrent_ppo_learns_a_masked_task_that_needs_memory():
    layers = {"net_arch": [], "lstm_hidden_size": 8}
    settings = {"n_steps": 16, "batch_size": 128, "n_epochs": 4, "lstm_timescale": 4, "compile": False, "seed": 0}
    model = sb3_lab.RecurrentPPO("MlpLstmPolicy", make_vec_env(MaskedRecall, 8), 0.02, policy_kwargs=layers, **settings)
    mean_return, _ = sb3_lab.evaluate_policy(model.learn(2_048), make_vec_env(MaskedRecall, 8, seed=1), 64)
    assert mean_return == 1


def test_hybrid_log_probabilities_and_entropy_are_those_of_torchs_distributions():
    policy = make_model(sb3_lab.PPO, [HYBRID], {"log_std_init": -0.5, "ortho_init": False}).policy
    observations, actions = torch.randn(3, 3), torch.tensor([[0, 0.3], [2, -0.1], [1, 0.9]])
    logits, means = policy.action_net(policy.mlp_extractor.forward_actor(observations)).split(3, dim=1)
    gear = torch.distributions.Categorical(logits=logits)
    throttle = torch.distributions.Normal(means[range(3), actions[:, 0].long()], np.exp(-0.5))
    _, log_probs, entropies = policy.evaluate_actions(observations, actions)
    torch.testing.assert_close(log_probs, gear.log_prob(actions[:, 0]) + throttle.log_prob(actions[:, 1]))
    torch.testing.assert_close(entropies, gear.entropy() + throttle.entropy())


@pytest.mark.parametrize(
    ("step_count", "gae_lambda", "learning_rate"), [(10_000, 0.9, "lin_0.0015"), (9_000_000, 0.97, "lin_0.0005")]
)
def test_default_gae_lambda_and_learning_rate_follow_the_run_length(step_count, gae_lambda, learning_rate):
    config = sb3_lab.preset("ppo", "MountainCar-v0", params={"n_timesteps": step_count})
    assert (config.gae_lambda, config.learning_rate) == (gae_lambda, learning_rate)


def test_an_overridden_loss_is_compiled():
    class Unclipped(sb3_lab.PPO):
        compilable = True

        def policy_loss(self, batch, log_probs):
            return -((log_probs - batch.old_log_prob).exp() * batch.advantages).mean()

    model = make_model(Unclipped, [spaces.Discrete(3)], clip_range=1e-4, compile=True).learn(48)
    stock = make_model(sb3.PPO, [spaces.Discrete(3)], clip_range=1e9).learn(48)
    np.testing.assert_allclose(weights(model), weights(stock), atol=2e-5)
    assert is_compiled(model)


def test_a_non_finite_reward_stops_training_before_the_update():
    model = sb3_lab.PPO(
        "MlpPolicy", gym.wrappers.TransformReward(Noise(spaces.Discrete(2)), lambda _: np.inf), n_steps=64
    )
    before = weights(model)
    with pytest.raises(DivergenceError, match=r"non-finite reward at step 1\."):
        model.learn(64)
    np.testing.assert_array_equal(weights(model), before)


def test_masks_are_required_where_the_agent_depends_on_them():
    with pytest.raises(UserError, match="does not support action masking"):
        make_model(sb3_lab.MaskablePPO, [spaces.Discrete(3)]).learn(24)
    with pytest.raises(UserError, match="Pass action_masks="):
        make_model(sb3_lab.RecurrentPPO, [spaces.Discrete(3), VECTOR, [3]]).learn(24).predict(np.zeros(3))


@pytest.mark.parametrize("cls", [sb3_lab.MaskablePPO, sb3_lab.RecurrentPPO])
def test_a_masked_hybrid_agent_exports_a_graph_that_obeys_its_mask(cls, tmp_path):
    model = make_model(cls, [HYBRID, VECTOR, [3]], compile=False).learn(24)
    sb3_lab.export_agent(model, tmp_path / "agent.pt2")
    state = [torch.zeros(3, 12)] if cls is sb3_lab.RecurrentPPO else []
    outputs = torch.export.load(tmp_path / "agent.pt2").module()(
        torch.zeros(3, 3), torch.eye(3, dtype=torch.bool), *state
    )
    assert (outputs[0] if state else outputs)[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_a_compiled_run_resumes_to_the_same_weights(policy):
    def build_model():
        layers = {"net_arch": [8], **({"lstm_hidden_size": 6} if "Lstm" in policy else {})}
        settings = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "normalize_observations": True, "compile": True}
        return sb3_lab.PPO(policy, sb3_lab.make_vec_env("CartPole-v1", 2, 0), policy_kwargs=layers, seed=0, **settings)

    class Checkpoint(BaseCallback):
        def _on_rollout_start(self):
            if self.model.num_timesteps == 32:
                self.state = copy.deepcopy(self.model.get_state())

        def _on_step(self):
            return True

    unbroken, resumed = build_model().learn(96, checkpoint := Checkpoint()), build_model()
    assert resumed.set_state(checkpoint.state)
    np.testing.assert_array_equal(weights(resumed.learn(64, reset_num_timesteps=False)), weights(unbroken))
