"""The setting ``normalize``: its observation half goes into the policy, and its reward half into a wrapper."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.config.fields import Normalization
from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import is_vec_normalize, list_wrappers
from sb3_lab.errors import UserError
from sb3_lab.masks import MASK_KEY

_DEFAULT = Normalization()
_HINT = "would not reach evaluation or the saved agent. Use the setting `normalize: true` in its place."


def keeps_vec_normalize(config: Config) -> bool:
    """Whether the config lists a ``VecNormalize`` for which the setting ``normalize`` cannot stand.

    Only a run of the first release may. It goes on behind its wrappers, and evaluation borrows the statistics.
    """
    listed = [wrapper for wrapper in list_wrappers(config) if issubclass(wrapper[0], VecEnvWrapper)]
    if not (found := list(filter(is_vec_normalize, listed))):
        return False
    (cls, kwargs), is_outermost = found[0], found == listed[-1:] and not (config.frame_stack or config.normalize)
    return not (cls is VecNormalize and is_outermost and kwargs.keys() <= Normalization.model_fields.keys())


def get_normalization(config: Config) -> Normalization | None:
    if keeps_vec_normalize(config):
        return None
    listed = next(filter(is_vec_normalize, list_wrappers(config)), None)
    return config.changed(normalize={"gamma": 0.99} | listed[1]).normalize if listed else config.normalize


def get_observation_normalization(config: Config) -> bool | dict[str, Any]:
    """The constructor's ``normalize_observations``. VecNormalize's usual epsilon would swamp small units."""
    normalization = get_normalization(config)
    if normalization is None or not normalization.norm_obs:
        return False
    names = {"clip": "clip_obs", "epsilon": "epsilon", "keys": "norm_obs_keys"}
    values = {option: getattr(normalization, name) for option, name in names.items()}
    return {option: value for option, value in values.items() if value != getattr(_DEFAULT, names[option])} or True


def wrap_normalizer(env: VecEnv, config: Config) -> VecEnv:
    """``env`` in what the setting ``normalize`` puts round it for training."""
    gamma = getattr(config, "gamma", 0.99)
    if config.normalize and keeps_vec_normalize(config):
        parts = env.observation_space.items() if isinstance(env.observation_space, gym.spaces.Dict) else ()
        keys = [key for key, part in parts if isinstance(part, gym.spaces.Box) and key != MASK_KEY] or None
        default: dict[str, Any] = {"gamma": gamma, "norm_obs_keys": keys}
        return VecNormalize(env, **default | config.normalize.model_dump(exclude_none=True))
    normalization = get_normalization(config)
    if normalization is None or not normalization.norm_reward:
        return env
    return RewardNormalizer(
        env,
        normalization.clip_reward,
        gamma if normalization.gamma is None else normalization.gamma,
        normalization.epsilon,
    )


def validate_normalization(env: VecEnv) -> None:
    """Asked of the built environments, since a user's own function may have wrapped them."""
    if any(env.env_is_wrapped(gym.wrappers.NormalizeObservation, 0)):
        raise UserError(f"The statistics of NormalizeObservation {_HINT}")
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize) and env.norm_obs:
            raise UserError(f"The statistics of {type(env).__name__}, as it stands among the wrappers, {_HINT}")
        env = env.venv
