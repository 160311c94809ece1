import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_lab.common.replay import buffer as buffer_module
from sb3_lab.common.replay import frames
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.errors import UserError
from tests.replay.buffers import as_bytes

PIXELS = spaces.Box(0, 255, (4, 80, 80), np.uint8)


class Static(gym.Env):
    """Every frame is new noise; episodes last about ``length`` steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, length=20):
        self.observation_space, self.length = space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.5 / self.length
        return self.observation_space.sample(), 0.0, terminated, truncated, {}


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def sb3_stack(space):
    return VecFrameStack(DummyVecEnv([lambda: Static(space)] * 2), 4)


def gym_stack(space, change=lambda stack: stack):
    def make():
        env = gym.wrappers.FrameStackObservation(Static(space), 4)
        return gym.wrappers.TransformObservation(env, change, env.observation_space)

    return DummyVecEnv([make] * 2)


def record(venv, steps, *stores):
    venv.seed(0)
    obs, actions = venv.reset(), np.zeros(venv.num_envs, int)
    for _ in range(steps):
        new_obs, rewards, dones, infos = venv.step(actions)
        next_obs = {key: part.copy() for key, part in new_obs.items()} if isinstance(obs, dict) else new_obs.copy()
        for env_index in np.flatnonzero(dones):
            last = infos[env_index]["terminal_observation"]
            for target, source in (
                [(next_obs[k], last[k]) for k in last] if isinstance(obs, dict) else [(next_obs, last)]
            ):
                target[env_index] = source
        for store in stores:
            store.add(obs, next_obs, actions, rewards, dones, infos)
        obs = new_obs


def frames_a_transition(buffer):
    return np.count_nonzero(buffer._storage.pool.references) / (buffer.size() * buffer.n_envs)


RNG = np.random.default_rng(0)
STACKS = {
    "channels first": (lambda: sb3_stack(image(1, 6, 6)), 1.15),
    "colour, channels first": (lambda: sb3_stack(image(3, 14, 14)), 1.15),
    "channels last": (lambda: sb3_stack(image(6, 6, 1)), 1.15),
    "transposed": (lambda: VecTransposeImage(sb3_stack(image(6, 6, 1))), 1.15),
    "vectors": (lambda: sb3_stack(spaces.Box(-1, 1, (5,))), 1.15),
    "dict": (lambda: sb3_stack(spaces.Dict(a=image(1, 6, 6), b=spaces.Box(-1, 1, (3,), np.float64))), 1.15),
    "gymnasium": (lambda: gym_stack(spaces.Box(-1, 1, (5,))), 1.15),
    "shuffled": (lambda: gym_stack(image(6, 6), RNG.permutation), 1.15),
    "noise after stacking": (lambda: gym_stack(image(6, 6), lambda s: s ^ RNG.integers(0, 2, s.shape, np.uint8)), 4.5),
}


@pytest.mark.parametrize("name", STACKS)
def test_shared_frames_give_the_same_bytes_as_sb3s_plain_storage(name):
    make, most_frames = STACKS[name]
    venv = make()
    arguments = (200, venv.observation_space, venv.action_space, "cpu", 2)
    plain = (buffers.DictReplayBuffer if name == "dict" else buffers.ReplayBuffer)(*arguments)
    shared = ReplayBuffer(*arguments, frame_stack=4)
    record(venv, 330, plain, shared)
    assert plain.dones.sum() > 3
    for attribute in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts", "pos", "full"):
        assert as_bytes(getattr(shared, attribute)) == as_bytes(getattr(plain, attribute)), attribute
    assert frames_a_transition(shared) <= most_frames


def test_a_pixel_transition_costs_at_most_7_kb_and_memory_is_flat_once_full():
    venv = VecFrameStack(DummyVecEnv([lambda: Static(image(1, 80, 80), length=50)]), 4)
    buffer = ReplayBuffer(1000, PIXELS, venv.action_space, frame_stack=4, prioritized=True, n_steps=3)
    record(venv, 2000, buffer)
    when_full = buffer.nbytes
    record(venv, 2000, buffer)
    assert buffer.nbytes == when_full <= 7000 * 1000


def test_a_buffer_that_cannot_fit_is_refused_with_a_size_that_would(monkeypatch):
    monkeypatch.setattr(buffer_module, "get_available_bytes", lambda: 10**8)
    with pytest.raises(UserError, match=r"needs 6\.8 GB, and 0\.1 GB is free: buffer_size=11000 would fit"):
        ReplayBuffer(10**6, PIXELS, spaces.Discrete(2), frame_stack=4)
    assert ReplayBuffer(11_000, PIXELS, spaces.Discrete(2), frame_stack=4).nbytes < 10**8


def test_an_absurd_size_is_refused_on_the_real_machine():
    with pytest.raises(UserError, match="would fit"):
        ReplayBuffer(10**15, PIXELS, spaces.Discrete(2))


def test_frames_that_never_repeat_stop_with_an_error_before_memory_runs_out(monkeypatch):
    monkeypatch.setattr(frames, "get_obtainable_bytes", lambda: 0)
    buffer = ReplayBuffer(20, PIXELS, spaces.Discrete(2), frame_stack=4)
    with pytest.raises(UserError, match="lower buffer_size"):
        record(DummyVecEnv([lambda: Static(PIXELS)]), 20, buffer)
