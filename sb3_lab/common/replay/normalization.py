"""VecNormalize's arithmetic, applied to a batch in place."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.common.replay.batch import Batch
from sb3_lab.errors import UserError
from sb3_lab_envs.jit import njit


def get_observation_statistics(env: VecNormalize | None) -> dict[Any, Any]:
    """The running mean and variance of each normalised key; the key of a plain array is None."""
    if env is None or not env.norm_obs:
        return {}
    return env.obs_rms if isinstance(env.obs_rms, dict) else {None: env.obs_rms}


def get_reward_scale_and_limit(env: VecNormalize | None) -> tuple[float, float]:
    if env is None or not env.norm_reward:
        return 1.0, math.inf
    return 1.0 / math.sqrt(env.ret_rms.var + env.epsilon), float(env.clip_reward)


def normalize_observations(batch: Batch, env: VecNormalize) -> None:
    for key, statistics in get_observation_statistics(env).items():
        mean, variance = statistics.mean.ravel(), statistics.var.ravel()
        for stored, output in batch.pairs[key]:
            if output.dtype != np.float32 or stored.size != len(stored) * len(mean):
                raise UserError("This batch does not fit the VecNormalize: make it with new_batch(size, env).")
            _standardize(stored.ravel(), output.ravel(), mean, variance, float(env.epsilon), float(env.clip_obs))


@njit(error_model="numpy")
def _standardize(
    values: np.ndarray, output: np.ndarray, mean: np.ndarray, variance: np.ndarray, epsilon: float, limit: float
) -> None:
    scale = np.empty(len(mean))
    for column in range(len(mean)):
        scale[column] = 1.0 / math.sqrt(variance[column] + epsilon)
    for start in range(0, len(values), len(mean)):
        for column in range(len(mean)):
            output[start + column] = min(max((values[start + column] - mean[column]) * scale[column], -limit), limit)
