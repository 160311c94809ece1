"""Idle steps: those of a batch in which one environment makes no transition.

In Gymnasium's next-step autoreset mode, an environment spends a step on its reset while the others act, and a
``VecEnv`` cannot leave it out. Such a step is reported as a truncated episode of one step, so frame stacks, recurrent
states and returns never cross it, and ``info[IDLE_KEY]`` marks it. Buffers store another environment's transition of
the same step in its place. That choice does not depend on the transition, so it adds no bias.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

IDLE_KEY = "idle_step"


def make_idle_info(observation: Any) -> dict[str, Any]:
    return {IDLE_KEY: True, "TimeLimit.truncated": True, "terminal_observation": observation}


def get_source_indices(dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
    """For each environment, the one whose transition is stored for it. None if no environment is idle."""
    idle = [index for index in np.flatnonzero(dones).tolist() if index < len(infos) and IDLE_KEY in infos[index]]
    if not idle:
        return None
    sources = np.arange(len(infos))
    active = np.delete(sources, idle)
    sources[idle] = active[np.searchsorted(active, idle) % len(active)]
    return sources


def add_idle_step_filter(venv: VecEnv | None, callback: MaybeCallback) -> MaybeCallback:
    """``callback``, after an ``IdleStepFilter`` if ``venv`` can have idle steps."""
    if not getattr(venv, "has_idle_steps", False):
        return callback
    if not isinstance(callback, list):
        callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
    return [IdleStepFilter(), *callback]


class IdleStepFilter(BaseCallback):
    """Overwrites idle steps in SB3's buffers after each rollout. ``sb3_lab.ReplayBuffer`` does so in ``add``."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[int, np.ndarray] = {}  # source indices, by buffer row

    def _get_buffer(self) -> Any:
        return getattr(self.model, "rollout_buffer", None) or getattr(self.model, "replay_buffer", None)

    def _on_step(self) -> bool:
        buffer = self._get_buffer()
        if isinstance(buffer, BaseBuffer) and not _is_exempt(buffer):
            self._rows.pop(buffer.pos, None)
            if (sources := get_source_indices(self.locals["dones"], self.locals["infos"])) is not None:
                self._rows[buffer.pos] = sources
        return True

    def _on_rollout_end(self) -> None:
        buffer = self._get_buffer()
        for row, sources in self._rows.items():
            _overwrite_row(buffer, row, sources)
        self._rows.clear()


def _is_exempt(buffer: BaseBuffer) -> bool:
    """The last two link each row to the next, so they keep the step: an episode with no reward, in a final state."""
    replaces_itself = getattr(buffer, "replaces_idle_steps", False)
    return replaces_itself or isinstance(buffer, HerReplayBuffer) or getattr(buffer, "optimize_memory_usage", False)


def _overwrite_row(buffer: Any, row: int, sources: np.ndarray) -> None:
    is_idle = sources != np.arange(len(sources))
    if hasattr(buffer, "hidden_states_pi"):  # a row cannot leave its sequence, so the step gets no gradient instead
        buffer.advantages[row, is_idle], buffer.returns[row, is_idle] = 0, buffer.values[row, is_idle]
        return
    for array in _iterate_arrays(vars(buffer)):
        if array.shape[:2] == (buffer.buffer_size, buffer.n_envs):
            array[row] = array[row, sources]
    if isinstance(buffer, ReplayBuffer):  # an n-step window must end at the copy
        is_cut = is_idle & (buffer.dones[row] == 0) & buffer.handle_timeout_termination
        buffer.dones[row, is_cut] = buffer.timeouts[row, is_cut] = 1


def _iterate_arrays(values: dict[str, Any]) -> Iterator[np.ndarray]:
    for value in values.values():
        if isinstance(value, dict):
            yield from _iterate_arrays(value)
        elif isinstance(value, np.ndarray):
            yield value
