"""Single instances of an environment: reopening one after an exception, and lending one to evaluation."""

import copy
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_lab.common.envs.step_counts import FAILURE_KEY, FAILURE_WINDOW, MAX_FAILURES, MAX_REPORTS, get_step_counts
from sb3_lab.common.envs.worker_vec_env import WorkerVecEnv
from sb3_lab.common.evaluation import COST_KEY
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.storage.streams import derive_resume_seed

_open_instances: weakref.WeakSet[ManagedEnv] = weakref.WeakSet()
_worker_tasks: weakref.WeakKeyDictionary[WorkerVecEnv, Any] = weakref.WeakKeyDictionary()
_lender: ContextVar[ManagedEnv | None] = ContextVar("lender", default=None)


@dataclass
class InstanceFactory:
    """Opens the instances of one ``VecEnv``. Factories with an equal ``task`` compete for the same resource."""

    create: Callable[..., gym.Env]
    task: tuple[str, dict[str, Any]]
    info_keywords: tuple[str, ...] = ()
    opened: list[ManagedEnv] = field(default_factory=list)

    def __call__(self, /, **kwargs: Any) -> gym.Env:
        if lender := _lender.get():
            if borrowed := _borrow_instance(lender, kwargs):
                return borrowed
            lender.close()
        try:
            self.opened.append(ManagedEnv(self, kwargs))
        except Exception as error:
            open_count = sum(instance._state.factory.task == self.task for instance in _open_instances)
            open_count += sum(venv.count_open_instances() for venv, task in _worker_tasks.items() if task == self.task)
            if isinstance(error, UserError) or not open_count:
                raise
            raise UserError(
                f"Instance {open_count + 1} of {self.task[0]} failed to open ({type(error).__name__}: {error}). "
                f"If only {open_count} can be open at once, add --max-env-instances {open_count}."
            ) from error
        return self.opened[-1]

    def register_workers(self, venv: WorkerVecEnv) -> None:
        _worker_tasks[venv] = self.task

    def close(self) -> None:
        for instance in self.opened:
            instance.close()


@dataclass(slots=True)
class _InstanceState:
    factory: InstanceFactory
    kwargs: dict[str, Any]
    before_reset: Callable[[ManagedEnv], None] | None = None
    latest: Any = None  # what the latest reset or step returned
    step_count: int = 0
    failure_steps: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_FAILURES))
    unreported_error: str = ""
    report_count: int = 0
    needs_reopening: bool = False
    seed: int = 0  # of the latest seeded reset
    next_seed: int | None = None


class ManagedEnv(TransparentWrapper):
    """Truncates an episode whose ``step`` raises, and replaces a failed or closed instance at the next ``reset``."""

    _state: Any = None

    def __init__(self, factory: InstanceFactory, kwargs: dict[str, Any]) -> None:
        super().__init__(factory.create(**kwargs))
        self._state = _InstanceState(factory, kwargs)
        _open_instances.add(self)

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        state = self._state
        if state.before_reset:
            state.before_reset(self)
        if state.needs_reopening:
            with suppress(Exception):  # a crashed simulator may fail to close too
                self.close()
            self.env, state.needs_reopening = state.factory.create(**state.kwargs), False
            state.next_seed = state.next_seed or derive_resume_seed(state.seed, state.step_count)
            _open_instances.add(self)
        seed, state.next_seed = state.next_seed if seed is None else seed, None
        state.seed = state.seed if seed is None else seed
        state.latest = self.env.reset(seed=seed, **kwargs)
        return state.latest

    def step(self, action: Any) -> Any:
        state = self._state
        state.step_count += 1
        try:
            state.latest = self.env.step(action)
        except UserError, DivergenceError:
            raise
        except Exception as error:
            state.failure_steps.append(state.step_count)
            is_frequent = state.step_count - state.failure_steps[0] < FAILURE_WINDOW
            if state.latest is None or (is_frequent and len(state.failure_steps) == MAX_FAILURES):
                raise
            return self._truncate_episode(error)
        if state.unreported_error:  # only now is it known not to be persistent
            self._report_error()
        return state.latest

    def close(self) -> None:
        if self in _open_instances:
            _open_instances.remove(self)
            self._state.needs_reopening = True
            self.env.close()

    def _truncate_episode(self, error: Exception) -> Any:
        state = self._state
        state.unreported_error, state.needs_reopening = f"{type(error).__name__}: {error}", True
        get_step_counts().failure_count += 1
        info = {key: value for key, value in state.latest[-1].items() if key != COST_KEY}
        info = dict.fromkeys(state.factory.info_keywords, math.nan) | info | {FAILURE_KEY: True}
        return state.latest[0], 0.0, False, True, info

    def _report_error(self) -> None:
        state = self._state
        if state.report_count < MAX_REPORTS:
            action = "The episode was truncated, and the instance reopened."
            print(
                f"step() of {state.factory.task[0]} raised {state.unreported_error.rstrip('.')}. {action}",
                file=sys.stderr,
            )
        state.unreported_error, state.report_count = "", state.report_count + 1


class _BorrowedEnv(TransparentWrapper):
    def close(self) -> None:
        pass


def _borrow_instance(lender: ManagedEnv, kwargs: dict[str, Any]) -> gym.Env | None:
    """None if ``kwargs`` describe another environment than the lender's, apart from a lower step limit."""
    own_kwargs, limit = lender._state.kwargs, kwargs.get("max_episode_steps")
    own_limit = own_kwargs.get("max_episode_steps") or getattr(lender.env.spec, "max_episode_steps", None)
    no_limit = {"max_episode_steps": None}
    if kwargs | no_limit != own_kwargs | no_limit or (limit or 0) > (own_limit or math.inf):
        return None
    env = _BorrowedEnv(lender)
    env._action_space = copy.deepcopy(lender.action_space)  # make_vec_env seeds it, and the agent samples the original
    return gym.wrappers.TimeLimit(env, limit) if limit else env


@contextmanager
def lend_instance(instance: ManagedEnv, next_seed: int) -> Iterator[None]:
    """An environment made inside this block is ``instance`` itself, or replaces it until its next ``reset``.

    That reset gets ``next_seed``, since evaluation leaves the generator in the same state each time.
    """
    state = instance._state
    before_reset, state.before_reset = state.before_reset, None
    try:
        with _lender.set(instance):
            yield
    finally:
        state.before_reset, state.next_seed = before_reset, next_seed


def list_instances(venv: VecEnv) -> list[ManagedEnv]:
    """Empty for a batch, and for environments in other processes."""
    while isinstance(venv, VecEnvWrapper):
        venv = venv.venv
    envs = vars(venv).get("envs", ())
    return [instance for env in envs if isinstance(instance := unwrap_wrapper(env, ManagedEnv), ManagedEnv)]


def set_reset_hook(venv: VecEnv, hook: Callable[[ManagedEnv], None] | None) -> None:
    """Call ``hook`` with each instance that is between two episodes."""
    for instance in list_instances(venv):
        instance._state.before_reset = hook
