"""Outliers must not change the statistics, rare events must, and a large offset must not cost precision."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_lab
from sb3_lab import stock
from sb3_lab.common.normalization.observations import make_normalizer
from sb3_lab.common.normalization.returns import ReturnStatistics
from sb3_lab.common.normalization.rewards import RewardNormalizer

OUTLIERS = [
    {0: 1e6},
    {1: -1e30},
    {999: 1e4},
    {0: 1e30, 50: -1e6, 51: 1e9, 400: -1e4, 700: 3e12},
    dict.fromkeys(range(300, 316), -1e4),
]


def corrupt(values, outliers):
    corrupted = values.copy()
    corrupted[list(outliers)] = list(outliers.values())
    return corrupted


def fit_normalizer(values, batch_size=1):
    normalizer = make_normalizer(spaces.Box(0, 4e9, (1,), values.dtype), True)
    for batch in values.reshape(-1, batch_size, 1):
        normalizer.update(batch)
    return normalizer


def normalize(normalizer, values):
    return normalizer(torch.from_numpy(values[:, None])).numpy().ravel()


def standardize(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("batch_size", [1, 1000])
@pytest.mark.parametrize("outliers", OUTLIERS)
def test_observation_outliers_are_ignored(outliers, batch_size):
    values = np.random.default_rng(0).uniform(3, 5, 1000).astype(np.float32)
    normalizer = fit_normalizer(corrupt(values, outliers), batch_size)
    np.testing.assert_allclose(normalize(normalizer, values), standardize(values), atol=0.3)


def test_rare_flag_survives_an_outlier():
    flags = np.float32(np.arange(2000) % 200 == 7)
    unset, is_set = normalize(fit_normalizer(corrupt(flags, {3: 1e6})), np.float32([0, 1]))
    assert 1 <= is_set - unset <= 3


@pytest.mark.parametrize("name", ["sparse", "growing", "shifted", "heavy-tailed"])
def test_ordinary_observations_keep_their_exact_moments(name):
    rng, steps = np.random.default_rng(0), np.arange(4000)
    factors = {"sparse": steps % 200 == 7, "growing": 1.005**steps, "shifted": np.where(steps < 3600, 1, 1e4)}
    values = np.float32(rng.standard_t(3, 4000) * factors.get(name, 1))
    [part] = fit_normalizer(values).parts
    np.testing.assert_allclose([part.center.item(), 1 / part.scale.item()], [values.mean(), values.std()], rtol=1e-4)


@pytest.mark.parametrize("outliers", [{}, {0: 0, 500: 1e18}])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1.7e12), (np.int64, -(10**14)), (np.uint32, 4 * 10**9)])
def test_large_offset_is_subtracted_before_rounding(dtype, offset, outliers):
    signal = np.random.default_rng(0).integers(50, size=1000)
    values = (signal + offset).astype(dtype)
    normalizer = fit_normalizer(corrupt(values, {0: 0} if outliers and dtype is np.uint32 else outliers))
    np.testing.assert_allclose(normalize(normalizer, values), standardize(signal), atol=0.3 if outliers else 0.05)
    restored = fit_normalizer(values[:1])
    restored.load_state_dict(normalizer.state_dict())
    assert np.array_equal(normalize(restored, values), normalize(normalizer, values))


def test_table_of_an_older_file_keeps_its_moments():
    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    state, restored = fit_normalizer(values).state_dict(), fit_normalizer(values[:1])
    restored.load_state_dict(state | {"parts.0._extra_state": state["parts.0._extra_state"][:8]})
    restored.update(values[:20, None] * 1e-3)
    restored.update(np.float32([[1e9]]))
    np.testing.assert_allclose(normalize(restored, values), standardize(values), atol=0.1)


class Clock(gym.Env):
    """A Unix time whose fractional part is the signal."""

    observation_space = spaces.Dict(time=spaces.Box(0, np.inf, (1,), np.float64))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"time": 1.7e9 + self.np_random.random(1)}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(stock.PPO, {"n_steps": 64, "n_epochs": 1}), (sb3_lab.SAC, {"learning_starts": 60, "buffer_size": 99})],
)
def test_predict_resolves_an_offset_input_after_saving(algorithm, settings, tmp_path):
    agent = algorithm("MultiInputPolicy", Clock(), seed=0, normalize_observations=True, **settings).learn(64)
    agent.save(tmp_path / "agent")
    observations = {"time": 1.7e9 + np.array([[0.1], [0.5], [0.9]])}
    actions = agent.predict(observations, deterministic=True)[0]
    assert len(np.unique(actions)) == 3
    assert np.array_equal(sb3_lab.load(tmp_path / "agent").predict(observations, deterministic=True)[0], actions)


def fit_returns(rewards):
    statistics = ReturnStatistics()
    for step, reward in enumerate(rewards):
        statistics.add(np.array([reward]), np.array([step % 10 == 9]), [{}], gamma=0.9)
    return statistics


@pytest.mark.parametrize("outliers", OUTLIERS)
def test_reward_outliers_count_as_zero(outliers):
    rewards = np.random.default_rng(0).uniform(-1, 2, 1000)
    actual, expected = (fit_returns(corrupt(rewards, values)) for values in (outliers, dict.fromkeys(outliers, 0)))
    assert (actual.reward_scale(), actual.span()) == (expected.reward_scale(), expected.span())
    assert actual.count_outliers() == len(outliers)


def test_sparse_goal_and_recurring_penalty_set_the_scale():
    assert fit_returns(corrupt(np.zeros(1000), {500: 200})).reward_scale() == pytest.approx(5 / 200)
    crashes = dict.fromkeys(range(9, 1000, 50), -100)
    assert fit_returns(corrupt(np.full(1000, 0.1), crashes)).span()[0] == 1.25 * -100


def test_single_track_state_resumes():
    statistics = ReturnStatistics({"running": [[4.0]] * 3, "totals": [1, 4, 0, 0, 4]})
    statistics.add(np.array([-6.0]), np.array([True]), [{}], gamma=0.5)
    assert (statistics.reward_scale(), statistics.span()) == (1 / 4, (1.25 * -6, 1.25 * 4))


def collect_rewards(wrapper_class, rewards):
    remaining = iter(rewards)
    env = gym.wrappers.TransformReward(Clock(), lambda _: next(remaining))
    venv = wrapper_class(DummyVecEnv([lambda: env]))
    venv.reset()
    return np.array([venv.step(np.zeros((1, 1)))[1][0] for _ in rewards])


def test_reward_normalizer_equals_vec_normalize_without_the_outlier():
    rewards = np.random.default_rng(0).normal(size=300)
    expected = collect_rewards(VecNormalize, rewards)
    assert np.array_equal(collect_rewards(RewardNormalizer, rewards), expected)
    actual = collect_rewards(RewardNormalizer, corrupt(rewards, {50: -1e4}))
    assert actual[50] == -10
    np.testing.assert_allclose(actual[100:], expected[100:], rtol=0.05)
