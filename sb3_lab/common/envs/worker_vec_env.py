"""A ``VecEnv`` whose instances step in workers. Each worker holds a `LeanVecEnv` of some of them."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_lab.common.collection.costs import COST_KEY
from sb3_lab.common.envs.channels import ProcessChannel, Worker, WorkerLostError, close_workers
from sb3_lab.common.envs.step_counts import FAILURE_KEY, FAILURE_WINDOW, MAX_FAILURES, MAX_REPORTS, get_step_counts
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.utils.arrays import map_arrays

type Call = tuple[Any, ...]  # a function of a worker's LeanVecEnv, and its other arguments


class WorkerVecEnv(VecEnv):
    """Instance ``i`` lives in worker ``i % worker_count``, so that pausing the last ones leaves the load balanced.

    A lost worker is replaced, and the next step reports its instances' episodes as truncated.
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]], worker_count: int, is_cpu_bound: bool = False) -> None:
        count, self._is_cpu_bound = min(worker_count, len(env_fns)), is_cpu_bound
        self._env_fns, self._workers = env_fns, [Worker() for _ in range(count)]
        self._groups = [range(index, len(env_fns), count) for index in range(count)]
        self._order = np.argsort(np.concatenate(self._groups))
        self._updates: list[dict[Any, Call]] = [{} for _ in range(count)]  # which a replacement repeats
        self._loss_steps = [deque[int](maxlen=MAX_FAILURES) for _ in range(count)]
        self._next_seeds = list(range(len(env_fns)))  # for an instance's next episode, if it must be replaced
        self._restarted: dict[int, Any] = {}  # the result of a replacement's reset, until a step reports it
        self._step_count, self._stepping = 0, list[int]()
        self._step_results: dict[int, Any] = {}
        self._observations: Any = None
        self.paused_indices: set[int] = set()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for index in range(count):
                self._start_worker(index)
            for worker in self._workers:
                if error := worker.fetch()[1]:
                    raise error
            super().__init__(len(env_fns), *self._call_workers({0: (_get_spaces,)})[0])
            self.metadata, self._infos = self.get_attr("metadata", 0)[0], self.reset_infos
            on_failure.pop_all()

    @property
    def envs(self) -> list[RemoteInstance]:
        return [RemoteInstance(functools.partial(self.map_instances, indices=row)) for row in range(self.num_envs)]

    def count_open_instances(self) -> int:
        return sum(len(rows) for rows, worker in zip(self._groups, self._workers, strict=True) if worker.channel)

    def count_busy_workers(self) -> int:
        return sum(worker.channel.is_busy() for worker in self._workers if worker.channel)

    def list_cpu_bound_pids(self) -> list[int]:
        channels = [worker.channel for worker in self._workers if self._is_cpu_bound]
        return [channel.pid for channel in channels if isinstance(channel, ProcessChannel)]

    def reset(self) -> VecEnvObs:
        calls = {
            index: (_reset_group, [self._seeds[row] for row in rows], [self._options[row] for row in rows])
            for index, rows in enumerate(self._groups)
        }
        observations, infos = zip(*self._call_workers(calls).values(), strict=True)
        self._next_seeds = [
            (previous if seed is None else seed) + self.num_envs
            for seed, previous in zip(self._seeds, self._next_seeds, strict=True)
        ]
        self._reset_seeds()
        self._reset_options()
        self._restarted.clear()
        self._observations, self.reset_infos = self._merge_arrays(observations), self._merge_lists(infos)
        self._infos = list(self.reset_infos)
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        self._finish_step()
        self._step_results, count = {}, len(self._workers)
        for index, worker in enumerate(self._workers):
            if worker.channel and index not in self._restarted:
                paused = {row // count for row in self.paused_indices if row % count == index}
                worker.submit(_step_group, actions[index::count], paused)
                self._stepping.append(index)

    def step_wait(self) -> VecEnvStepReturn:
        self._finish_step()
        self._step_count += 1
        results = [self._step_results.get(index) or self._truncate_group(index) for index in range(len(self._workers))]
        observations, rewards, dones, infos, reset_infos = zip(*results, strict=True)
        self._observations, self._infos = self._merge_arrays(observations), self._merge_lists(infos)
        is_done = self._merge_arrays(dones)
        for row in is_done.nonzero()[0].tolist():
            self.reset_infos[row] = reset_infos[row % len(self._workers)].pop(0)
            self._next_seeds[row] += self.num_envs
            get_step_counts().failure_count += FAILURE_KEY in self._infos[row]
        return self._observations, self._merge_arrays(rewards), is_done, self._infos

    def close(self) -> None:
        """Any later call starts new workers."""
        self._stepping = []
        close_workers(self._workers)

    def map_instances(self, function: Callable[..., Any], *args: Any, indices: VecEnvIndices = None) -> list[Any]:
        """``function(instance, *args)`` for each of ``indices``, called in the workers."""
        rows, count = [range(self.num_envs)[row] for row in self._get_indices(indices)], len(self._workers)
        calls = {
            index: (_map_group, [row // count for row in rows if row % count == index], function, *args)
            for index in {row % count for row in rows}
        }
        results = self._call_workers(calls)
        return [results[row % count].pop(0) for row in rows]

    def wrap_instances(self, wrapper: Callable[[gym.Env], gym.Env]) -> None:
        for updates in self._updates:
            updates[wrapper] = _wrap_group, wrapper
        self._call_workers(dict.fromkeys(range(len(self._workers)), (_wrap_group, wrapper)))

    def has_attr(self, attr_name: str) -> bool:
        return all(self.map_instances(_call_method, "has_wrapper_attr", (attr_name,), {}))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.map_instances(_call_method, "get_wrapper_attr", (attr_name,), {}, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.map_instances(setattr, attr_name, value, indices=indices)
        for row in self._get_indices(indices):
            position, index = divmod(row, len(self._workers))
            self._updates[index][attr_name, position] = _map_group, [position], setattr, attr_name, value

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self.map_instances(_call_method, method_name, args, kwargs, indices=indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self.map_instances(is_wrapped, wrapper_class, indices=indices)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.env_method("render")

    def _call_workers(self, calls: dict[int, Call]) -> dict[int, Any]:
        """A call whose worker is lost is repeated by the replacement."""
        self._finish_step()
        results: dict[int, Any] = {}
        while remaining := {index: call for index, call in calls.items() if index not in results}:
            for index, call in remaining.items():
                if self._workers[index].channel is None:
                    self._restart_worker(index)
                self._workers[index].submit(*call)
            results |= self._fetch_results(remaining)
        return {index: results[index] for index in calls}

    def _fetch_results(self, indices: Iterable[int]) -> dict[int, Any]:
        """Leaves out the workers that were lost."""
        replies = {index: self._workers[index].fetch() for index in indices}
        for index, (_, error) in replies.items():
            if isinstance(error, WorkerLostError):
                self._record_loss(index)
            elif error:
                raise error
        return {index: result for index, (result, error) in replies.items() if not error}

    def _finish_step(self) -> None:
        """An update may call the environment, for its ``compute_reward``, between `step_async` and `step_wait`."""
        indices, self._stepping = self._stepping, []
        self._step_results |= self._fetch_results(indices)

    def _start_worker(self, index: int) -> None:
        self._workers[index].start(LeanVecEnv, [self._env_fns[row] for row in self._groups[index]])

    def _restart_worker(self, index: int) -> None:
        seeds = [self._next_seeds[row] for row in self._groups[index]]
        calls = [*self._updates[index].values(), (_reset_group, seeds, [{}] * len(seeds))]
        while self._workers[index].channel is None:
            self._start_worker(index)
            if self._fetch_results([index]):
                self._workers[index].submit(_call_in_order, calls)
                self._restarted |= self._fetch_results([index])

    def _record_loss(self, index: int) -> None:
        (steps := self._loss_steps[index]).append(self._step_count)
        if len(steps) == MAX_FAILURES and self._step_count - steps[0] < FAILURE_WINDOW:
            raise WorkerLostError(
                f"An environment worker died {MAX_FAILURES} times within {FAILURE_WINDOW} steps. "
                "If memory ran out, lower n_envs. --vec-env dummy shows a crash directly."
            )
        if len(steps) <= MAX_REPORTS:
            print("An environment worker died. It was replaced, and its episodes were truncated.", file=sys.stderr)

    def _truncate_group(self, index: int) -> tuple[Any, ...]:
        """The result of a step for a worker that was replaced."""
        if self._workers[index].channel is None:
            self._restart_worker(index)
        (observations, reset_infos), rows = self._restarted.pop(index), self._groups[index]
        dones, infos = np.array([row not in self.paused_indices for row in rows]), []
        for row, done in zip(rows, dones, strict=True):
            latest = self.reset_infos[row] | self._infos[row]
            ending = {
                FAILURE_KEY: True,
                "TimeLimit.truncated": True,
                "terminal_observation": map_arrays(lambda array, row=row: array[row].copy(), self._observations),
            }
            info = {key: value for key, value in latest.items() if key not in (COST_KEY, "episode", *ending)}
            infos.append(info | ending if done else info)
        return observations, np.zeros(len(rows), np.float32), dones, infos, list(compress(reset_infos, dones))

    def _merge_arrays(self, parts: Sequence[Any]) -> Any:
        return parts[0] if len(parts) == 1 else map_arrays(lambda *arrays: np.concatenate(arrays)[self._order], *parts)

    def _merge_lists(self, parts: Sequence[list[Any]]) -> list[Any]:
        return [parts[row % len(parts)][row // len(parts)] for row in range(self.num_envs)]


class RemoteInstance:
    """What ``venv.envs[index]`` is for an instance in a worker. Reading an attribute that is data gives a copy."""

    _call: Callable[..., Any]
    _path: tuple[str, ...]

    def __init__(self, call: Callable[..., Any], path: tuple[str, ...] = ()) -> None:
        vars(self).update(_call=call, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_data, value = self._call(_read_attribute, self._path, name)[0]
        return value if is_data else RemoteInstance(self._call, (*self._path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._call(_call_path, (*self._path, "__setattr__"), (name, value), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(_call_path, self._path, args, kwargs)[0]


# The functions below run in a worker.


def _get_spaces(group: LeanVecEnv) -> tuple[gym.Space, gym.Space]:
    return group.observation_space, group.action_space


def _reset_group(group: LeanVecEnv, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, Any]:
    group._seeds, group._options = seeds, options
    return group.reset(), group.reset_infos


def _step_group(group: LeanVecEnv, actions: np.ndarray, paused_indices: set[int]) -> tuple[Any, ...]:
    group.paused_indices = paused_indices
    observations, rewards, dones, infos = group.step(actions)
    return observations, rewards, dones, infos, list(compress(group.reset_infos, dones))


def _map_group(group: LeanVecEnv, indices: list[int], function: Callable[..., Any], *args: Any) -> list[Any]:
    return [function(group.envs[index], *args) for index in indices]


def _wrap_group(group: LeanVecEnv, wrapper: Callable[[gym.Env], gym.Env]) -> None:
    group.envs = [wrapper(env) for env in group.envs]


def _call_in_order(group: LeanVecEnv, calls: list[Call]) -> Any:
    return [function(group, *args) for function, *args in calls][-1]


def _call_method(env: gym.Env, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def _call_path(env: gym.Env, path: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function: Any = functools.reduce(getattr, path, env)
    return function(*args, **kwargs)


def _read_attribute(env: gym.Env, path: Sequence[str], name: str) -> tuple[bool, Any]:
    value = functools.reduce(getattr, (*path, name), env)
    return (False, None) if callable(value) or isinstance(value, gym.Env) else (True, value)
