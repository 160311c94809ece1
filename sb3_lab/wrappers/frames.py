"""Wrappers for stacks of frames, which lie oldest first along an image's channels or a vector's length."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_lab.errors import UserError
from sb3_lab.wrappers.arguments import validate_count
from sb3_lab.wrappers.base import RandomObservationWrapper


def get_channel_axis(shape: tuple[int, ...]) -> int:
    """As in SB3, an image whose first axis is its shortest has its channels first."""
    return 0 if len(shape) == 3 and np.argmin(shape) == 0 else len(shape) - 1


def stacked_frames(venv: VecEnv) -> int:
    """How many frames an observation of ``venv`` holds, through any wrappers."""
    if isinstance(venv, VecFrameStack):
        return venv.stacked_obs.n_stack * stacked_frames(venv.venv)
    if isinstance(venv, StackDepth):
        return venv.depth
    if isinstance(venv, VecEnvWrapper):
        return stacked_frames(venv.venv)
    declared = venv.get_attr("stacked_frames", 0)[0] if venv.has_attr("stacked_frames") else 1
    # Other people's environments use this name for the frames themselves.
    return declared if isinstance(declared, int) and declared > 0 else 1


def _get_box(venv: VecEnv, wrapper: str) -> spaces.Box:
    if not isinstance(space := venv.observation_space, spaces.Box) or not space.shape:
        raise UserError(f"{wrapper} needs a Box observation, not a {type(space).__name__}. Remove the wrapper.")
    return space


class ShuffleFrames(RandomObservationWrapper):
    """Randomly permutes each observation's frames. Give ``frames`` if the stack depth cannot be inferred."""

    def __init__(self, venv: VecEnv, frames: int | None = None, seed: int | None = None) -> None:
        super().__init__(venv, seed)
        shape = _get_box(venv, "ShuffleFrames").shape
        self._frames = stacked_frames(venv) if frames is None else validate_count("ShuffleFrames's frames", frames)
        self._axis = 1 + get_channel_axis(shape)
        if self._frames == 1 or shape[self._axis - 1] % self._frames:
            raise UserError(
                f"ShuffleFrames cannot shuffle {self._frames} frame(s) in observations of shape {shape}. "
                "Put StackDepth before it, or give the right number as frames."
            )

    def transform(self, observations: np.ndarray) -> np.ndarray:
        n_envs = len(observations)
        frames = np.stack(np.split(observations, self._frames, self._axis))
        orders = self._rng.random((self._frames, n_envs)).argsort(axis=0)
        return np.concatenate(frames[orders, np.arange(n_envs)], self._axis)


class StackDepth(VecEnvWrapper):
    """Stacks the last ``depth`` frames, whatever the environment's own depth. The first frame fills a new stack."""

    def __init__(self, venv: VecEnv, depth: int) -> None:
        box = _get_box(venv, "StackDepth")
        self.depth = validate_count("StackDepth's depth", depth)
        self._axis = get_channel_axis(box.shape) - len(box.shape)  # From the end, so it suits batches too.
        self._channels = box.shape[self._axis] // stacked_frames(venv)
        super().__init__(venv, spaces.Box(self._fill_stack(box.low), self._fill_stack(box.high), dtype=box.dtype.type))
        self._stacks = self._fill_stack(np.zeros((self.num_envs, *box.shape), box.dtype))

    def reset(self) -> np.ndarray:
        self._stacks = self._fill_stack(self.venv.reset())
        return self._stacks.copy()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        before, self._stacks = self._stacks, self._push_frame(self._stacks, observations)
        for env_index in dones.nonzero()[0].tolist():
            if "terminal_observation" in infos[env_index]:
                infos[env_index]["terminal_observation"] = self._push_frame(
                    before[env_index], infos[env_index]["terminal_observation"]
                )
            self._stacks[env_index] = self._fill_stack(np.asarray(observations)[env_index])
        return self._stacks.copy(), rewards, dones, infos

    def get_state(self) -> dict[str, Any]:
        return {"stacks": self._stacks.copy()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._stacks[...] = state["stacks"]

    def _get_newest_frame(self, observations: Any) -> np.ndarray:
        return np.split(observations, [-self._channels], self._axis)[1]

    def _fill_stack(self, observations: Any) -> np.ndarray:
        return np.concatenate([self._get_newest_frame(observations)] * self.depth, self._axis)

    def _push_frame(self, stacks: np.ndarray, observations: Any) -> np.ndarray:
        kept = np.split(stacks, [self._channels], self._axis)[1]
        return np.concatenate([kept, self._get_newest_frame(observations)], self._axis)
