"""The history window: its samples, its state in ``predict``, and the choice of its length."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import sb3_lab
from sb3_lab import DQN, SAC, TD3, UserError
from sb3_lab.common.history.selection import Trajectories, estimate_memory
from sb3_lab.common.history.window import HISTORY_KEY, HistoryWindow
from sb3_lab.common.replay.buffer import ReplayBuffer


def get_settings(**changes):
    """A new dict for each agent, since SB3 writes into ``policy_kwargs``."""
    return {
        "policy_kwargs": {"net_arch": [16]},
        "batch_size": 16,
        "compile": False,
        "seed": 0,
        "device": "cpu",
    } | changes


class Mass(gym.Env):
    """A point mass under a force, which acts after ``delay`` steps. The observation may omit the velocity."""

    action_space = spaces.Box(-2.0, 2.0, (1,))

    def __init__(self, size=1, delay=0):
        self.observation_space, self.delay = spaces.Box(-np.inf, np.inf, (size,)), delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.forces = self.np_random.uniform(-1, 1, 2), [0.0] * self.delay
        return self.get_observation(), {}

    def get_observation(self):
        return np.float32(self.state[: self.observation_space.shape[0]])

    def step(self, action):
        *self.forces, force = float(action[0]), *self.forces
        self.state[1] += 0.1 * force
        self.state[0] += 0.2 * self.state[1]
        return self.get_observation(), -abs(self.state[0]), False, False, {}


class Cue(gym.Env):
    """The first observation is 1 or 2, and the others are 0. From step ``delay`` on, the matching action earns 1."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, delay=4, length=5):
        self.delay, self.length = delay, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = int(self.np_random.integers(2)), 0
        return self.cue + 1, {}

    def step(self, action):
        self.step_count += 1
        return 0, float(self.step_count > self.delay and action == self.cue), self.step_count == self.length, False, {}

    def get_state(self):
        return {"cue": self.cue, "step_count": self.step_count}

    def set_state(self, state):
        vars(self).update(state)


class DisturbedMass(Mass):
    """A hidden force is constant within an episode, and the sensors or the velocity may be noisy."""

    def __init__(self, max_load=0.0, sensor_noise=0.0, process_noise=0.0):
        super().__init__(size=2)
        self.max_load, self.sensor_noise, self.process_noise = max_load, sensor_noise, process_noise

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.load = self.np_random.uniform(-self.max_load, self.max_load)
        return result

    def get_observation(self):
        return np.float32(self.state + self.np_random.normal(0, self.sensor_noise, 2))

    def step(self, action):
        return super().step(action + self.load + self.np_random.normal(0, self.process_noise))


def make_mass(size=1, delay=0):
    return gym.wrappers.TimeLimit(Mass(size, delay), 20)


def record_random_play(env, step_count=1500):
    encoder, rows, age = HistoryWindow(env.observation_space, env.action_space, 1), [], 0
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(step_count):
        action = env.action_space.sample()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation, age))
        observation, age = (env.reset()[0], 0) if terminated or truncated else (next_observation, age + 1)
    observations, actions, rewards, next_observations, ages = map(np.array, zip(*rows, strict=True))
    encode = encoder.encode_observations
    return Trajectories(encode(observations), encoder.encode_actions(actions), rewards, encode(next_observations), ages)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


def test_inputs_are_differences_of_continuous_values_and_past_categories():
    space = spaces.Dict(position=spaces.Box(-9, 9, (1,)), switch=spaces.Discrete(2, start=1))
    window = HistoryWindow(space, spaces.Discrete(2), 3)
    first, second, third = (
        {"position": np.float32([[x]]), "switch": np.array([s])} for x, s in [(1, 1), (3, 2), (7, 2)]
    )
    state = window.push_step(window.push_step(window.make_state(1), first, np.array([0])), second, np.array([1]))
    steps = window.compute_inputs(third, state)[HISTORY_KEY].reshape(3, 6)
    assert steps.tolist() == [[-4, 0, 1, 0, 1, 1], [-2, 1, 0, 1, 0, 1], [0] * 6]


