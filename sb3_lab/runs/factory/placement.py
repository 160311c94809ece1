"""Which instances step in workers, and in how many. The number of workers never changes a result."""

import contextvars
import copy
import functools
import math
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.common.envs.channels import START_METHOD, RequestHandler, WorkerSource, remote_workers
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.envs.worker_vec_env import WorkerVecEnv
from sb3_lab.common.utils.cores import get_available_core_count, get_core_budget
from sb3_lab.config.environments import import_package, is_mujoco
from sb3_lab.config.fields import split_component
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError, is_library_module
from sb3_lab.runs.cluster.workspace import matches_client_value
from sb3_lab.runs.factory.instances import InstanceFactory
from sb3_lab.storage.environment import StackState, StateAccess
from sb3_lab.storage.streams import get_global_rng_states, seed_global_rngs, set_global_rng_states
from sb3_lab.storage.values import decode, encode

MAX_WAITING_WORKERS = 32 if START_METHOD == "forkserver" else 8  # a spawned worker has its own copy of torch
MIN_CHEAP_INSTANCES = 16  # without overlap, fewer step in less time than the round trip to their workers adds


def runs_user_code(config: Config) -> bool:
    """False only for Gymnasium's own MuJoCo tasks, which use no global generator and so may step anywhere."""
    wrappers = (split_component(wrapper)[0] for wrapper in (*config.env_wrapper, *config.vec_env_wrapper))
    return not (is_mujoco(config.env_spec) and all(map(is_library_module, wrappers)))


def count_workers(config: Config, n_envs: int, training: bool) -> int:
    """0 keeps the instances in this process."""
    if config.vec_env == "dummy" or (n_envs == 1 and not training):
        return 0
    overlaps = training and getattr(config, "overlap", False)
    if source := remote_workers.get():
        limit = source.worker_count
    elif config.vec_env == "subproc":
        limit = max(MAX_WAITING_WORKERS, config.n_envs)
    elif runs_user_code(config):
        # The updates delay the worker whose core they share. Smaller groups let the scheduler even that out.
        is_confined = 1 < get_core_budget() == get_available_core_count()  # so extra workers take no further core
        limit = get_core_budget() * (4 if is_confined and overlaps and START_METHOD == "forkserver" else 1)
    elif get_core_budget() == 1 or not (overlaps or n_envs >= MIN_CHEAP_INSTANCES):
        return 0
    else:  # the updates take one core
        limit = get_core_budget() - overlaps
    return math.ceil(n_envs / math.ceil(n_envs / limit))  # more would not shorten the largest group


def make_worker_vec_env(
    config: Config, factory: InstanceFactory, worker_count: int, env_fns: list[Callable[[], gym.Env]]
) -> VecEnv:
    """If the workers cannot open the instances, this process does, and so also reports any fault of theirs."""
    seed, prepare = _peek_global_seed() if runs_user_code(config) else None, make_worker_preparation(config)
    openers: list[Any] = [
        functools.partial(_open_instance, make, prepare, None if seed is None else seed + index)
        for index, make in enumerate(env_fns)
    ]
    is_single_core = config.vec_env == "pool" and get_core_budget() == 1
    try:
        with remote_workers.set(
            remote_workers.get() or (WorkerSource(_InProcessChannel, 1) if is_single_core else None)
        ):
            venv = WorkerVecEnv(openers, worker_count, is_cpu_bound=config.vec_env == "pool")
    except Exception as error:
        if remote_workers.get():
            hint = " To upload a file, give its relative path in env_kwargs." * isinstance(error, FileNotFoundError)
            raise UserError(f"A worker of the cluster cannot open {config.env}: {error}{hint}") from error
        reason = f"{type(error).__name__}: {error}"
    else:
        factory.register_workers(venv)
        return venv
    in_process = LeanVecEnv(env_fns)
    warnings.warn(f"{config.env} steps in the main process, since a worker cannot open it ({reason}).", stacklevel=1)
    return in_process


