"""How the steps that ``max_overhead`` allows are divided. Only step counts decide, never times, so a run repeats."""

import math
from dataclasses import dataclass

from sb3_lab.common.envs.batched import get_default_step_limit
from sb3_lab.common.envs.step_counts import StepCounts
from sb3_lab.config.settings import EVALUATIONS_PER_RUN, Config
from sb3_lab.runs.factory import env_stack

DEFAULT_OVERHEAD = 0.2
# Shares of the overhead. The final score gets what is left.
SHARES = {"random_play": 0.1, "diagnosis": 0.025, "export": 0.05, "periodic": 0.35, "refill": 0.5}
MAX_EVALUATION_SHARE = 0.8  # all periodic evaluations, the last included, and the reference's
_UNKNOWN_EPISODE_SHARE = 0.3  # one episode of a task whose time limit is unknown


def get_allowance(config: Config, purpose: str, n_timesteps: int | None = None) -> float:
    """The most steps for ``purpose``. Steps that are cheap have no limit."""
    overhead = config.max_overhead or (DEFAULT_OVERHEAD if config.has_costly_steps else None)
    return int(SHARES[purpose] * overhead * (n_timesteps or config.n_timesteps)) if overhead else math.inf


@dataclass(frozen=True)
class EvaluationBudget:
    """``total_steps`` may be added to training. No episode takes more than ``episode_steps``, over all rows."""

    config: Config
    total_steps: float
    episode_steps: int
    env_kwargs: dict[str, int]  # these cut episodes there, unless the task's own limit does

    @classmethod
    def from_config(cls, config: Config) -> EvaluationBudget | None:
        if config.max_overhead is None:
            return None
        total_steps, spec = config.max_overhead * config.n_timesteps, config.env_spec
        own_limit = (config.env_kwargs | config.eval_env_kwargs).get("max_episode_steps")
        own_limit = own_limit or spec.max_episode_steps or get_default_step_limit(spec)
        row_steps = total_steps / config.min_batch_rows
        if own_limit:
            steps = min(own_limit, MAX_EVALUATION_SHARE * row_steps / (2 if config.reference else 1))
        else:
            steps = min(env_stack.EVALUATION_STEP_LIMIT, _UNKNOWN_EPISODE_SHARE * row_steps)
        steps = max(int(steps), 1)
        env_kwargs = {} if steps == own_limit else {"max_episode_steps": steps}
        return cls(config, total_steps, steps * config.min_batch_rows, env_kwargs)

    @property
    def is_parallel(self) -> bool:
        """Whether several episodes play at once. A team cannot pause a game, which would go on spending steps."""
        return self.config.vec_env != "dummy" and self.config.min_batch_rows == 1

    def count_periodic_episodes(self) -> int:
        evaluation_count = max(self.config.n_timesteps // (self.config.eval_interval or 1), EVALUATIONS_PER_RUN)
        episode_count = int(get_allowance(self.config, "periodic") / evaluation_count / self.episode_steps)
        # Workers play two episodes in the time of one, so they get fewer evaluations of two, if two evaluations fit.
        is_paired = self.is_parallel and self.config.eval_freq is None
        fewest = 2 if is_paired and get_allowance(self.config, "periodic") >= 4 * self.episode_steps else 1
        return min(max(episode_count, fewest), self.config.eval_episodes)

    def get_earliest_evaluation(self, counts: StepCounts) -> float:
        """The training step from which another evaluation is affordable, with room left for the last one."""
        if self.config.eval_freq is not None:
            return 0
        used_steps = counts.by_purpose["evaluation"] + counts.by_purpose["reference"]
        if used_steps + 2 * self.config.eval_episodes * self.episode_steps > MAX_EVALUATION_SHARE * self.total_steps:
            return math.inf
        return self.config.n_timesteps * used_steps / (SHARES["periodic"] * self.total_steps)

    def count_remaining_steps(self, counts: StepCounts) -> float:
        """For the final score. Demonstrations are training data that the user asked for."""
        training_steps = min(counts.by_purpose["training"], self.config.n_timesteps)
        used_steps = counts.by_purpose.total() - counts.by_purpose["demonstrations"] - training_steps
        return self.total_steps * (1 - SHARES["diagnosis"] - SHARES["export"]) - used_steps