@pytest.mark.parametrize("row_count", [15, 33], ids=["filling", "wrapped"])
@pytest.mark.parametrize("options", [{}, {"n_steps": 3, "prioritized": True}], ids=["plain", "n-step"])
def test_sampled_windows_equal_those_of_a_list_of_episodes(row_count, options):
    space, length, rng = spaces.Box(-np.inf, np.inf, (1,)), 4, np.random.default_rng(0)
    buffer = ReplayBuffer(40, space, space, n_envs=2, seed=0, **options)
    buffer.history_window = HistoryWindow(space, space, length)
    values, actions = rng.normal(size=(2, row_count + 1, 2, 1)).astype(np.float32)
    dones = rng.random((row_count, 2)) < 0.2
    for row in range(row_count):
        buffer.add(values[row], values[row + 1], actions[row], np.zeros(2), dones[row], [{}, {}])

    def get_expected_inputs(row, env_index, first_row):
        while first_row > max(row_count - 20, 0) and not dones[first_row - 1, env_index]:
            first_row -= 1
        inputs = [values[row, env_index, 0]]
        for past in range(row - 1, row - 1 - length, -1):
            step = [values[past, env_index, 0] - values[past + 1, env_index, 0], actions[past, env_index, 0], 1]
            inputs += step if past >= first_row else [0, 0, 0]
        return inputs

    samples = buffer.sample(200)
    for index, slot in enumerate(samples.indices):
        row, env_index = divmod(slot, 2)
        row = last = row + 20 * (row + 20 < row_count)
        while last < min(row + buffer.n_steps, row_count) - 1 and not dones[last, env_index]:
            last += 1
        assert samples.observations[index].tolist() == get_expected_inputs(row, env_index, row)
        assert samples.next_observations[index].tolist() == get_expected_inputs(last + 1, env_index, row)


def test_sampled_windows_of_a_dict_equal_those_of_predict():
    space = spaces.Dict(position=spaces.Box(-9, 9, (2,), np.float64), switch=spaces.MultiDiscrete([2, 3]), seed=0)
    action_space = spaces.Discrete(3, start=-1, seed=0)
    buffer = ReplayBuffer(9, space, action_space, seed=0)
    buffer.history_window = window = HistoryWindow(space, action_space, 3)
    observations = [{key: values[None] for key, values in space.sample().items()} for _ in range(7)]
    state, expected = window.make_state(1), []
    for observation, next_observation in itertools.pairwise(observations):
        buffer.add(observation, next_observation, action := np.array([action_space.sample()]), [0], [False], [{}])
        expected.append(window.compute_inputs(observation, state)[HISTORY_KEY][0])
        state = window.push_step(state, observation, action)
    samples = buffer.sample(30)
    np.testing.assert_array_equal(samples.observations[HISTORY_KEY], np.array(expected)[samples.indices])


@pytest.mark.parametrize(
    ("env", "expected_steps"),
    [(make_mass(2), 0), (gym.make("Acrobot-v1"), 0), (make_mass(1), 2), (make_mass(2, delay=6), 6), (Cue(), 4)],
    ids=["markov", "nonlinear", "velocity", "delay", "cue"],
)
def test_estimate_finds_the_required_steps(env, expected_steps):
    assert estimate_memory(record_random_play(env)).required_steps == expected_steps


@pytest.mark.parametrize(
    ("settings", "expected_steps"), [({"max_load": 0.4}, 4), ({"sensor_noise": 0.3}, 8), ({"process_noise": 1.0}, 0)]
)
def test_estimate_tells_disturbances_and_sensor_noise_from_process_noise(settings, expected_steps):
    env = gym.wrappers.TimeLimit(DisturbedMass(**settings), 20)
    assert estimate_memory(record_random_play(env, 3000)).required_steps == expected_steps


