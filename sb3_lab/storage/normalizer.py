"""Serializes a VecNormalize, and transfers its statistics to another environment or to a policy."""

import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_lab.common.normalization.observations import ObservationNormalizer
from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.errors import UserError
from sb3_lab.storage.values import decode, encode

_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_STATISTICS = ("obs_rms", "ret_rms", "return_statistics")  # the last is a RewardNormalizer's


def describe_normalizer(normalizer: VecNormalize | None) -> dict[str, Any] | None:
    if normalizer is None:
        return None
    return {name: encode(vars(normalizer).get(name)) for name in (*_SETTINGS, *_STATISTICS)}


def build_normalizer(data: dict[str, Any], observation_space: spaces.Space) -> VecNormalize:
    """Return a VecNormalize with ``venv=None``, as unpickling does."""
    fields = {name: decode(data.get(name)) for name in (*_SETTINGS, *_STATISTICS)}
    normalizer = VecNormalize.__new__(VecNormalize)
    normalizer.__setstate__({**fields, "training": True, "observation_space": observation_space})
    return normalizer


def extract_reward_normalizer(source: VecNormalize) -> RewardNormalizer | None:
    """Return the reward normalization of ``source`` alone, with ``venv=None``."""
    if not source.norm_reward:
        return None
    half = RewardNormalizer.__new__(RewardNormalizer)
    fields = {name: getattr(source, name) for name in (*_SETTINGS, "ret_rms", "training", "observation_space")}
    half.__setstate__(fields | {"norm_obs": False, "norm_obs_keys": None})
    copy_statistics(source, half)
    return half


def get_observation_options(source: VecNormalize) -> dict[str, Any]:
    """Return the ``normalize_observations`` setting that is equivalent to ``source``."""
    return {"clip": float(source.clip_obs), "keys": list(_get_moments(source))}


def convert_image_spaces(space: spaces.Space, setting: dict[str, Any]) -> spaces.Space:
    """A ``VecNormalize`` declares the images that it rescales to be floats, and networks are built accordingly."""

    def declared(key: str | None, part: spaces.Space) -> spaces.Space:
        is_rescaled = key in setting["keys"] and is_image_space(part)
        return spaces.Box(-setting["clip"], setting["clip"], part.shape) if is_rescaled else part

    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, declared(key, part)) for key, part in space.items()])
    return declared(None, space)


def normalizes_observations(wrapper: VecNormalize | None) -> bool:
    return wrapper is not None and wrapper.norm_obs


def statistics_fit(source: VecNormalize, target: VecNormalize | ObservationNormalizer) -> bool:
    return _get_shapes(source) == _get_shapes(target)


def copy_statistics(source: VecNormalize, target: VecNormalize) -> None:
    if target.norm_obs:
        _require_fit(source, target)
        target.obs_rms = deepcopy(source.obs_rms)
    target.ret_rms = deepcopy(source.ret_rms)
    if isinstance(target, RewardNormalizer):
        vars(target)["return_statistics"] = deepcopy(vars(source).get("return_statistics"))


def fold_statistics(source: VecNormalize, target: ObservationNormalizer) -> None:
    """Copy the observation statistics of ``source`` into the policy's normalizer ``target``."""
    _require_fit(source, target)
    for key, part in target.by_key.items():
        part.take(_get_moments(source)[key], source.epsilon)


def transfer_normalizer(env: VecEnv, source: VecNormalize | None, policy_normalizes: bool) -> VecEnv:
    """Return ``env`` with the statistics of ``source``, the agent's VecNormalize in training, if it had one."""
    target = unwrap_vec_normalize(env)
    if policy_normalizes and normalizes_observations(target) and not normalizes_observations(source):
        raise UserError("This agent's policy normalises observations itself. Remove VecNormalize from env.")
    if source is None or source is target:
        return env
    is_loaded = source.venv is None
    if is_loaded and source.norm_obs and not normalizes_observations(target):
        hint = "Wrap it in a VecNormalize, or open the model with sb3_lab.load, whose agents take raw observations."
        warnings.warn(
            f"The model was trained behind a VecNormalize, and this environment has none. {hint}", stacklevel=4
        )
    if isinstance(source, RewardNormalizer) and target is None:
        env = target = RewardNormalizer(env, source.clip_reward, source.gamma, source.epsilon)
    is_unused = target is not None and target.ret_rms.count < 1
    if target is not None and is_unused and (is_loaded or isinstance(source, RewardNormalizer)):
        copy_statistics(source, target)
    return env


def _require_fit(source: VecNormalize, target: VecNormalize | ObservationNormalizer) -> None:
    if not statistics_fit(source, target):
        raise UserError(
            f"The saved observation statistics have the shapes {_get_shapes(source)}, expected {_get_shapes(target)}. "
            "Normalise as in training: the same keys, and a VecNormalize at the same position among the wrappers."
        )


def _get_moments(normalizer: VecNormalize) -> dict[Any, Any]:
    if not normalizer.norm_obs:
        return {}
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}


def _get_shapes(normalizer: VecNormalize | ObservationNormalizer) -> dict[Any, Any]:
    if isinstance(normalizer, ObservationNormalizer):
        return {key: part.space.shape for key, part in normalizer.by_key.items()}
    return {key: np.shape(part.mean + part.var) for key, part in _get_moments(normalizer).items()}
