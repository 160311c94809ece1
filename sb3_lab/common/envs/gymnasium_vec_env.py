"""SB3's ``VecEnv`` over a Gymnasium ``VectorEnv``, in any autoreset mode."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_lab.common.envs.idle_steps import make_idle_info
from sb3_lab.common.envs.monitor import BatchMonitor
from sb3_lab.common.multiagent.registry import is_parallel_env
from sb3_lab.common.multiagent.team_vec_env import adapt_parallel_env
from sb3_lab.common.spaces.structure import MASK_KEY, check_observations
from sb3_lab.common.utils.arrays import map_arrays
from sb3_lab.errors import UserError

type Info = dict[str, Any]
_SAME_STEP_KEYS = ("final_obs", "final_info")


def adapt_vector_env(env: Any) -> Any:
    """A Gymnasium ``VectorEnv`` or a ``ParallelEnv`` as a monitored ``VecEnv``. Anything else is returned unchanged."""
    if is_parallel_env(env):
        return adapt_parallel_env(env)
    return BatchMonitor(GymnasiumVecEnv(env)) if isinstance(env, VectorEnv) else env


class GymnasiumVecEnv(VecEnv):
    """Returns the first observation of the next episode with each ``done``, as SB3 expects.

    In next-step mode that takes a partial reset, or an extra step if all episodes end together. Where neither is
    possible, the environment's next step is idle (see ``idle_steps``).
    """

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env, base = env, env.unwrapped
        self._is_envpool = hasattr(base, "all_env_ids")
        if self._is_envpool and base.is_async:  # type: ignore[attr-defined]
            raise UserError(f"EnvPool's batch_size must equal num_envs={env.num_envs}. Leave batch_size out.")
        self._has_sub_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(mode)
        # Other classes may ignore reset_mask and reset everything, and some wrappers refuse it.
        accepts_reset_mask = env is base and (
            self._has_sub_envs or self._is_envpool or type(base).__module__.startswith("sb3_lab_envs.")
        )
        self._resets_partially = self._mode is AutoresetMode.DISABLED or accepts_reset_mask
        if self._mode is AutoresetMode.NEXT_STEP and not self._resets_partially:
            self.has_idle_steps = True
        check_observations(env.single_observation_space)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = env.metadata
        self._has_mask_method = self._has_env_attr("action_masks")
        self._masks: list[Any] | None = None  # of the latest observations
        self._idle_observations: dict[int, Any] = {}  # of the environments whose next step is idle

    def reset(self) -> VecEnvObs:
        if len(set(map(repr, self._options))) > 1:
            raise UserError(f"A VectorEnv takes one options dict for all environments, not {self._options}.")
        seed = None if self._is_envpool else self._seeds[0]  # EnvPool is seeded only by its constructor
        batch, info = self.vector_env.reset(seed=seed, options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._idle_observations = {}
        observations, self.reset_infos = _copy_batch(self.observation_space, batch), self._split_info(info)
        self._masks = _get_masks(observations, self.reset_infos)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        space = self.action_space
        if isinstance(space, spaces.Dict | spaces.Tuple):
            empty: Any = create_empty_array(space, self.num_envs)
            self._actions = concatenate(space, list(actions), empty)
        else:
            self._actions = np.array(actions).reshape(self.num_envs, *space.shape or ())

    def step_wait(self) -> VecEnvStepReturn:
        batch, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        observations, infos = _copy_batch(self.observation_space, batch), self._split_info(info)
        rewards = self._read_column("rewards", rewards, np.float32)
        terminated = self._read_column("terminated", terminated, bool)
        dones = terminated | self._read_column("truncated", truncated, bool)
        idle_observations, self._idle_observations = self._idle_observations, {}
        dones[list(idle_observations)] = False
        if dones.any():
            is_same_step = self._mode is AutoresetMode.SAME_STEP or "final_obs" in info
            self._end_episodes(observations, dones, terminated, infos, is_same_step)
        for index, observation in idle_observations.items():
            self.reset_infos[index], infos[index] = infos[index], make_idle_info(observation)
            rewards[index], dones[index] = 0, True
        if self._masks is not None:
            latest = [self.reset_infos[index] if done else infos[index] for index, done in enumerate(dones)]
            self._masks = _get_masks(observations, latest)
        return observations, rewards, dones, infos

    def _end_episodes(
        self, observations: Any, dones: np.ndarray, terminated: np.ndarray, infos: list[Info], is_same_step: bool
    ) -> None:
        """Give each ended episode its last info, and put the next episode's first observation in ``observations``."""
        ended = np.flatnonzero(dones).tolist()
        for index in ended:
            if is_same_step:
                self.reset_infos[index], infos[index] = self._separate_final_info(infos[index])
            else:
                infos[index]["terminal_observation"] = _get_row(observations, index)
            infos[index]["TimeLimit.truncated"] = not terminated[index]
        if is_same_step:
            return
        if self._resets_partially:
            batch, info = self.vector_env.reset(options={"reset_mask": dones.copy()})
        elif dones.all():
            batch, *_, info = self.vector_env.step(self._actions)
        else:
            return self._schedule_idle_step(observations, dones)
        # EnvPool returns the rows of the reset environments only.
        rows = np.argsort(info["env_id"]).tolist() if self._is_envpool else ended
        first, reset_infos = _copy_batch(self.observation_space, batch), self._split_info(info)
        map_arrays(lambda target, source: target.__setitem__(ended, source[rows]), observations, first)
        for index, row in zip(ended, rows, strict=True):
            self.reset_infos[index] = reset_infos[row]

    def _separate_final_info(self, info: Info) -> tuple[Info, Info]:
        """In same-step mode, the next episode's first info and the ended one's last."""
        if (observation := info.get("final_obs")) is None:
            raise UserError(f"With autoreset_mode={self._mode}, step() must give info['final_obs'] at each done.")
        last_info = {key: info[key] for key in ("episode",) if key in info} | (info.get("final_info") or {})
        last_info["terminal_observation"] = _copy_batch(self.observation_space, observation)
        return {key: value for key, value in info.items() if key not in (*_SAME_STEP_KEYS, "episode")}, last_info

    def _schedule_idle_step(self, observations: Any, dones: np.ndarray) -> None:
        """The agent acts once more on the terminal observation. Its mask may be empty, so the previous one is used."""
        for index in np.flatnonzero(dones).tolist():
            self.reset_infos[index] = {} if self._masks is None else {MASK_KEY: self._masks[index]}
            if self._masks is not None and isinstance(observations, dict) and MASK_KEY in observations:
                map_arrays(
                    lambda rows, row, index=index: rows.__setitem__(index, row),
                    observations[MASK_KEY],
                    self._masks[index],
                )
            self._idle_observations[index] = _get_row(observations, index)

    def _read_column(self, name: str, values: Any, dtype: type) -> np.ndarray:
        column: np.ndarray = np.array(values, dtype)
        if column.size != self.num_envs:
            raise UserError(f"step() gave {name} of shape {column.shape}, expected (num_envs={self.num_envs},).")
        return column.ravel()

    def _split_info(self, info: Info) -> list[Info]:
        infos = _split_columns(info, self.num_envs)
        if self._has_mask_method:
            call = self.vector_env.unwrapped.call if self._has_sub_envs else None  # type: ignore[attr-defined]
            masks = call("action_masks") if call else self._get_env_attr("action_masks")()
            for row, mask in zip(infos, masks, strict=True):
                row[MASK_KEY] = np.array(mask, bool)
        return infos

    def _get_env_attr(self, name: str) -> Any:
        return getattr(self._find_layer(name), name)

    def _find_layer(self, name: str) -> VectorEnv:
        layer = self.vector_env
        while isinstance(layer, VectorWrapper) and not hasattr(layer, name):
            layer = layer.env
        return layer

    def _has_env_attr(self, name: str) -> bool:
        if self._has_sub_envs:  # asking for a missing attribute would end an AsyncVectorEnv's workers
            return all(self.vector_env.unwrapped.call("has_wrapper_attr", name))  # type: ignore[attr-defined]
        return hasattr(self._find_layer(name), name)

    def has_attr(self, attr_name: str) -> bool:
        """``action_masks`` is offered for every convention of masks, since MaskablePPO reads no other."""
        return (attr_name == "action_masks" and self._masks is not None) or self._has_env_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._has_sub_envs and self._has_env_attr(attr_name):
            values = self.vector_env.unwrapped.call("get_wrapper_attr", attr_name)  # type: ignore[attr-defined]
            return [values[index] for index in self._get_indices(indices)]
        return [self._get_env_attr(attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if self._has_sub_envs:
            self.env_method("set_wrapper_attr", attr_name, value, indices=indices)
        else:
            self._validate_all_selected(attr_name, indices)
            setattr(self._find_layer(attr_name), attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """A method of a class that batches by its own code is called once, and each index gets its result."""
        base, selected = self.vector_env.unwrapped, list(self._get_indices(indices))
        if method_name == "action_masks" and self._masks is not None:
            return [self._masks[index] for index in selected]
        if isinstance(base, SyncVectorEnv):
            return [base.envs[index].get_wrapper_attr(method_name)(*args, **kwargs) for index in selected]
        if isinstance(base, AsyncVectorEnv) and self._has_env_attr(method_name):
            self._validate_all_selected(method_name, indices)
            return list(base.call(method_name, *args, **kwargs))
        return [self._get_env_attr(method_name)(*args, **kwargs)] * len(selected)

    def _validate_all_selected(self, name: str, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise UserError(
                f"{name!r} applies to all {self.num_envs} environments of a VectorEnv, not indices={indices}."
            )

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return list(self.vector_env.render())  # type: ignore[arg-type]

    def close(self) -> None:
        self.vector_env.close()

    def get_state(self) -> dict[str, Any]:
        """Raises ``AttributeError`` unless the ``VectorEnv`` has this method, and then a resumed run resets it."""
        idle = list(self._idle_observations.items())
        env: Any = self.vector_env
        return {"env": env.get_state(), "np_random": env.np_random, "masks": self._masks, "idle": idle}

    def set_state(self, state: dict[str, Any]) -> None:
        self.vector_env.np_random = state["np_random"]
        self.vector_env.set_state(state["env"])  # type: ignore[attr-defined]
        self._masks, self._idle_observations = state["masks"], dict(state["idle"])


def _copy_batch(space: spaces.Space, batch: Any) -> Any:
    """A copy in the space's dtypes, since the environment may write into its arrays again."""
    if isinstance(space, spaces.Dict):
        return {key: _copy_batch(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_copy_batch, space, batch, strict=True))
    return np.asarray(batch).astype(space.dtype)


def _get_row(observations: Any, index: int) -> Any:
    return map_arrays(lambda rows: rows[index].copy(), observations)


def _get_masks(observations: Any, infos: list[Info]) -> list[Any] | None:
    if isinstance(observations, dict) and MASK_KEY in observations:
        return [_get_row(observations[MASK_KEY], index) for index in range(len(infos))]
    return [info[MASK_KEY] for info in infos] if all(MASK_KEY in info for info in infos) else None


def _split_columns(info: Info, env_count: int) -> list[Info]:
    """Gymnasium's batched info as one dict per environment. ``info["_key"]`` says which environments have ``key``."""
    rows: list[Info] = [{} for _ in range(env_count)]
    for key, column in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        if isinstance(column, dict):
            column = _split_columns(column, env_count)
        elif isinstance(column, np.ndarray) and column.ndim:
            column = column.tolist() if column.ndim == 1 else column.copy()
        elif not (isinstance(column, list | tuple) and len(column) == env_count):
            column = [column] * env_count
        is_present = info.get(f"_{key}")
        for index in range(min(len(column), env_count)) if is_present is None else np.flatnonzero(is_present).tolist():
            rows[index][key] = column[index]
    return rows
