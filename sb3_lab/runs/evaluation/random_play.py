"""What playing at random scores, against which a run's own scores mean something."""

import contextlib
import math
import time
from typing import Any

from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.common.envs.step_counts import FAILURE_KEY, count_steps, get_recorded_steps
from sb3_lab.common.evaluation import Episode, play_episodes
from sb3_lab.config.settings import Config
from sb3_lab.runs.evaluation.budget import EvaluationBudget, get_allowance
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.scoring import get_periodic_seed, separate_randomness, summarize_episodes
from sb3_lab.runs.factory.env_stack import make_env

N_ENVS = 4
MIN_EPISODES, MAX_EPISODES = 8, 32
MIN_STEPS = 4_000
SECONDS = 3.0  # or as long as one evaluation of the agent takes, if that is longer


class _DeadlineError(Exception):
    pass


class _TimedRandomAgent(RandomAgent):
    deadline = max_steps = math.inf

    def _decide(self, *arguments: Any) -> Any:
        if time.perf_counter() > self.deadline or get_recorded_steps() >= self.max_steps:
            raise _DeadlineError
        return super()._decide(*arguments)


def score_random_play(agent: Any, config: Config, seconds: float = 0.0) -> Evaluation | None:
    """Legal actions drawn uniformly, in environments of their own. None if no round of episodes ends in time.

    Only whole rounds count, since the episodes that end first are not typical. No stream of ``agent`` is disturbed.
    """
    seed, played = get_periodic_seed(config), list[Episode]()
    max_steps, budget = get_allowance(config, "random_play"), EvaluationBudget.from_config(config)
    n_envs = min(N_ENVS, config.n_eval_envs or N_ENVS)
    if not math.isinf(max_steps):  # one round must fit
        n_envs = int(min(max(max_steps // budget.episode_steps, 1), n_envs)) if budget and budget.is_parallel else 1
    with (
        count_steps("random_play"),
        separate_randomness(agent, seed),
        contextlib.closing(
            make_env(config, n_envs, seed, False, env_kwargs=budget.env_kwargs if budget else None)
        ) as env,
    ):
        player = _TimedRandomAgent(env=env)
        with separate_randomness(player, seed), contextlib.suppress(_DeadlineError):
            env.reset()  # one of our games compiles here
            player.max_steps = max_steps
            if not config.has_costly_steps:
                player.deadline = time.perf_counter() + max(seconds, SECONDS)
            while not _has_enough_episodes(played):
                played += play_episodes(player, env, env.num_envs)
    played = [episode for episode in played if FAILURE_KEY not in episode.info]
    if not played or not all(math.isfinite(episode.reward) for episode in played):
        return None
    return summarize_episodes(config, played)


def _has_enough_episodes(played: list[Episode]) -> bool:
    steps = sum(episode.length for episode in played)
    return len(played) >= (MIN_EPISODES if steps >= MIN_STEPS else MAX_EPISODES)
