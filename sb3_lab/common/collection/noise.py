"""SB3's two kinds of action noise, drawn for all environments at once."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_lab.errors import UserError


def is_batchable(noise: ActionNoise | None) -> bool:
    return type(noise) in (NormalActionNoise, OrnsteinUhlenbeckActionNoise)


def get_initial_noise(noise: ActionNoise | None, shape: tuple[int, ...]) -> np.ndarray | float:
    initial = getattr(noise, "initial_noise", None)
    return 0.0 if initial is None else _broadcast_rows(np.asarray(initial)[None], shape)


def sample_next_noise(noise: Any, previous: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Each environment's next noise, given its ``previous`` one, as ``[n_envs, actions]``. ``shape`` is an action's."""
    if not is_batchable(noise):
        drawn = np.asarray(noise())
        return _broadcast_rows(drawn if hasattr(noise, "noises") else drawn[None], shape)
    # As in SB3, a noise of fewer numbers than an action has is drawn once and shared.
    mean, sigma = np.asarray(noise._mu), np.asarray(noise._sigma)
    noise_shape = mean.shape if mean.shape == sigma.shape else np.broadcast_shapes(mean.shape, sigma.shape)
    increments = sigma * rng.standard_normal((len(previous), *noise_shape))
    if isinstance(noise, NormalActionNoise):
        return _broadcast_rows(mean + increments, shape)
    drift = noise._theta * (_broadcast_rows(mean[None], shape) - previous) * noise._dt
    return previous + drift + np.sqrt(noise._dt) * _broadcast_rows(increments, shape)


def _broadcast_rows(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Rows of noise as flat rows of the action's size."""
    if rows.size == len(rows) * math.prod(shape):
        return rows.reshape(len(rows), -1)
    try:
        return np.stack([np.broadcast_to(row, shape).ravel() for row in rows])
    except ValueError:
        raise UserError(f"Action noise of shape {rows.shape[1:]} does not fit actions of shape {shape}.") from None
