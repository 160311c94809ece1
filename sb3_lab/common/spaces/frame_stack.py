"""How a ``VecFrameStack`` lays out an agent's observations, so that an export can do the same."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)


def describe_frame_stack(env: VecEnv | None) -> dict[str, Any] | None:
    """The ``frame_count``, and the batch's stacking axis for each part of the observation, in order.

    None if there is no stack, or if a wrapper around it may change the observations.
    """
    while isinstance(env, VecTransposeImage | VecMonitor | VecCheckNan) or (
        isinstance(env, VecNormalize) and not env.norm_obs
    ):
        env = env.venv
    if not isinstance(env, VecFrameStack) or env.stacked_obs.n_stack == 1:
        return None
    stack, space = env.stacked_obs, env.observation_space
    parts = [stack.sub_stacked_observations[key] for key in space] if isinstance(space, spaces.Dict) else [stack]
    return {"frame_count": stack.n_stack, "axes": [part.stack_dimension for part in parts]}
