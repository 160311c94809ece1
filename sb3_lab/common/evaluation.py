"""Evaluation that passes action masks, whichever way the environment gives them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_lab.common.collection.costs import COST_KEY, accumulate_cost
from sb3_lab.common.envs.gymnasium_vec_env import adapt_vector_env
from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.common.envs.step_counts import record_steps
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.multiagent.team_vec_env import TeamVecEnv, count_env_instances
from sb3_lab.common.spaces.nesting import flatten_env
from sb3_lab.masks import FlatActions, MaskReader
from sb3_lab_envs.agents import accepts_keyword


class Episode(NamedTuple):
    reward: float
    length: int
    info: dict[str, Any]  # of the last step
    cost: float | None = None  # the sum of info["cost"], if any step had one


def _vectorize(env: gym.Env | VecEnv) -> VecEnv:
    env = flatten_env(adapt_vector_env(env), keeps_tuples=True)
    return env if isinstance(env, VecEnv) else LeanVecEnv([lambda: env])


class MaskTracker(VecEnvWrapper):
    """Keeps the masks of the latest observations in ``masks``."""

    def __init__(self, env: gym.Env | VecEnv) -> None:
        super().__init__(venv := _vectorize(env))
        self._reader = MaskReader(venv, joins=False)
        self.masks: np.ndarray | None = None
        self.paused_indices: set[int] = set()  # environments that take no real step

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self.masks = self._reader.current(observations)
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        record_steps(self.num_envs - len(self.paused_indices))
        self.masks, _ = self._reader.after_step(observations, dones, infos)
        return observations, rewards, dones, infos


class MaskedAgent:
    """A proxy for ``model`` that passes the masks of ``env`` to its ``predict``, if that accepts them."""

    def __init__(self, model: Any, env: MaskTracker) -> None:
        self._model, self._env = model, env
        self._takes_masks = accepts_keyword(model, "action_masks") and not getattr(model, "ignore_masks", False)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> tuple[np.ndarray, Any]:
        if self._takes_masks and self._env.masks is not None:
            kwargs["action_masks"] = self._env.masks
        return self._model.predict(observation, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def get_mask_factors(model: Any) -> list[int]:
    """The sizes of the parts of the mask that a model acts under: none, one for all actions, or one for each factor."""
    policy, has_masks = getattr(model, "policy", None), getattr(model, "mask_source", None)
    if isinstance(policy, MaskableActorCriticPolicy) or (has_masks and isinstance(policy, ActorCriticPolicy)):
        return FlatActions(model.action_space).factors.tolist()
    return [FlatActions(model.action_space).size] if has_masks else []


def evaluate_policy(
    model: Any, env: gym.Env | VecEnv, *args: Any, **kwargs: Any
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's ``evaluate_policy``, with the same arguments, passing masks to the model."""
    tracked = MaskTracker(env)
    return evaluation.evaluate_policy(MaskedAgent(model, tracked), tracked, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with the same arguments, passing masks to the model."""

    def __init__(self, eval_env: gym.Env | VecEnv, *args: Any, **kwargs: Any) -> None:
        super().__init__(flatten_env(adapt_vector_env(eval_env), keeps_tuples=True), *args, **kwargs)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        model, env = self.model, self.eval_env
        tracked = MaskTracker(env)
        proxy: Any = MaskedAgent(model, tracked)
        if model.get_vec_normalize_env() is not None:
            # SB3 would pair the two stacks of wrappers level by level, and ours now has one more.
            proxy.get_vec_normalize_env = lambda: None
            callbacks.sync_envs_normalization(self.training_env, env)
        self.model, self.eval_env = proxy, tracked
        try:
            return super()._on_step()
        finally:
            self.model, self.eval_env = model, env


@contextmanager
def _allow_pausing(venv: MaskTracker) -> Iterator[Callable[[int], None]]:
    """Yield a function that pauses an environment just after its reset, so that waiting for others takes no steps."""
    base: Any = venv.unwrapped
    if not (hasattr(base, "paused_indices") and base.num_envs == venv.num_envs):
        yield lambda _: None
        return
    base.paused_indices = venv.paused_indices
    try:
        yield venv.paused_indices.add
    finally:
        base.paused_indices = ()


def play_episodes(model: Any, venv: VecEnv, episodes: int, deterministic: bool = True) -> list[Episode]:
    """Reset ``venv`` and play complete episodes.

    Episode ``k`` of the result is from environment ``k % n_envs``, so that short episodes are not overrepresented.
    """
    env, n_envs = MaskTracker(venv), count_env_instances(venv)
    agent, is_team = MaskedAgent(model, env), isinstance(venv.unwrapped, TeamVecEnv)
    normalizer = None if unwrap_vec_normalize(venv) else getattr(model, "_vec_normalize_env", None)  # from training
    episode_indices, returns, lengths = list(range(n_envs)), np.zeros(n_envs), np.zeros(n_envs, dtype=np.int64)
    played: dict[int, Episode] = {}
    costs: dict[int, float | None] = {}
    observations, state, starts = env.reset(), None, np.ones(venv.num_envs, dtype=bool)
    with _allow_pausing(env) as pause:
        for index in range(episodes, n_envs):
            pause(index)
        while len(played) < episodes:
            inputs = normalizer.normalize_obs(observations) if normalizer and normalizer.norm_obs else observations
            actions, state = agent.predict(inputs, state=state, episode_start=starts, deterministic=deterministic)
            observations, rewards, starts, infos = env.step(actions)
            rewards, dones, infos = venv.unwrapped.game_results if is_team else (rewards, starts, infos)  # type: ignore[attr-defined]
            returns += rewards
            lengths += 1
            for index, info in enumerate(infos):
                if COST_KEY in info and IDLE_KEY not in info:
                    costs[index] = accumulate_cost(costs.get(index), info)
            for index in dones.nonzero()[0].tolist():
                if IDLE_KEY in infos[index]:
                    continue
                # A monitor's record is the true score, before any wrapper rescaled it.
                record = infos[index].get("episode", {"r": returns[index], "l": lengths[index]})
                episode = Episode(float(record["r"]), int(record["l"]), infos[index], costs.pop(index, None))
                if episode_indices[index] < episodes:
                    played[episode_indices[index]] = episode
                episode_indices[index] += n_envs
                returns[index] = lengths[index] = 0
                if episode_indices[index] >= episodes:
                    pause(index)
    return [played[index] for index in range(episodes)]
