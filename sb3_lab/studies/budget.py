"""The step budget of a slow environment. A study measures the step once, so that all its runs are comparable."""

import math
from typing import Any

from sb3_lab.config.settings import Config

TRIAL_EVALUATIONS = 5


type Timing = tuple[float, str]  # the seconds of a step, and the vec_env that suits it


def measure_timing(config: Config) -> Timing:
    from sb3_lab.runs.training.planning import measure_step  # which imports torch

    return measure_step(config) if config.step_seconds is None else (config.step_seconds, "dummy")


def plan_budget(config: Config, timing: Timing, is_trial: bool = False) -> dict[str, Any]:
    """Return the settings that `train` would pin for a costly step."""
    from sb3_lab.runs.evaluation.budget import MAX_EVALUATION_SHARE, EvaluationBudget
    from sb3_lab.runs.training.planning import plan_run

    planned = plan_run(config, None, timing)
    if is_trial and "eval_episodes" not in config.explicit_names and (budget := EvaluationBudget.from_config(planned)):
        # A trial has no final score, so its evaluations get those steps too, at intervals that pruning can compare.
        episode_count = max(int(MAX_EVALUATION_SHARE * budget.total_steps / budget.episode_steps), 1)
        interval = planned.eval_freq or math.ceil(planned.n_timesteps / min(episode_count, TRIAL_EVALUATIONS))
        episodes = max(episode_count // math.ceil(planned.n_timesteps / interval), 1)
        planned = planned.changed(eval_freq=interval, eval_episodes=min(episodes, config.eval_episodes))
    settings = config.as_dict()
    return {
        name: value for name, value in planned.as_dict().items() if value != settings[name] or name == "eval_episodes"
    }
