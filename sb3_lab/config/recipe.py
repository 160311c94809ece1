"""The part of the ``default`` presets that follows from a task's spaces, its episode limit and the number of steps.

The rest is the ``default`` entry of each file in ``zoo_configs``. Nothing here knows a task by name.
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab.common.spaces.structure import ARRAY_SPACES, get_finite_factors, is_grid, is_large_image, iterate_leaves
from sb3_lab.registry import Task

_STANDARD_POLICIES = (None, "MlpPolicy", "CnnPolicy", "MultiInputPolicy")
_LONG_EPISODE = 500
_MAX_DISTRIBUTIONAL_ACTIONS = 64  # past that many actions, the last layer would take most of the time
_BUFFER_BYTES = 2e9
_MANY_INPUTS, _INITIAL_GAMMA = 64, 0.967
_MANY_GOAL_INPUTS = 24
_TARGET_DEVIATION = 0.15  # of an action that runs from -1 to 1
_GOAL_DEVIATION = 0.25  # exploration must find the object before any reward shows where it is
_CONSTRAINED_DEVIATION = 0.05  # the critic values the noisy policy, which must keep further from a constraint


def build_discrete_settings(task: Task) -> dict[str, Any]:
    """A board is cheap to step and has much to be learned, so it gets more steps and fewer updates for each."""
    cells = sum(math.prod(part.shape or ()) for part in _get_observation_parts(task) if is_grid(part))
    default_steps = _clip_to_int(5_000 * cells, 300_000, 2_000_000)
    settings = _build_off_policy_settings(
        task, default_steps, default_updates=_clip_to_int(25e6 / _count_inputs(task), 40_000, 75_000), maximum=1
    )
    if has_custom_policy(task):
        settings |= {"dueling": False}
    if (finite := get_finite_factors(task.action_space)) and finite.combinations > _MAX_DISTRIBUTIONAL_ACTIONS:
        settings |= {"distributional": False}
    # The target network follows after each step of all environments, as far as it would in that many updates.
    updates = settings["gradient_steps"] / settings["train_freq"]
    return (
        settings
        | build_cost_settings(task)
        | {"target_update_interval": settings["n_envs"], "tau": round(1 - 0.98**updates, 4)}
    )


def build_continuous_settings(task: Task) -> dict[str, Any]:
    default_steps = _clip_to_int(
        130_000 * _count_actions(task), 200_000, 700_000 if _count_inputs(task) < _MANY_INPUTS else 600_000
    )
    # Relabeling gives each transition many goals, so a complex goal task reuses it twice as often.
    default_updates = default_steps / 4
    default_steps //= 2 if _is_complex_goal_task(task) else 1
    # A long episode of control costs much to play, and its return varies little.
    evaluation = {"eval_episodes": 5, "final_episodes": 20} if (task.episode_limit or 0) >= _LONG_EPISODE else {}
    # Adam moves every weight alike, so a layer with more inputs is moved further by each update.
    step_size: dict[str, Any] = {"learning_rate": f"lin_{min(0.16 / _count_inputs(task), 1.5e-3):.2g}"}
    settings = (
        step_size
        | _build_off_policy_settings(task, default_steps, default_updates, maximum=2)
        | evaluation
        | build_cost_settings(task)
    )
    # With sparse goal rewards, the values far from the goal matter as much as those near it.
    if "hindsight" not in settings:
        settings["adaptive_atoms"] = True
    # Without these, how soon the agent learns to move an object towards its goal depends heavily on the seed.
    if _is_complex_goal_task(task):
        settings |= {"replay_recency": 0.0} | ({} if has_custom_policy(task) else {"policy_kwargs.net_arch": [128] * 3})
    # Multi-step returns early in training can cause a local optimum.
    if "n_steps" not in settings.keys() | task.chosen.keys():
        settings["n_steps_starts"] = min(settings["n_timesteps"] // 5, 80_000)
    # Among many inputs a long horizon hides an action's effect. With few, a short one only teaches a poor gait.
    is_free = "gamma" not in task.chosen and not task.has_own_update
    if is_free and _count_inputs(task) >= _MANY_INPUTS and settings["gamma"] > _INITIAL_GAMMA:
        settings["initial_gamma"] = _INITIAL_GAMMA
    return settings


def for_qrdqn(task: Task) -> dict[str, Any]:
    """SB3 has no n-step returns for a Dict."""
    return {"n_steps": 1} if isinstance(task.observation_space, spaces.Dict) else {}


def build_sac_settings(task: Task) -> dict[str, Any]:
    deviation = _GOAL_DEVIATION if _is_complex_goal_task(task) else _TARGET_DEVIATION
    deviation = deviation if task.chosen.get("max_cost") is None else _CONSTRAINED_DEVIATION
    entropy = _count_actions(task) * math.log(deviation * math.sqrt(2 * math.pi * math.e))
    return build_continuous_settings(task) | {"target_entropy": round(entropy, 3)}


def _build_off_policy_settings(
    task: Task, default_steps: int, default_updates: float, maximum: float
) -> dict[str, Any]:
    """A shorter run gets the same updates, up to ``maximum`` for each step. A longer one keeps the default rate."""
    settings: dict[str, Any] = {}
    if has_images(task):
        default_steps, default_updates, maximum = 200_000, 25_000, 0.25
        settings |= {"batch_size": 32, "learning_rate": "lin_3e-4", "bfloat16": "auto"}
    steps = task.n_timesteps or default_steps
    rate = min(default_updates / min(steps, default_steps), maximum)
    n_envs = _choose_n_envs(task, steps, rate)
    observation_bytes = sum(
        math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in _get_observation_parts(task)
    )
    return settings | {
        "n_timesteps": steps,
        "n_envs": n_envs,
        "train_freq": max(round(1 / (rate * n_envs)), 1),
        "gradient_steps": max(round(rate * n_envs), 1),
        "learning_starts": min(steps // 10, 20_000),
        "buffer_size": _clip_to_int(
            _BUFFER_BYTES / max(observation_bytes, 1), 1_000, _clip_to_int(steps, 100_000, 1_000_000)
        ),
        "gamma": round(min(max(1 - 2 / (task.episode_limit or 200), 0.95), 0.993), 4),
        **_build_reward_settings(task, steps),
        "overlap": not task.has_own_update,
        "history_length": 0 if has_images(task) else "auto",
        **_disable_incompatible_settings(task),
    }


def _build_reward_settings(task: Task, steps: int) -> dict[str, Any]:
    """Rare rewards are made up for by relabeling goals where there are any, and otherwise by a longer warm-up."""
    if _uses_hindsight(task):
        return {"hindsight": "auto", "n_steps": 1}
    return {} if "learning_starts" in task.chosen else {"max_warmup_steps": 3 * steps // 4}


def _uses_hindsight(task: Task) -> bool:
    can_relabel = "hindsight" in task.settings and not task.chosen.get("replay_buffer_class")
    return task.has_goals and can_relabel and task.chosen.get("hindsight", True) not in (False, "false")


def _is_complex_goal_task(task: Task) -> bool:
    return _uses_hindsight(task) and _count_inputs(task) >= _MANY_GOAL_INPUTS


def build_cost_settings(task: Task) -> dict[str, Any]:
    """Evaluations decide which weights are within ``max_cost``, so they need more episodes."""
    return {} if task.chosen.get("max_cost") is None else {"eval_episodes": 30}


def _choose_n_envs(task: Task, steps: int, rate: float) -> int:
    """Enough to share the cost of a step, and few enough that each plays ten whole episodes."""
    if isinstance(chosen := task.chosen.get("n_envs"), int) and chosen > 0:
        return chosen
    if "episode" in str(task.chosen.get("train_freq")).lower():
        return 1
    maximum = 64 if rate < 1 / 16 else 16
    return 2 ** int(math.log2(_clip_to_int(steps / (10 * min(task.episode_limit or 200, 2_000)), 1, maximum)))


def _disable_incompatible_settings(task: Task) -> dict[str, Any]:
    """Disable the defaults that are incompatible with the user's settings."""
    settings: dict[str, Any] = {}
    if has_custom_policy(task):
        settings |= {"layer_norm": False, "distributional": False, "policy_kwargs": {}, "learning_rate": "lin_1e-3"}
        if "." not in str(task.chosen["policy"]):  # a game's, which is built for its raw observations
            settings |= {"normalize": False}
    elif isinstance(policy_kwargs := task.chosen.get("policy_kwargs"), dict) and "optimizer_class" in policy_kwargs:
        settings |= {"policy_kwargs.optimizer_kwargs": {}}  # they are AdamW's
    if task.chosen.get("replay_buffer_class"):
        settings |= {"n_steps": 1, "replay_recency": 0.0, "learning_starts": max(2 * (task.episode_limit or 0), 1_000)}
    if task.has_own_update:  # which would ignore these, or be misled by them
        settings |= {"scale_rewards": False, "distributional": False, "double": False, "n_steps": 1}
    if task.has_own_update or "scale_rewards" not in task.settings:  # a class of SB3's has none of our switches
        settings |= {"normalize": True, "learning_rate": "lin_1e-3"}
    if task.lists_vec_normalize:
        settings |= {"normalize": False}
    return settings


def has_custom_policy(task: Task) -> bool:
    return task.chosen.get("policy") not in _STANDARD_POLICIES


def _get_observation_parts(task: Task) -> list[spaces.Space[Any]]:
    return [part for _, part in iterate_leaves(task.observation_space) if isinstance(part, ARRAY_SPACES)]


def has_images(task: Task) -> bool:
    return any(map(is_large_image, _get_observation_parts(task)))


def _count_inputs(task: Task) -> int:
    return max(sum(math.prod(part.shape or ()) for part in _get_observation_parts(task)), 1)


def _count_actions(task: Task) -> int:
    return sum(math.prod(part.shape or ()) for _, part in iterate_leaves(task.action_space))


def _clip_to_int(value: float, minimum: int, maximum: int) -> int:
    return int(min(max(value, minimum), maximum))
