"""Writing to SB3's rollout buffers, and filling PPO's minibatches from them, without their cost for each call."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from sb3_contrib.common.maskable.buffers import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from torch import Tensor

from sb3_lab.engine.batch import map_leaves
from sb3_lab.engine.guards.user_code import is_overridden
from sb3_lab_envs.jit import njit

RECURRENT_BUFFERS = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)
MASKABLE_BUFFERS = (MaskableRolloutBuffer, MaskableDictRolloutBuffer)
PLAIN_BUFFERS = (RolloutBuffer, DictRolloutBuffer)
_STATE_ARRAYS = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")
_ROW_ARRAYS = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class RolloutBatch(NamedTuple):
    """A minibatch of ``n`` steps. The first six fields are SB3's, and the four after ``actions`` are ``[n]``.

    ``action_masks`` is bool ``[n, options]`` or ``None``. With a recurrent policy the rows are consecutive steps, a
    sequence begins wherever ``sequence_starts`` is true, and each of ``lstm_states`` is ``[n, layers, size]``.
    """

    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    action_masks: Tensor | None = None
    lstm_states: RNNStates | None = None
    sequence_starts: Tensor | None = None


def is_standard(buffer: RolloutBuffer) -> bool:
    """Whether the functions below do what the buffer's own methods would."""
    methods = ("add", "get", "_get_samples", "compute_returns_and_advantage")
    is_known = type(buffer) in (*PLAIN_BUFFERS, *MASKABLE_BUFFERS, *RECURRENT_BUFFERS)
    return is_known and not is_overridden(buffer, *methods)


def flush_steps(buffer: Any, steps: list[tuple[Any, ...]]) -> None:
    """Move ``steps`` into ``buffer``. Each has the fields that are unpacked here, for all environments."""
    step = steps[0] if len(steps) == 1 else map_leaves(lambda *rows: np.array(rows), *steps)
    observations, actions, rewards, starts, scalars, masks, states = step
    rows = slice(buffer.pos, buffer.pos + len(steps))
    for key, array in buffer.observations.items() if isinstance(observations, dict) else [(None, buffer.observations)]:
        array[rows] = (observations if key is None else observations[key]).reshape(-1, *array.shape[1:])
    buffer.actions[rows] = actions.reshape(len(steps), buffer.n_envs, -1)
    buffer.rewards[rows], buffer.episode_starts[rows] = rewards, starts
    buffer.values[rows], buffer.log_probs[rows] = scalars[..., 0, :], scalars[..., 1, :]
    if masks is not None:
        buffer.action_masks[rows] = masks
    if states is not None:
        for name, state in zip(_STATE_ARRAYS, (*states.pi, *states.vf), strict=True):
            getattr(buffer, name)[rows] = state
    buffer.pos, buffer.full = rows.stop, rows.stop == buffer.buffer_size
    steps.clear()


def compute_returns_and_advantages(buffer: RolloutBuffer, last_values: np.ndarray, dones: np.ndarray) -> None:
    next_starts = np.concatenate([buffer.episode_starts[1:], dones[None]], dtype=np.float32)
    next_values = np.concatenate([buffer.values[1:], last_values.reshape(1, -1)], dtype=np.float32)
    discounts = np.float32(buffer.gamma) * (1 - next_starts)
    errors = buffer.rewards + discounts * next_values - buffer.values
    buffer.advantages = _accumulate_backwards(errors, discounts * np.float32(buffer.gae_lambda))
    buffer.returns = buffer.advantages + buffer.values


@njit()
def _accumulate_backwards(errors: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Generalised advantage estimation (Schulman et al. 2016), in place."""
    for step in range(len(errors) - 2, -1, -1):
        for env_index in range(errors.shape[1]):
            errors[step, env_index] += decays[step, env_index] * errors[step + 1, env_index]
    return errors


def flatten_rollout(buffer: Any) -> RolloutBatch:
    """Return all steps as arrays, environment by environment. The buffer is left as its own ``get`` leaves it."""
    is_recurrent, has_masks = isinstance(buffer, RECURRENT_BUFFERS), hasattr(buffer, "action_masks")
    assert buffer.full, "The rollout buffer must be full before train() is called."
    if not buffer.generator_ready:
        for name in _STATE_ARRAYS if is_recurrent else ():
            setattr(buffer, name, getattr(buffer, name).swapaxes(1, 2))
        for name in (*_ROW_ARRAYS, *["action_masks"] * has_masks, *(*_STATE_ARRAYS, "episode_starts") * is_recurrent):
            setattr(buffer, name, map_leaves(buffer.swap_and_flatten, getattr(buffer, name)))
        buffer.generator_ready = True
    observations, actions, *scalars = (getattr(buffer, name) for name in _ROW_ARRAYS)
    fields = [observations, actions.astype(np.float32), *(array.astype(np.float32).ravel() for array in scalars)]
    fields.append(buffer.action_masks.astype(bool) if has_masks else None)
    if is_recurrent:
        is_first = buffer.episode_starts.ravel() > 0
        states = [np.where(is_first[:, None, None], 0, getattr(buffer, name)) for name in _STATE_ARRAYS]
        is_first[:: buffer.buffer_size] = True
        fields += [RNNStates(tuple(states[:2]), tuple(states[2:])), is_first]  # type: ignore[arg-type]
    return RolloutBatch(*map_leaves(np.ascontiguousarray, fields))


def sample_minibatch_indices(rows: RolloutBatch, batch_size: int) -> Iterator[np.ndarray]:
    """One epoch, from numpy's global stream as in SB3: a permutation, or for sequences a rotation."""
    row_count = len(rows.returns)
    if rows.lstm_states is None:
        indices = np.random.permutation(row_count)
    else:
        indices = np.roll(np.arange(row_count), -np.random.randint(row_count))
    return (indices[start : start + batch_size] for start in range(0, row_count, batch_size))


def convert_samples(samples: Any) -> RolloutBatch:
    """Return what a custom buffer's ``get`` gave, as arrays."""
    fields = [getattr(samples, name, None) for name in RolloutBatch._fields[:7]]
    return RolloutBatch(*map_leaves(lambda tensor: torch.as_tensor(tensor).detach().cpu().numpy(), fields))
