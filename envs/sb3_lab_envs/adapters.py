"""The only ``gymnasium.Env`` and the only ``VectorEnv``: every game runs behind these two."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_lab_envs.episodes import Episodes
from sb3_lab_envs.registry import make_simulator
from sb3_lab_envs.simulator import TERMINATED, TRUNCATED
from sb3_lab_envs.viewer import Viewer


class SimulatorEnv(gym.Env):
    """One game: a simulator of one environment. Games with masks also have ``action_masks()``."""

    metadata = {"render_modes": ["human", "rgb_array", "ansi"]}  # noqa: RUF012

    def __init__(self, game: str, render_mode: str | None = None, **kwargs: Any) -> None:
        self.simulator = make_simulator(game, 1, **kwargs)
        self.episodes = Episodes(self.simulator)
        self.viewer = Viewer(self.episodes, render_mode)
        self.render_mode, self.metadata = render_mode, self.viewer.metadata
        self.observation_space, self.action_space = self.simulator.observation_space, self.simulator.action_space
        self.stacked_frames = self.simulator.stacked_frames
        if self.episodes.has_masks:
            self.action_masks = self._get_action_masks

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.episodes.seed([seed])
        self.episodes.start(self.episodes.all_indices, options)
        self.viewer.refresh()
        return self.episodes.observation(0), self.episodes.info(0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episodes = self.episodes
        episodes.advance(episodes.actions.read_one(action))
        if self.render_mode == "human":
            self.viewer.refresh()
        reward, ending = self.simulator.rewards.item(0), self.simulator.endings.item(0)
        return episodes.observation(0), reward, ending == TERMINATED, ending == TRUNCATED, episodes.info(0)

    def render(self) -> Any:
        frames = self.viewer.render()
        return frames and frames[0]

    def close(self) -> None:
        self.viewer.close()

    def get_state(self) -> dict[str, Any]:
        return self.episodes.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.episodes.set_state(state)

    def _get_action_masks(self) -> np.ndarray:
        return self.episodes.masks()[0]


class SimulatorVectorEnv(VectorEnv):
    """Many games in one kernel call, with any of Gymnasium's three autoreset modes."""

    def __init__(
        self,
        game: str,
        num_envs: int = 1,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **kwargs: Any,
    ) -> None:
        self.simulator = simulator = make_simulator(game, num_envs, **kwargs)
        self.episodes = Episodes(simulator, max_episode_steps)
        self.viewer = Viewer(self.episodes, render_mode)
        self.num_envs, self.render_mode, self.autoreset_mode = num_envs, render_mode, AutoresetMode(autoreset_mode)
        self.metadata = {**self.viewer.metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = simulator.observation_space, simulator.action_space
        self.observation_space = batch_space(simulator.observation_space, num_envs)
        self.action_space = batch_space(simulator.action_space, num_envs)
        self.stacked_frames = simulator.stacked_frames
        self._all_envs_mask = np.ones(num_envs, bool)
        if self.episodes.has_masks:
            self.action_masks = self.episodes.masks

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        selected = self._read_reset_mask(options.pop("reset_mask", self._all_envs_mask))
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            self.episodes.seed([env_seed if selected[env_index] else None for env_index, env_seed in enumerate(seeds)])
            super().reset(seed=seeds[0])
        self.episodes.start(selected.nonzero()[0], options)
        self.viewer.refresh()
        return self.episodes.observations(), _make_batched_info(self.simulator.info, selected)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        ended_before = self.episodes.get_ended_indices()
        self.episodes.advance(self.episodes.actions.read(actions))
        if len(ended_before) and self.autoreset_mode is AutoresetMode.NEXT_STEP:
            self.episodes.start(ended_before)
        endings = self.simulator.endings
        rewards, terminated, truncated = self.simulator.rewards.copy(), endings == TERMINATED, endings == TRUNCATED
        info = self._make_step_info(terminated | truncated)
        self.viewer.refresh()
        return self.episodes.observations(), rewards, terminated, truncated, info

    def render(self) -> Any:
        return self.viewer.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.viewer.close()

    def get_state(self) -> dict[str, Any]:
        return self.episodes.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self.episodes.set_state(state)

    def _read_reset_mask(self, reset_mask: np.ndarray) -> np.ndarray:
        selected = np.asarray(reset_mask)
        if selected.dtype != bool or selected.shape != (self.num_envs,):
            raise ValueError(f"reset_mask must be a bool array of shape ({self.num_envs},).")
        if not (self.episodes.begun or selected.all()):
            raise ValueError("The first reset must include every environment: leave out reset_mask.")
        return selected

    def _make_step_info(self, ended: np.ndarray) -> dict[str, Any]:
        if self.autoreset_mode is AutoresetMode.SAME_STEP and ended.any():
            return self._reset_in_same_step(ended)
        info = _make_batched_info(self.simulator.info, self._all_envs_mask)
        if self.simulator.final_info and ended.any():
            info |= _make_batched_info(self.simulator.final_info, ended)
        return info

    def _reset_in_same_step(self, ended: np.ndarray) -> dict[str, Any]:
        env_indices, last_observations = ended.nonzero()[0], np.full(self.num_envs, None)
        for env_index in env_indices.tolist():
            last_observations[env_index] = self.episodes.observation(env_index)
        last_info = _make_batched_info(self.simulator.info | self.simulator.final_info, ended)
        self.episodes.start(env_indices)
        final = {"final_obs": last_observations, "_final_obs": ended, "final_info": last_info, "_final_info": ended}
        return final | _make_batched_info(self.simulator.info, self._all_envs_mask)


def _make_batched_info(arrays: dict[str, np.ndarray], present: np.ndarray) -> dict[str, Any]:
    """Gymnasium's batched info: under ``_key``, the environments for which ``key`` holds a value."""
    info = {}
    for key, array in arrays.items():
        info[key], info[f"_{key}"] = array.copy(), present.copy()
    return info
