"""Wrappers that the package puts around a user's environment, and that the user is not meant to notice."""

import time
from typing import Any, SupportsFloat

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor


class TransparentWrapper(gym.Wrapper):
    """Has no state, and passes attributes on: users take the wrapper at ``venv.envs[0]`` for their own."""

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WRAPPER_ATTRIBUTES or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)


_WRAPPER_ATTRIBUTES = frozenset(vars(gym.Wrapper(gym.Env())))


class EpisodeEnds(TransparentWrapper):
    """Gives ``info["episode"]`` where a wrapper outside the ``Monitor``, such as a ``TimeLimit``, ends an episode."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            monitor = unwrap_wrapper(self.env, Monitor)
            if isinstance(monitor, Monitor) and not is_wrapped(self.env, EpisodicLifeEnv):  # a lost life ends no game
                info = {**info, "episode": _make_episode_info(monitor, info)}
        return observation, reward, terminated, truncated, info


def _make_episode_info(monitor: Monitor, info: dict[str, Any]) -> dict[str, Any]:
    seconds = round(time.time() - monitor.t_start, 6)
    extras = {key: info.get(key) for key in monitor.info_keywords} | monitor.current_reset_info
    return {"r": round(sum(monitor.rewards), 6), "l": len(monitor.rewards), "t": seconds, **extras}
