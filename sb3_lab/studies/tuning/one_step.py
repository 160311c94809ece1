"""Shorter trials for a task whose episodes all end after one step, such as a contextual bandit."""

from collections.abc import Collection
from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import get_seat_count, open_single_env

# With no next state, these have no effect on what is learned.
HORIZON_SETTINGS = (
    "gamma",
    "initial_gamma",
    "gae_lambda",
    "n_steps",
    "tau",
    "target_update_interval",
    "exploration_duration",
)
# With no bootstrapping and 500 evaluation episodes, a setting's score varies little between seeds.
SELECTION_SEEDS, REPORT_SEEDS = 1, 3
_PROBE_EPISODES = 100
_EVALUATION_EPISODES = 500
_LENGTH_DIVISOR, _UPDATE_DIVISOR = 10, 4


def is_one_step_task(config: Config) -> bool:
    """Any other task is found out at its first step. One with action masks is not stepped."""
    with open_single_env(config) as env:
        env.action_space.seed(0)
        for seed in range(_PROBE_EPISODES):
            observation, info = env.reset(seed=seed)
            keys = {*info, *(observation if isinstance(observation, dict) else ())}
            if env.has_wrapper_attr("action_masks") or keys & {"action_mask", "action_masks"}:
                return False
            seat_actions = [env.action_space.sample() for _ in range(get_seat_count(env))]
            if not env.step(seat_actions or env.action_space.sample())[2]:
                return False
    return True


def get_trial_budget(config: Config, fixed: Collection[str]) -> dict[str, Any]:
    """A preset's length and update rate allow for bootstrapping, and its ten episodes would be ten samples."""
    budget = {"eval_episodes": _EVALUATION_EPISODES, "history_length": 0, "double": False}  # two that only cost time
    if "n_timesteps" not in fixed:
        budget |= {name: getattr(config, name, 0) // _LENGTH_DIVISOR for name in ("n_timesteps", "learning_starts")}
        if (gradient_steps := getattr(config, "gradient_steps", 0)) > 1:
            budget["gradient_steps"] = max(gradient_steps // _UPDATE_DIVISOR, 1)
    return {name: value for name, value in budget.items() if hasattr(config, name) and name not in fixed}