class _InProcessChannel(RequestHandler):
    """On one core, a worker's results without the cost of starting one."""

    def send(self, request: bytes) -> None:
        rng_states = _get_rng_states()
        try:
            self._reply = contextvars.Context().run(self.handle, request)
        finally:
            _set_rng_states(rng_states)

    def receive(self) -> bytes:
        return self._reply

    def is_busy(self) -> bool:
        return False


def make_worker_preparation(config: Config) -> Callable[[], None]:
    """A function that imports the user's modules in a worker, with the values that a script has assigned in them."""
    entry_point, variables = config.env_spec.entry_point, get_user_variables()
    variables.pop("__main__", None)  # its classes are pickled by value
    modules = (*config.gym_packages, *([entry_point.partition(":")[0]] if isinstance(entry_point, str) else []))
    return functools.partial(_prepare_worker, modules, pickle.dumps(variables))


def get_user_variables() -> dict[str, dict[tuple[str, ...], Any]]:
    """A copy, by module. Installed packages are left out."""
    variables = {}
    for name, module in list(sys.modules.items()):
        file = None if is_library_module(name) else getattr(module, "__dict__", {}).get("__file__")
        if name == "__main__" or (file and "-packages" not in file):
            variables[name] = dict(_iterate_variables(module, name))
    return copy.deepcopy(variables)


def _iterate_variables(owner: Any, module_name: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The public attributes of a module and of its classes that are plain data, by path."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and value.__module__ == module_name and not isinstance(owner, type):
            yield from (((name, *path), item) for path, item in _iterate_variables(value, module_name))
        elif not name.startswith("_") and _is_plain_data(value):
            yield (name,), value


def _is_plain_data(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    return type(value) in (type(None), bool, int, float, str) or isinstance(value, Path | np.number)


@functools.cache  # once in each worker
def _prepare_worker(modules: tuple[str, ...], variables: bytes) -> None:
    for module in modules:
        import_package(module)
    for module, values in pickle.loads(variables).items():
        for (*path, name), value in values.items() if module in sys.modules else ():
            owner = functools.reduce(getattr, path, sys.modules[module])
            present = getattr(owner, name, None)  # on a cluster, a path from __file__ must stay within the upload
            if not (_is_plain_data(present) and matches_client_value(present, value)):
                setattr(owner, name, value)


def _peek_global_seed() -> int:
    """Follows the run's seed, and leaves the global generators as they are."""
    generator = random.Random()
    generator.setstate(random.getstate())
    return generator.getrandbits(31)


def _open_instance(make: Callable[[], gym.Env], prepare: Callable[[], None], seed: int | None) -> gym.Env:
    prepare()
    if seed is None:
        return StateAccess(make())
    seed_global_rngs(seed)
    return _IsolatedInstance(make())


class _IsolatedInstance(StateAccess):
    """Has its own state of the global generators, so that it does not matter which instances share its worker."""

    rng_states: Any = None

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.rng_states = _get_rng_states()

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        _set_rng_states(self.rng_states)
        if seed is not None:
            seed_global_rngs(seed)
        result = self.env.reset(seed=seed, **kwargs)
        self.rng_states = _get_rng_states()
        return result

    def step(self, action: Any) -> Any:
        _set_rng_states(self.rng_states)
        result = self.env.step(action)
        self.rng_states = _get_rng_states()
        return result

    def stack_state(self) -> StackState:
        state = super().stack_state()
        _set_rng_states(self.rng_states)
        state[0][2]["global_rngs"] = encode(get_global_rng_states())
        return state

    def restore_stack(self, state: StackState, mid_episode: bool) -> list[str]:
        reasons = super().restore_stack(state, mid_episode)
        if saved := state[0][2].get("global_rngs"):
            set_global_rng_states(decode(saved))
            self.rng_states = _get_rng_states()
        return reasons


def _get_rng_states() -> tuple[Any, ...]:
    """Several times faster than `get_global_rng_states`, whose result can be stored."""
    return random.getstate(), np.random.get_state(), torch.default_generator.get_state()


def _set_rng_states(states: tuple[Any, ...]) -> None:
    python_state, (name, words, *others), torch_state = states
    random.setstate(python_state)
    np.random.set_state((name, words.tolist(), *others))
    torch.default_generator.set_state(torch_state)
