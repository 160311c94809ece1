"""Scoring an agent on a batch of environments, without a trace on its training."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_lab.common.collection.costs import COST_KEY
from sb3_lab.common.envs.step_counts import (
    FAILURE_KEY,
    FAILURE_WINDOW,
    MAX_FAILURES,
    get_recorded_steps,
    stop_at_deadline,
)
from sb3_lab.common.evaluation import Episode, play_episodes
from sb3_lab.config.settings import Config
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.runs.evaluation.aec_matches import Arena
from sb3_lab.runs.evaluation.budget import EvaluationBudget
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import (
    COST,
    Measure,
    compute_mean_measure,
    compute_task_measure,
    info_measures,
    is_rated,
)
from sb3_lab.runs.evaluation.seeding import fork_global_rngs, seed_each_episode
from sb3_lab.runs.factory import env_stack

# An episode that exceeds the default step limit may be long rather than endless, so one gets this multiple of it.
STEP_LIMIT_FACTOR = 10
MAX_REPLAYS = 2  # of an episode that an exception truncated, whose return would be biased


def get_periodic_seed(config: Config) -> int:
    """Far from the training environments' ``seed + i``. Every evaluation of a run plays from this same seed."""
    return ((config.seed or 0) + 700_000_000) % 2**31


def get_final_seed(config: Config) -> int:
    """Used neither for training nor for choosing the best model."""
    return ((config.seed or 0) + 1_400_000_000) % 2**31


class Evaluator:
    """Plays the same ``episodes`` episodes, which depend on ``seed`` alone, each time it is called."""

    def __init__(self, config: Config, episodes: int, seed: int, budget: EvaluationBudget | None = None) -> None:
        self._config, self._episodes, self._seed = config, episodes, seed
        self._limit = env_stack.EVALUATION_STEP_LIMIT if env_stack.is_unlimited(config) else None
        self._budget, self._is_limit_final = budget, budget is not None
        self._env_kwargs = budget.env_kwargs if budget else {}
        self._limit = self._env_kwargs.get("max_episode_steps", self._limit)
        self._n_envs = 1 if budget and not (budget.is_parallel and episodes) else _choose_env_count(config, episodes)
        self._arena: Arena | None = None

    @functools.cached_property
    def env(self) -> Any:
        """Opened on first use, and again after `close`."""
        return self._make_env(self._n_envs, self._env_kwargs)

    def __call__(self, agent: Any) -> Evaluation:
        played = self._play_with_replays(agent, 0, self._episodes)
        if self._count_cut(played) and not self._is_limit_final and self._raise_limit(agent):
            played = self._play_with_replays(agent, 0, self._episodes)
        return self.summarize(agent, played)

    def play_within(self, agent: Any, max_steps: float, deadline: float | None) -> list[Episode]:
        """Play the first episodes, for as long as another of full length fits. Call it inside `count_steps`."""
        assert self._budget
        played, last_start = list[Episode](), get_recorded_steps() + max_steps - self._budget.episode_steps
        with stop_at_deadline(deadline):
            while len(played) < self._episodes and get_recorded_steps() <= last_start:
                affordable_count = (last_start - get_recorded_steps()) // self._budget.episode_steps + 1
                count = int(min(affordable_count, self._n_envs, self._episodes - len(played)))
                played += self._play_with_replays(agent, len(played), count, last_start)
        return played

    def _play_with_replays(
        self, agent: Any, first_index: int, episodes: int, last_start: float = math.inf
    ) -> list[Episode]:
        """An episode that fails at once is replayed until the instance raises the exception as persistent."""
        played = self._play(agent, self.env, episodes, self._seed + first_index)
        for index, attempt in itertools.product(range(episodes), range(MAX_FAILURES)):
            is_affordable = attempt < MAX_REPLAYS and get_recorded_steps() <= last_start
            if FAILURE_KEY in played[index].info and (
                is_affordable or played[index].length * MAX_FAILURES < FAILURE_WINDOW
            ):
                [played[index]] = self._play(agent, self.env, 1, self._seed + first_index + index)
        return played

    def summarize(self, agent: Any, played: list[Episode]) -> Evaluation:
        config, cut_count = self._config, self._count_cut(played)
        if not all(math.isfinite(episode.reward) for episode in played):
            raise DivergenceError(f"{config.env} gave a non-finite reward during evaluation.")
        if cut_count:
            warnings.warn(f"Evaluation cuts off episodes of {config.env} after {self._limit:,} steps.", stacklevel=1)
        evaluation = summarize_episodes(
            config, played, config.monitor_kwargs.info_keywords if config.monitor_kwargs else ()
        )
        return dataclasses.replace(evaluation, measure=self._rate(agent) or evaluation.measure, cut_episodes=cut_count)

    def close(self) -> None:
        if env := vars(self).pop("env", None):
            env.close()
        if self._arena:
            self._arena.close()
            self._arena = None

    def _make_env(self, n_envs: int, env_kwargs: dict[str, Any]) -> Any:
        env = env_stack.make_env(self._config, n_envs, self._seed, training=False, env_kwargs=env_kwargs)
        return seed_each_episode(env)

    def _play(self, agent: Any, env: Any, episodes: int, seed: int) -> list[Episode]:
        epsilon = getattr(self._config, "eval_epsilon", 0.0)
        env.seed(seed)
        with separate_randomness(agent, seed), _use_exploration_rate(agent, epsilon):
            return play_episodes(agent, env, episodes, deterministic=not epsilon)

    def _rate(self, agent: Any) -> Measure | None:
        """In a PettingZoo game the episodes are against random play, which says little once that is beaten."""
        if not (is_rated(self._config) and self.env.has_attr("make_game")):
            return None
        self._arena = self._arena or Arena(self.env.get_attr("make_game", 0)[0], self._episodes, self._seed)
        with separate_randomness(agent, self._seed):
            return self._arena.rate(agent)

    def _count_cut(self, played: list[Episode]) -> int:
        at_limit = (episode for episode in played if self._limit and episode.length >= self._limit)
        return sum(episode.info.get("TimeLimit.truncated", False) for episode in at_limit)

    def _raise_limit(self, agent: Any) -> bool:
        """Play one episode with a higher step limit, and adopt that limit if the episode then terminates."""
        assert self._limit
        env_kwargs = {"max_episode_steps": (limit := STEP_LIMIT_FACTOR * self._limit)}
        if self._config.max_env_instances:
            self.close()
        with closing(self._make_env(1, env_kwargs)) as env:
            [episode] = self._play(agent, env, 1, self._seed)
        self._is_limit_final = episode.length >= self._limit
        if not self._limit <= episode.length < limit:
            return False
        self.close()
        self._env_kwargs, self._limit = env_kwargs, limit
        return True


