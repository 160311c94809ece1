"""``max_cost``: the multiplier, the stored costs, and what a run keeps."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

import sb3_lab
from sb3_lab.common.collection.costs import CostController
from sb3_lab.common.replay.relabeling import RelabelingBuffer
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations
from sb3_lab.runs.reporting.verdict import diagnose
from sb3_lab.studies.tuning.objectives import Objective

BOX = spaces.Box(0, 1, (1,), np.float32)
OFF_POLICY = {"buffer_size": 200, "learning_starts": 8, "batch_size": 8, "train_freq": 8}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}


class Throttle(gym.Env):
    """Two steps, each with a reward of ``sqrt(action)`` and a cost of ``action``."""

    observation_space = BOX

    def __init__(self, is_discrete=False):
        self.action_space = spaces.Discrete(2) if is_discrete else BOX

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def get_state(self):
        return self.step_count

    def set_state(self, state):
        self.step_count = state

    def step(self, action):
        self.step_count += 1
        level = float(np.ravel(action)[0])
        return np.float32([self.step_count / 2]), level**0.5, self.step_count == 2, False, {"cost": level}


@pytest.mark.parametrize(("reward_unit", "cost_unit"), [(1, 1), (1e4, 1e-3), (1e-4, 1e3)])
def test_multiplier_converges_in_any_units(reward_unit, cost_unit):
    """The policy maximizes ``sqrt(a) - multiplier * a`` at once, so ``a = 1 / (2 * multiplier) ** 2``."""
    controller, rng = CostController({}, 4, 4), np.random.default_rng(0)
    for step in range(2_000):
        level = 1 / max(2 * controller.multiplier * cost_unit / reward_unit, 1) ** 2
        levels = np.where(controller.is_deterministic, level, rng.random(4))
        infos = [{"cost": cost} for cost in levels * cost_unit]
        controller.record_step(levels**0.5 * reward_unit, np.full(4, step % 10 == 9), infos, warming_up=False)
        controller.update_multiplier(2 * cost_unit, 8_000)
    assert 10 * level == pytest.approx(2, rel=0.05)


def test_zero_limit_raises_the_multiplier_until_the_cost_ends():
    controller = CostController({}, 1, 1)
    for _ in range(2_000):
        cost = float(controller.multiplier < 5)
        controller.record_step(np.ones(1), np.ones(1, bool), [{"cost": cost}], warming_up=False)
        controller.update_multiplier(0, 2_000)
    assert 5 <= controller.multiplier < 50


def test_two_overshoots_do_not_wind_up_the_multiplier_of_a_short_run():
    """Of 30 measured episodes, the 5th and 6th cost 75 times the limit, and the others nothing."""
    controller, multipliers = CostController({}, 1, 4), []
    for step in range(3_000):
        infos = [{"cost": 3.0 * (400 <= step < 600)}]
        controller.record_step(np.ones(1), np.full(1, step % 25 == 24), infos, warming_up=False)
        controller.update_multiplier(1, 3_000)
        multipliers.append(controller.relative_multiplier)
    assert max(multipliers) < 2 and multipliers[2_000] == 0


def test_samples_subtract_the_current_multiplier_times_the_n_step_cost():
    def make_buffer(size):
        return RelabelingBuffer(size, BOX, BOX, n_envs=2, n_steps=3, gamma=0.5, stores_costs=True, seed=0)

    buffer = make_buffer(12)
    for step in range(9):  # it holds steps 3 to 8, and step 5 ends an episode
        observations, infos = np.float32([[step], [step + 100]]), [{"cost": step}, {"cost": step + 100}]
        buffer.add(observations, observations + 1, observations, np.ones(2), np.full(2, step == 5), infos)
    larger = make_buffer(20)
    larger.set_state(buffer.get_state())
    for sampled, multiplier in ((buffer, 2.0), (buffer, 0.25), (larger, 3.0), (copy.deepcopy(buffer), 1.0)):
        sampled.cost_multiplier = multiplier
        samples = sampled.sample(64)
        for first, reward in zip(samples.observations.ravel().tolist(), samples.rewards.ravel().tolist(), strict=True):
            offsets = range(3 - int(first) % 100 % 3)
            assert reward == pytest.approx(sum(0.5**offset * (1 - multiplier * (first + offset)) for offset in offsets))


def build_agent(name, **settings):
    env = make_vec_env(Throttle, 2, env_kwargs={"is_discrete": name == "DQN"})
    policy = "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy"
    settings = (ON_POLICY if "PPO" in name else OFF_POLICY) | {"max_cost": 0.5, "compile": False, "seed": 0} | settings
    return getattr(sb3_lab, name)(policy, env, policy_kwargs={"net_arch": [8]}, **settings)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN", "PPO", "RecurrentPPO"])
def test_measured_cost_is_that_of_the_deterministic_policy(name):
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    exploration = {"DQN": {"exploration_final_eps": 1.0}, "TD3": {"action_noise": noise}}.get(name, {})
    agent = build_agent(name, learning_rate=0.0, **exploration).learn(96)
    first, state = agent.predict(np.float32([0]), deterministic=True)
    second, _ = agent.predict(np.float32([0.5]), state, deterministic=True)
    assert agent._cost_state["measured_count"] >= 4
    assert agent._cost_state["mean_cost"] == pytest.approx((first + second).item(), abs=1e-5)


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_resume_is_exact_and_load_keeps_the_multiplier(name, tmp_path):
    original = build_agent(name).learn(64)
    state = copy.deepcopy(original.get_state())
    original.learn(64, reset_num_timesteps=False)
    resumed = build_agent(name)
    assert resumed.set_state(state)
    resumed.learn(64, reset_num_timesteps=False)
    torch.testing.assert_close(resumed.policy.state_dict(), original.policy.state_dict(), rtol=0, atol=0)
    resumed.save(tmp_path / "model.zip")
    loaded = type(resumed).load(tmp_path / "model.zip", Throttle())
    np.testing.assert_equal(loaded._cost_state, original._cost_state)
    assert loaded.learn(32)._cost_state["step_count"] == 160


def test_run_ends_with_the_best_weights_within_the_limit(tmp_path):
    """A callback moves the action's mean from 0.1 to 0.2, and then over the limit."""

    def set_action(variables, _):
        agent = variables["self"]
        with torch.no_grad():
            agent.policy.action_net.weight.zero_()
            agent.policy.action_net.bias.fill_([0.1, 0.2, 0.9][(agent.num_timesteps - 1) // 16])
        return True

    settings = ON_POLICY | {"n_envs": 1, "n_timesteps": 48, "eval_freq": 16, "eval_episodes": 2, "compile": False}
    config = sb3_lab.preset("ppo", Throttle, params=settings | {"learning_rate": 1e-12, "normalize_actions": False})
    outcome = sb3_lab.train_run(config, max_cost=0.5, callback=set_action, log_folder=tmp_path)
    assert outcome.restored_from == 32
    assert "is within the limit of 0.5" in repr(outcome)
    stored = read_evaluations(outcome.folder / "evaluations.npz")
    assert [(row.mean_cost, row.max_cost) for row in stored] == [(pytest.approx(cost), 0.5) for cost in (0.2, 0.4, 0.4)]
    for name in ("final_model.zip", "best_model.zip"):
        assert sb3_lab.load(outcome.folder / name).predict(np.float32([0]), deterministic=True)[0] == pytest.approx(0.2)


def test_only_evaluations_within_the_limit_rank_first_and_score_a_trial():
    within, above, far_above = (
        Evaluation(np.array([value]), np.ones(1), costs=np.array([value]), max_cost=1.0) for value in (1.0, 2.0, 3.0)
    )
    assert within.rank_key > above.rank_key > far_above.rank_key
    assert [Objective()._get_value(evaluation) for evaluation in (within, above)] == [1.0, None]


def test_a_baseline_above_the_limit_does_not_beat_an_agent_within_it():
    agent, baseline = (
        Evaluation(np.full(5, value), np.ones(5), costs=np.full(5, value), max_cost=1.0) for value in (1.0, 2.0)
    )
    verdict = diagnose(None, None, [agent], baseline, baseline, np.zeros(0))
    assert verdict.learned and not verdict.findings
    assert "Random play exceeds max_cost, and the agent does not." in verdict.lines()


def test_unsupported_combinations_are_refused(tmp_path):
    config = sb3_lab.preset("dqn", "CartPole-v1", params={"max_cost": 1, "n_envs": 1, "compile": False})
    with pytest.raises(UserError, match=r"info\['cost'\]"):
        sb3_lab.train_run(config, log_folder=tmp_path)
    assert not list(tmp_path.rglob("config.yml"))
    with pytest.raises(UserError, match="a2c cannot hold max_cost=1"):
        sb3_lab.preset("a2c", "CartPole-v1", params={"max_cost": 1})
    with pytest.raises(UserError, match=r"max_cost must be .* not -1"):
        build_agent("SAC", max_cost=-1)
    build_agent("SAC", max_cost=None).learn(2).save_replay_buffer(tmp_path / "buffer.zip")
    with pytest.raises(UserError, match="saved without max_cost"):
        build_agent("SAC").load_replay_buffer(tmp_path / "buffer.zip")
