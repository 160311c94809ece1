"""The tasks on which the default recipe is scored. Some need `minatar`, `minigrid` or `gymnasium-robotics`."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np

GOOD_SCORES = {
    "Hopper-v5": 3_000,
    "HalfCheetah-v5": 7_000,
    "Ant-v5": 4_500,
    "BipedalWalker-v3": 300,
    "MountainCarContinuous-v0": 90,
    "LunarLander-v3": 240,
    "MountainCar-v0": -110,
    "benchmarks.tasks:breakout": 25,
    "benchmarks.tasks:door_key": 0.95,
    "benchmarks.tasks:fetch_push": -20,
}


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv("breakout", use_minimal_action_set=True)


def door_key() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))


def fetch_push() -> gym.Env:
    """Each of the 50 steps earns -1 until the block is at the goal."""
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    # gymnasium-robotics 1.4 compares numpy integers with these members, which MuJoCo 4 reports as unequal.
    joint_types = SimpleNamespace(**{name: int(member) for name, member in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = SimpleNamespace(**vars(mujoco) | {"mjtJoint": joint_types})
    return gym.make("FetchPush-v4")


def in_odd_units(name: str, reward_factor: float) -> gym.Env:
    """Each observation is shifted, and scaled by a factor from 1e-3 to 1e3."""
    env, random = gym.make(name), np.random.default_rng(0)
    shape = env.observation_space.shape
    shift, scale = random.normal(0, 10, shape), 10 ** random.uniform(-3, 3, shape)
    space = gym.spaces.Box(-np.inf, np.inf, shape)
    env = gym.wrappers.TransformObservation(env, lambda seen: np.float32((seen + shift) * scale), space)
    return gym.wrappers.TransformReward(env, lambda reward: reward * reward_factor)