def test_dqn_recalls_a_cue_through_the_state_of_predict(tmp_path):
    settings = {"learning_rate": 1e-2, "train_freq": 2, "target_update_interval": 50, "learning_starts": 300}
    DQN("MlpPolicy", Cue(2, 3), history_length=2, **settings, **get_settings()).learn(700).save(tmp_path / "agent")
    agent = sb3_lab.load(tmp_path / "agent")
    assert sb3_lab.evaluate_policy(agent, sb3_lab.make_vec_env(lambda: Cue(2, 3), 3), 12)[0] == 1


def test_predict_refuses_a_loop_without_state():
    agent, observation = TD3("MlpPolicy", make_mass(), history_length=2, **get_settings()), np.float32([0.5])
    action, state = agent.predict(observation)
    np.testing.assert_allclose(state[0], [[[0.5, action[0] / 2, 1], [0, 0, 0]]], atol=1e-6)
    assert agent.predict(observation, state)[0] != action
    assert agent.predict(observation, state, episode_start=True)[0] == action
    agent.predict(observation)
    with pytest.raises(UserError, match=r"action, state = agent.predict\(observation, state"):
        agent.predict(observation)
    with pytest.raises(UserError, match="state=None"):
        agent.predict(observation, episode_start=np.array([False]))
    with pytest.raises(UserError, match=r"shape \(2, 2, 3\)"):
        agent.predict(np.zeros((2, 1)), state)


@pytest.mark.parametrize("size", [1, 2], ids=["position", "markov"])
def test_auto_gives_the_weights_of_the_length_that_it_selects(size):
    settings = {"learning_starts": 600, "normalize_observations": True, **get_settings()}
    selected = SAC("MlpPolicy", make_mass(size), history_length="auto", **settings).learn(610)
    fixed = SAC("MlpPolicy", make_mass(size), history_length=selected.history_length, **settings).learn(610)
    assert (selected.history_length > 0) == (size == 1)
    assert_same_weights(selected, fixed)


def test_auto_keeps_weights_that_the_user_has_set():
    agent = TD3("MlpPolicy", make_mass(), history_length="auto", learning_starts=600, **get_settings())
    torch.nn.init.zeros_(agent.actor.mu[0].weight)
    assert agent.learn(600).history_length == 0


def test_warm_start_takes_the_saved_length(tmp_path):
    source = TD3("MlpPolicy", make_mass(), history_length=2, **get_settings(seed=1))
    source.save(tmp_path / "agent")
    agent = TD3("MlpPolicy", make_mass(), history_length="auto", **get_settings())
    agent.warm_start(tmp_path / "agent.zip")
    assert_same_weights(agent, source)
    with pytest.raises(UserError, match="history_length=2"):
        TD3("MlpPolicy", make_mass(), **get_settings()).warm_start(tmp_path / "agent.zip")


@pytest.mark.parametrize("length", [-1, 1.5, "long", 1000])
def test_invalid_length_is_refused(length):
    with pytest.raises(UserError, match=f"history_length must be .* not {length!r}"):
        DQN("MlpPolicy", Cue(), history_length=length)


@pytest.mark.parametrize(("algorithm", "make_env"), [(SAC, make_mass), (DQN, Cue)])
def test_export_carries_the_window(algorithm, make_env, tmp_path):
    agent, env = algorithm("MlpPolicy", make_env(), history_length=2, **get_settings()).learn(50), make_env()
    policy = torch.export.load(sb3_lab.export_agent(agent, tmp_path / "policy.pt2", verbose=0)).module()
    observation, state = env.reset(seed=0)[0], None
    exported_state = torch.zeros(1, 2 * agent.history_window.step_size)
    for _ in range(4):
        action, state = agent.predict(observation, state, deterministic=True)
        exported_action, exported_state = policy(torch.as_tensor(observation)[None], exported_state)
        np.testing.assert_allclose(exported_action[0], action, atol=1e-5)
        np.testing.assert_allclose(exported_state[0], state[0].ravel(), atol=1e-5)
        observation = env.step(action)[0]
    with pytest.raises(UserError, match="history_length=2"):
        sb3_lab.export_agent(agent, tmp_path / "stock.zip")