def summarize_episodes(config: Config, episodes: Sequence[Episode], info_keywords: Sequence[str] = ()) -> Evaluation:
    returns, lengths, infos, step_costs = zip(*episodes, strict=True)
    costs = None if all(cost is None for cost in step_costs) else np.array([cost or 0.0 for cost in step_costs])
    measures = info_measures([key for key in info_keywords if key != COST_KEY or costs is None], infos)
    if costs is not None:
        measures += (compute_mean_measure(COST.name, costs),)
    measure = compute_task_measure(config.env, config.env_kwargs | config.eval_env_kwargs, infos)
    return Evaluation(
        np.array(returns),
        np.array(lengths),
        measure,
        info_measures=measures,
        costs=costs,
        max_cost=getattr(config, "max_cost", None),
    )


@contextmanager
def _use_exploration_rate(agent: Any, epsilon: float) -> Iterator[None]:
    if not epsilon:
        yield
        return
    before, agent.exploration_rate = agent.exploration_rate, epsilon
    try:
        yield
    finally:
        agent.exploration_rate = before


def score(agent: Any, config: Config, episodes: int | None = None, seed: int | None = None) -> Evaluation:
    """Score ``agent`` once; by default over the config's ``final_episodes``, on fresh seeds."""
    seed = get_final_seed(config) if seed is None else seed
    with closing(Evaluator(config, episodes or config.final_episodes, seed)) as scorer:
        return dataclasses.replace(scorer(agent), exact_return=_compute_exact_return(agent, scorer.env))


def _compute_exact_return(agent: Any, env: VecEnv) -> float | None:
    """``None`` unless the environment publishes its transitions, as FrozenLake and Taxi do."""
    if not isinstance(env.observation_space, spaces.Discrete):
        return None
    from sb3_lab.algorithms.baselines.exact import exact_score

    try:
        return exact_score(agent, env)
    except UserError:
        return None


def _choose_env_count(config: Config, episodes: int) -> int:
    """The fewest environments that need no more rounds than the most would."""
    rounds = -(-episodes // (config.n_eval_envs or config.game.n_eval_envs))
    return -(-episodes // rounds)


@contextmanager
def separate_randomness(agent: Any, seed: int) -> Iterator[None]:
    """Seed the generators of ``agent`` and the global ones, and restore their states on exit."""
    generators = [value for value in vars(agent).values() if isinstance(value, np.random.Generator)]
    with ExitStack() as stack:
        for index, generator in enumerate([*generators, agent.action_space.np_random]):
            rng = generator.bit_generator
            stack.callback(setattr, rng, "state", rng.state)
            rng.state = type(rng)([seed, index]).state
        if agent.device.type != "cpu":
            backend = torch.get_device_module(agent.device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(agent.device), agent.device)
            with torch.accelerator.device_index(agent.device.index):
                backend.manual_seed(seed)
        stack.enter_context(fork_global_rngs(seed))
        yield
