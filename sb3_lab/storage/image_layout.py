"""Finds the channels-last image observations, which are transposed to channels-first for the policy."""

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_wrapper


def get_channels_last_keys(env: VecEnv | None) -> tuple[str | None, ...]:
    """The key is ``None`` for an observation space that is not a Dict."""
    wrapper = None if env is None else unwrap_vec_wrapper(env, VecTransposeImage)
    if wrapper is None or wrapper.skip:
        return ()
    return tuple(wrapper.image_space_keys) if isinstance(wrapper.observation_space, spaces.Dict) else (None,)
