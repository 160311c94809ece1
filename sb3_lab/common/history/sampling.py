"""Assembling history windows from a replay buffer's consecutive transitions, when a batch is drawn."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.common.history.window import HISTORY_KEY, HistoryWindow
from sb3_lab.common.replay.batch import Batch
from sb3_lab.common.replay.normalization import normalize_observations
from sb3_lab.common.replay.ring import DONE, TIMEOUT
from sb3_lab.common.replay.storage import TransitionStore
from sb3_lab_envs.jit import njit


class WindowAssembler:
    """Replaces the observations and next observations of ``batch`` by arrays of the policy's inputs."""

    def __init__(self, window: HistoryWindow, storage: TransitionStore, batch: Batch, normalized: list[Any]) -> None:
        size = len(batch.indices)
        self._window, self._latest = window, (batch.observations, batch.next_observations)
        self._past = storage.new_batch(2 * size * window.length, normalized)
        self._step_counts = np.zeros((2, size), np.int64)
        inputs = [window.compute_inputs(latest, window.make_state(size)) for latest in self._latest]
        batch.observations, batch.next_observations = inputs
        self._outputs = [part[HISTORY_KEY] if isinstance(part, dict) else part for part in inputs]

    def fill_inputs(self, storage: TransitionStore, batch: Batch, env: VecNormalize | None) -> None:
        window, past, counts = self._window, self._past, self._step_counts
        shape = (*counts.shape, window.length)
        ring = storage.ring.endings, storage.n_envs, storage.head, storage.filled
        _find_past_slots(*ring, batch.indices, batch.targets.last_slots, past.indices.reshape(shape), counts)
        storage.gather(past, 1, 1.0, 1.0, math.inf)
        if env is not None:
            normalize_observations(past, env)
        observations = window.encode_observations(past.observations).reshape(*shape, -1)
        actions = window.encode_actions(past.actions).reshape(*shape, -1)
        for side, output in enumerate(self._outputs):
            latest = window.encode_observations(self._latest[side])
            _write_inputs(latest, observations[side], actions[side], counts[side], window.is_continuous, output)


@njit(error_model="numpy")
def _find_past_slots(
    endings: np.ndarray,
    n_envs: int,
    head: int,
    filled: int,
    first_slots: np.ndarray,
    last_slots: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill ``slots``, ``[2, n, length]``, going back to the episode's start or the oldest transition, and count them.

    The newest step before a next observation is the last transition of its n-step return.
    """
    oldest = head if filled == len(endings) else 0
    slots[:] = 0
    for side in range(2):
        for row in range(len(first_slots)):
            slot, count = last_slots[row] if side else first_slots[row], side
            slots[side, row, 0] = slot
            while count < slots.shape[2] and not oldest <= slot < oldest + n_envs:
                slot += (len(endings) if slot < n_envs else 0) - n_envs
                if endings[slot, DONE] or endings[slot, TIMEOUT]:
                    break
                slots[side, row, count] = slot
                count += 1
            counts[side, row] = count


@njit(error_model="numpy")
def _write_inputs(
    latest: np.ndarray,
    observations: np.ndarray,
    actions: np.ndarray,
    counts: np.ndarray,
    is_continuous: np.ndarray,
    output: np.ndarray,
) -> None:
    """`HistoryWindow.compute_inputs` in one pass, since numpy's passes cost as much as a third of an update."""
    size, step_size = latest.shape[1], latest.shape[1] + actions.shape[2] + 1
    offset = output.shape[1] - observations.shape[1] * step_size  # 0 where the latest observation has keys of its own
    output[:] = 0
    for row in range(len(output)):
        for column in range(offset):
            output[row, column] = latest[row, column]
        for lag in range(counts[row]):
            start = offset + lag * step_size
            for column in range(size):
                following = observations[row, lag - 1, column] if lag else latest[row, column]
                output[row, start + column] = observations[row, lag, column] - following * is_continuous[column]
            for column in range(actions.shape[2]):
                output[row, start + size + column] = actions[row, lag, column]
            output[row, start + step_size - 1] = 1
