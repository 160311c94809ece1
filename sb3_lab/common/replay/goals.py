"""An environment's ``compute_reward`` and ``compute_terminated``, for batches of goals."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.common.spaces.structure import GOAL_KEYS
from sb3_lab.errors import UserError

ACHIEVED, DESIRED = GOAL_KEYS
REWARD, TERMINATED = "compute_reward", "compute_terminated"
Infos = list[dict[str, Any]]


class GoalFunctions:
    """Calls the methods of the first environment of ``venv``."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv, self._is_vectorized = venv, dict[tuple[str, bool], bool]()
        self._callers = {name: _make_caller(venv, name) for name in (REWARD, TERMINATED) if venv.has_attr(name)}
        self.error: str | None = None  # of the latest call

    def has_method(self, name: str) -> bool:
        return name in self._callers

    def compute(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: Infos | None) -> np.ndarray:
        """One value for each row, or NaN if the method raises. ``infos=None`` passes empty dicts."""
        key, infos = (name, infos is None), infos or [{}] * len(achieved)
        if key not in self._is_vectorized:
            # A method for single goals may accept a batch and reduce it along the wrong axis, so results are compared.
            rows = np.resize(np.arange(len(achieved)), 2 * achieved[0].size + 3)
            goals = np.concatenate([desired[rows[:-1]], achieved[rows[-1:]]])
            probe = achieved[rows], goals, [infos[row] for row in rows]
            by_row, by_batch = (self._callers[name](*probe, is_vectorized)[0] for is_vectorized in (False, True))
            self._is_vectorized[key] = bool(np.isfinite(by_batch).all() and not (abs(by_row - by_batch) > 1e-5).any())
        values, self.error = self._callers[name](achieved, desired, infos, self._is_vectorized[key])
        return values


def _make_caller(venv: VecEnv, name: str) -> Callable[..., tuple[np.ndarray, str | None]]:
    if venv.has_attr("call_with_attribute"):  # a run's subprocess
        return lambda *args: venv.env_method("call_with_attribute", _call_method, name, *args, indices=0)[0]
    try:
        return functools.partial(_call_method, venv.get_attr(name, 0)[0])
    except EOFError:
        raise UserError(
            f"hindsight needs {name} in this process, and the SubprocVecEnv's environment cannot be pickled. "
            "Use a DummyVecEnv, or sb3_lab.build with vec_env='subproc'."
        ) from None


def _call_method(
    method: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray, infos: Infos, is_vectorized: bool
) -> tuple[np.ndarray, str | None]:
    """An exception is returned as text, since raising it would end a subprocess."""
    try:
        values = (
            method(achieved, desired, np.fromiter(infos, object, len(infos)))
            if is_vectorized
            else [*map(method, achieved, desired, infos, strict=True)]
        )
        return np.asarray(values, np.float32).reshape(len(achieved)), None
    except Exception as error:
        return np.full(len(achieved), np.nan, np.float32), f"{type(error).__name__}: {error}"
