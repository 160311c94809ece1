import functools
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.environment import StateAccess, restore_stack, stack_state
from sb3_lab.wrappers import ObservationNoise
from tests.storage.agents import AGENTS, AllLegal, CheckpointAt, MaskOnlyInInfo, assert_same, lanes, off_policy

STEPS = 288  # the buffers wrap around


def broken_and_unbroken(make, path):
    unbroken = make().learn(STEPS, CheckpointAt(STEPS // 2, path))
    resumed = make()
    exact = resumed.set_state(read_archive(path, "checkpoint"))
    assert 0 < resumed.num_timesteps < STEPS
    return resumed.learn(STEPS - resumed.num_timesteps, reset_num_timesteps=False), unbroken, exact


RESUMABLE = {name: make for name, make in AGENTS.items() if name != "value-iteration"} | {
    "masks in info": lambda: off_policy(sb3_lab.DQN, lanes("MountainCar-v0", wrapper_class=MaskOnlyInInfo)),
    "masks by method": lambda: off_policy(sb3_lab.DQN, lanes("CartPole-v1", wrapper_class=AllLegal)),
    "normalised": lambda: off_policy(sb3_lab.DQN, VecNormalize(VecFrameStack(lanes("CartPole-v1"), 2)), n_steps=2),
}


@pytest.mark.filterwarnings("error::sb3_lab.storage.resume.InexactResumeWarning", "ignore:Any state of (AllLegal|Mask)")
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_resumed_agent_equals_an_unbroken_one_bit_for_bit(name, tmp_path):
    resumed, unbroken, exact = broken_and_unbroken(RESUMABLE[name], tmp_path / "checkpoint.zip")
    assert exact
    assert_same(resumed.get_parameters(), unbroken.get_parameters())
    assert_same(resumed._last_obs, unbroken._last_obs)
    assert [row["r"] for row in resumed.ep_info_buffer] == [row["r"] for row in unbroken.ep_info_buffer]


def in_gym_wrappers(env):
    return wrappers.FrameStackObservation(wrappers.NormalizeObservation(wrappers.TimeLimit(env, 11)), 2)


def dict_observations(env):
    space = gym.spaces.Dict(state=env.observation_space)
    return wrappers.TransformObservation(env, lambda observation: {"state": observation}, space)


STACKS = {
    "batched": lambda: VecNormalize(VecFrameStack(ObservationNoise(lanes("FlappyBird-v0"), 0.1, seed=0), 3)),
    "one by one": lambda: lanes("FlappyBird-v0", wrapper_class=in_gym_wrappers),
    "dict frames": lambda: VecNormalize(VecFrameStack(lanes("CartPole-v1", wrapper_class=dict_observations), 2)),
    "monitored": lambda: VecMonitor(DummyVecEnv([functools.partial(gym.make, "FrozenLake-v1")] * 2)),
    "cards": lambda: lanes("Blackjack-v1", wrapper_class=wrappers.FlattenObservation),
    "subprocesses": lambda: lanes(
        "CartPole-v1",
        wrapper_class=StateAccess,
        vec_env_cls=SubprocVecEnv,
        vec_env_kwargs={"start_method": "spawn" if sys.platform == "win32" else "fork"},
    ),
}


def play(env, steps):
    rows = []
    for step in range(steps):
        observations, rewards, dones, infos = env.step(np.array([step % 2, step % 3 == 0]))
        rows.append([observations, rewards, dones, [info.get("episode", {}).get("l") for info in infos]])
    return rows


@pytest.mark.parametrize("name", STACKS)
def test_a_restored_stack_of_wrappers_plays_on_as_the_saved_one(name, tmp_path):
    saved, restored = STACKS[name](), STACKS[name]()
    saved.reset()
    play(saved, 17)
    write_archive(tmp_path / "state", "state", stack_state(saved))
    restored.reset()
    restore_stack(restored, read_archive(tmp_path / "state", "state"))
    assert_same(play(restored, 80), play(saved, 80))
    saved.close()
    restored.close()


class Opaque(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.engine = threading.Lock()


def test_where_state_cannot_be_saved_new_episodes_begin_and_the_caller_is_told(tmp_path):
    def make():
        return off_policy(stock.TD3, VecNormalize(lanes("Pendulum-v1", wrapper_class=Opaque)), buffer_size=1000)

    resumed, _, exact = broken_and_unbroken(make, tmp_path / "checkpoint.zip")
    buffer, last = resumed.replay_buffer, STEPS // 4 - 1
    assert not exact
    assert buffer.dones[last].all() and buffer.timeouts[last].all()
    assert not np.array_equal(buffer.observations[last + 1], buffer.observations[0])
    assert resumed.env.obs_rms.count > STEPS


def test_an_atari_game_goes_on_with_its_wrappers_in_the_middle_of_a_life():
    def make():
        gym.register_envs(pytest.importorskip("ale_py"))
        venv = sb3_lab.make_vec_env(
            "ALE/Pong-v5", seed=0, wrapper_class=EpisodicLifeEnv, env_kwargs={"obs_type": "ram"}
        )
        return off_policy(sb3_lab.DQN, venv)

    resumed = make()
    assert not resumed.set_state(make().learn(8).get_state())
    assert resumed.learn(8, reset_num_timesteps=False).num_timesteps == 16


def test_a_state_does_not_share_memory_with_the_agent_that_takes_it():
    source, target = AGENTS["td3"]().learn(64), AGENTS["td3"]()
    target.set_state(source.get_state())
    target.learn(32, reset_num_timesteps=False)
    assert_same(source.get_parameters(), AGENTS["td3"]().learn(64).get_parameters())


def test_another_stack_or_number_of_lanes_is_refused():
    state = AGENTS["dqn"]().learn(32).get_state()
    with pytest.raises(UserError, match="n_envs=2"):
        off_policy(sb3_lab.DQN, gym.make("CartPole-v1")).set_state(state)
    with pytest.raises(UserError, match="VecNormalize"):
        off_policy(sb3_lab.DQN, VecNormalize(lanes("CartPole-v1"))).set_state(state)


@pytest.mark.parametrize("field", [{"folder": "/elsewhere"}, {"folder": 1}, {"env": None}, {"step": None}])
def test_a_file_sets_only_the_numbers_of_a_wrapper(field):
    env = gym.Wrapper(gym.make("CartPole-v1"))
    env.folder = "videos"
    state = stack_state(env)
    state[0][1] |= field
    with pytest.raises(ValueError, match="cannot be set from a file"):
        restore_stack(env, state)


def test_lanes_saved_in_this_process_go_on_in_subprocesses():
    saved, restored = lanes("CartPole-v1"), STACKS["subprocesses"]()
    saved.reset()
    play(saved, 17)
    restored.reset()
    restore_stack(restored, stack_state(saved))
    np.testing.assert_equal(play(restored, 80), play(saved, 80))  # their rewards differ in dtype
    restored.close()


def test_an_episode_of_a_million_steps_fits_in_a_checkpoint(tmp_path):
    saved, restored = Monitor(gym.make("CartPole-v1")), Monitor(gym.make("CartPole-v1"))
    saved.rewards = np.random.default_rng(0).random(1_000_000).tolist()
    write_archive(tmp_path / "state", "state", stack_state(saved))
    restore_stack(restored, read_archive(tmp_path / "state", "state"))
    assert restored.rewards == saved.rewards


class KeepsWhatItIsGiven(ReplayBuffer):
    def get_state(self):
        return {"table": np.arange(2**16)}

    def set_state(self, state):
        self.table = state["table"]


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="macOS does not list mapped files")
@pytest.mark.parametrize("buffer_class", [None, ReplayBuffer, KeepsWhatItIsGiven])
def test_a_resumed_agent_does_not_hold_the_checkpoint_open(buffer_class, tmp_path):
    def make():
        wide = {"policy_kwargs": {"net_arch": [2**14]}, "replay_buffer_class": buffer_class}
        return off_policy(sb3_lab.DQN, lanes("CartPole-v1"), **wide)

    def is_mapped():
        return any(item.path.endswith("mapped.zip") for item in psutil.Process().memory_maps())

    write_archive(tmp_path / "mapped", "checkpoint", make().learn(24).get_state())
    resumed, state = make(), read_archive(tmp_path / "mapped", "checkpoint", mapped=True)
    resumed.set_state(state)
    assert is_mapped()
    del state
    assert not is_mapped()
