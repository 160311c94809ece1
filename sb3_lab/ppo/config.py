"""The settings and specs of the PPO classes, and the part of their ``default`` presets that follows from the task."""

import math
from typing import Any

from gymnasium import spaces

from sb3_lab.common.spaces.structure import is_hybrid, iterate_leaves
from sb3_lab.config import recipe, stock
from sb3_lab.config.fields import Count, NonNegative, Switch
from sb3_lab.registry import AlgorithmSpec, Task

_MIN_ITERATIONS = 100  # of collecting and updating, however short the run


class _EngineConfig(stock.OnPolicyConfig):
    lstm_timescale: Count | None = None
    requires_state: bool = False
    max_cost: NonNegative | None = None
    compile: Switch = "auto"
    bfloat16: Switch = False


class PPOConfig(_EngineConfig, stock.PPOConfig):
    pass


class MaskablePPOConfig(_EngineConfig, stock.BufferClassConfig):
    pass


class RecurrentPPOConfig(_EngineConfig, stock.SDEConfig):
    n_steps: Count = 128
    batch_size: Count = 128


def build_settings(task: Task, default_steps: int | None = None, min_n_steps: int = 16) -> dict[str, Any]:
    """A shorter run gets smaller rollouts and minibatches, so that it keeps enough updates."""
    is_continuous = any(
        isinstance(part, spaces.Box) and part.dtype.kind == "f" for _, part in iterate_leaves(task.action_space)
    )
    has_custom_policy = recipe.has_custom_policy(task) and "LstmPolicy" not in str(task.chosen["policy"])
    has_images = recipe.has_images(task)
    steps = task.n_timesteps or (
        500_000 if has_images else default_steps or (2_000_000 if is_continuous else 1_000_000)
    )
    rollout_size = _round_to_power_of_two(steps / _MIN_ITERATIONS, 256, 1_024 if has_images else 4_096)
    n_envs = task.chosen.get("n_envs")
    if not (isinstance(n_envs, int) and n_envs > 0):
        n_envs = _round_to_power_of_two(rollout_size / max(min_n_steps, 64), 1, 64)
    n_steps = task.chosen.get("n_steps")
    if not (isinstance(n_steps, int) and n_steps > 0):
        n_steps = max(rollout_size // n_envs // 8 * 8, min_n_steps)  # so that minibatches are equal
    action_size = sum(math.prod(part.shape or ()) for _, part in iterate_leaves(task.action_space))
    settings: dict[str, Any] = {
        "n_timesteps": steps,
        "n_envs": n_envs,
        "n_steps": n_steps,
        "batch_size": max(n_envs * n_steps // _round_to_power_of_two(n_envs * n_steps // 64, 1, 8), 2),
        "gamma": round(min(max(1 - 4 / (task.episode_limit or 400), 0.9), 0.99), 4),
        # More steps average out the gradient's variance, which grows with `action_size`, but not the critic's bias.
        "gae_lambda": round(1 - min(max(32 * math.sqrt(action_size / steps), 0.03), 0.1), 3),
        "learning_rate": f"lin_{min(max(1.5 / math.sqrt(steps), 3e-4), 1.5e-3):.2g}",
    }
    if is_continuous and not has_custom_policy:  # an entropy bonus would keep the Gaussian from narrowing
        settings |= {"ent_coef": 0.0, "policy_kwargs.log_std_init": -1.0}
    settings |= recipe.build_cost_settings(task)
    if task.chosen.get("max_cost") is not None:  # a cost that is a step function has a gradient only through noise
        settings["ent_coef"] = 0.005
    if is_hybrid(task.action_space):  # an option that is no longer tried never learns its continuous values
        settings["ent_coef"] = 0.03
    if has_images:
        settings |= {"learning_rate": "lin_3e-4", "n_epochs": 4}
    if has_custom_policy:
        settings |= {"policy_kwargs": {}}
    return settings | ({"normalize": False} if task.lists_vec_normalize else {})


def build_recurrent_settings(task: Task) -> dict[str, Any]:
    """Gradients stop at the end of a rollout, so it is long."""
    settings = build_settings(task, default_steps=1_000_000, min_n_steps=128)
    del settings["gae_lambda"]  # a short run needs a long trace too, to assign credit to a distant cue
    if "lstm_timescale" in task.settings:
        settings["lstm_timescale"] = min(task.episode_limit or 200, 200)
    return settings


def _round_to_power_of_two(value: float, minimum: int, maximum: int) -> int:
    return 2 ** int(math.log2(min(max(value, minimum), maximum)))


_RECURRENT_POLICIES = [
    f"sb3_contrib.common.recurrent.policies:Recurrent{name}Policy"
    for name in ("ActorCritic", "ActorCriticCnn", "MultiInputActorCritic")
]
PPO = AlgorithmSpec(
    "ppo",
    "sb3_lab.ppo.ppo:PPO",
    PPOConfig,
    stock.ANY_ACTIONS,
    default_preset=build_settings,
    trusted={"agent": ["sb3_lab.stock:PPO"]},
    drop_in_for="stable_baselines3:PPO",
    checks_steps=True,
)
MASKABLE_PPO = AlgorithmSpec(
    "maskable-ppo",
    "sb3_lab.ppo.ppo:MaskablePPO",
    MaskablePPOConfig,
    stock.ANY_ACTIONS,
    default_preset=build_settings,
    trusted={"agent": ["sb3_lab.stock:MaskablePPO"]},
    drop_in_for="sb3_contrib:MaskablePPO",
    checks_steps=True,
    masks_each_factor=True,
)
RECURRENT_PPO = AlgorithmSpec(
    "ppo-lstm",
    "sb3_lab.ppo.ppo:RecurrentPPO",
    RecurrentPPOConfig,
    stock.ANY_ACTIONS,
    search_space="ppo",
    default_preset=build_recurrent_settings,
    trusted={"policy": _RECURRENT_POLICIES},
    drop_in_for="sb3_contrib:RecurrentPPO",
    checks_steps=True,
)
