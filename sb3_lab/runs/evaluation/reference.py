"""The user's controller, scored on the same episodes as the agent."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import gymnasium as gym

from sb3_lab.common.collection.costs import accumulate_cost
from sb3_lab.common.envs.channels import Worker, close_workers
from sb3_lab.common.envs.step_counts import count_steps, record_steps
from sb3_lab.common.evaluation import Episode
from sb3_lab.common.multiagent.team_env import TeamEnv
from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.config.imports import get_reference
from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import get_seat_count
from sb3_lab.errors import UserError, is_user_code_error
from sb3_lab.runs.evaluation.budget import EvaluationBudget
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.measures import Measure, compute_mean_measure
from sb3_lab.runs.evaluation.scoring import Evaluator, get_final_seed
from sb3_lab.runs.evaluation.seeding import fork_global_rngs
from sb3_lab.runs.factory.env_stack import limit_env_count, make_raw_env
from sb3_lab.runs.factory.placement import count_workers, make_worker_preparation


def score_reference(
    config: Config, episodes: int | None = None, seed: int | None = None, budget: EvaluationBudget | None = None
) -> Evaluation:
    """Score ``config.reference`` on the episodes that `score` gives an agent for the same arguments, in their order."""
    seed = get_final_seed(config) if seed is None else seed
    with (
        closing(_ReferenceScorer(config, episodes or config.final_episodes, seed, budget)) as scorer,
        count_steps("reference"),
    ):
        return scorer(get_reference(config))


def score_within_budget(
    agent: Any, budget: EvaluationBudget, seed: int, max_steps: float, deadline: float | None = None
) -> tuple[Evaluation, Evaluation | None] | None:
    """Score ``agent`` and any reference on the same episodes, as many as fit in ``max_steps``. None if none does."""
    config, episode_count, reference_episodes = budget.config, budget.config.final_episodes, list[Episode]()
    if config.reference:
        max_steps /= 2
        halfway = deadline and (time.perf_counter() + deadline) / 2
        with closing(_ReferenceScorer(config, episode_count, seed, budget)) as controller, count_steps("reference"):
            reference_episodes = controller.play_within(get_reference(config), max_steps, halfway)
        episode_count = len(reference_episodes)
    with closing(Evaluator(config, episode_count, seed, budget)) as scorer, count_steps("final_score"):
        if not (played := scorer.play_within(agent, max_steps, deadline)):
            return None
        reference = controller.summarize(None, reference_episodes[: len(played)]) if config.reference else None
        return scorer.summarize(agent, played), reference


def compute_paired_difference(evaluation: Evaluation, reference: Evaluation) -> Measure:
    """The agent's return minus the reference's in the same episode: the mean, with its interval."""
    return compute_mean_measure("return_difference", evaluation.returns - reference.returns)


def summarize_reference(evaluation: Evaluation, reference: Evaluation) -> dict[str, Any]:
    """The comparison as ``run.json`` and ``evaluate --json`` hold it."""
    difference = compute_paired_difference(evaluation, reference)
    return reference.as_json() | {"difference": difference.value, "difference_ci95": difference.ci95}


class _ReferenceScorer(Evaluator):
    """With workers, each holds a copy of this scorer and plays whole episodes: a controller may read its instance."""

    _workers: Sequence[Worker] = ()

    def close(self) -> None:
        super().close()
        close_workers(self._workers)
        self._workers = ()

    @functools.cached_property
    def env(self) -> Any:
        return None if self._start_workers() else self._make_env(1, self._env_kwargs)

    def _start_workers(self) -> bool:
        config = self._config
        count = count_workers(config, limit_env_count(config, self._n_envs), training=False)
        self._workers = [Worker() for _ in range(count if count > 1 else 0)]
        with suppress(Exception):  # this process then plays, and reports any fault
            for worker in self._workers:
                worker.start(_open_scorer, make_worker_preparation(config), config, self._env_kwargs)
            if self._workers and not any(worker.fetch()[1] for worker in self._workers):
                return True
        self.close()
        return False

    def _make_env(self, n_envs: int, env_kwargs: dict[str, Any]) -> gym.Env:
        return make_raw_env(self._config, env_kwargs)

    def _play(self, agent: Any, env: Any, episodes: int, seed: int) -> list[Episode]:
        played: list[Episode] = []
        while env is None and (workers := self._workers[: episodes - len(played)]):
            for index, worker in enumerate(workers, len(played)):
                worker.submit(_play_in_worker, seed + index)
            results = [worker.fetch()[0] for worker in workers]
            played += (finished := list(itertools.takewhile(bool, results)))
            record_steps(sum(episode.length for episode in results if episode))
            if len(finished) < len(results):  # after an exception or a lost worker, this process plays the rest
                self.close()
                env = self.env = self._make_env(1, self._env_kwargs)
        return played + [self._play_episode(agent, env, seed + index) for index in range(len(played), episodes)]

    def _play_episode(self, reference: Any, env: gym.Env, seed: int) -> Episode:
        with fork_global_rngs(seed):
            observation, info = env.reset(seed=seed)
            controller = self._make_controller(reference, env)
            cost, done = None, False
            while not done:
                action = self._call(controller, observation, "observation")
                observation, _, terminated, truncated, info = env.step(action)
                record_steps(get_seat_count(env) or 1)
                cost, done = accumulate_cost(cost, info), terminated or truncated
        info = info | {"TimeLimit.truncated": truncated and not terminated}
        return Episode(float(info["episode"]["r"]), int(info["episode"]["l"]), info, cost)

    def _make_controller(self, reference: Any, env: gym.Env) -> Any:
        if not isinstance(team := env.unwrapped, TeamEnv):
            return self._call(reference, env, "env") if isinstance(reference, type) else reference
        controllers = dict.fromkeys(team.parallel_env.possible_agents, reference)
        for agent in controllers if isinstance(reference, type) else ():
            kwargs = {"agent": agent} if "agent" in get_signature(reference).parameters else {}
            controllers[agent] = self._call(functools.partial(reference, **kwargs), team.parallel_env, "env")
        return lambda _: {
            agent: self._call(controllers[agent], observation, "observation")
            for agent, observation in team.observations.items()
        }

    def _call(self, function: Callable[[Any], Any], argument: Any, parameter: str) -> Any:
        try:
            result = function(argument)
        except TypeError as error:
            if is_user_code_error(error):
                raise
            raise UserError(
                f"reference={self._config.reference!r} cannot be called with one argument, {parameter}: {error}. "
                "Expected a function of the observation, or a class with __init__(self, env) and "
                "__call__(self, observation)."
            ) from None
        if result is None:
            raise UserError(f"reference={self._config.reference!r} returned None; expected an action.")
        return result

    def _rate(self, agent: Any) -> None:
        return None


def _open_scorer(prepare: Callable[[], None], config: Config, env_kwargs: dict[str, Any]) -> _ReferenceScorer:
    prepare()
    scorer = _ReferenceScorer(config, 1, 0)
    with fork_global_rngs(get_final_seed(config)):
        scorer.env = make_raw_env(config, env_kwargs)
    return scorer


def _play_in_worker(scorer: _ReferenceScorer, seed: int) -> Episode:
    return scorer._play_episode(get_reference(scorer._config), scorer.env, seed)
