"""Self-play's settings and spec."""

import math
from typing import Annotated, Any

from gymnasium import spaces
from pydantic import BeforeValidator, Field

from sb3_lab.config.fields import Count, CountOrZero, NonNegative, Switch
from sb3_lab.config.learners import FINITE
from sb3_lab.config.values import parse_if_string
from sb3_lab.dqn.config import DQNConfig
from sb3_lab.registry import AlgorithmSpec, Task

BOARD_KEY = "observation"
BOARD_SIDES = range(5, 26)
BOARD_EXTRACTOR = "sb3_lab.algorithms.selfplay.board.BoardExtractor"


class SelfPlayConfig(DQNConfig):
    pool: Annotated[dict[str, NonNegative] | None, BeforeValidator(parse_if_string)] = None
    frozen_copies: Annotated[Count, Field(le=100)] = 3
    freeze_interval: Count = 20_000
    negamax: Switch = "auto"
    exploration_temperature: NonNegative = 0.0
    random_opening: CountOrZero = 0


def get_board_shape(space: spaces.Space[Any]) -> tuple[int, ...] | None:
    """Rows, columns and planes, if the observation is such an array and at most a mask."""
    if isinstance(space, spaces.Dict) and space.spaces.keys() - {"action_mask"} == {BOARD_KEY}:
        space = space[BOARD_KEY]
    return space.shape if isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 3 else None


def _is_unit_bounded(part: spaces.Space[Any]) -> bool:
    """Categories are one-hot."""
    if isinstance(part, spaces.Box):
        return bool((part.low >= -1).all() and (part.high <= 1).all())
    return part.shape is not None


def build_default_preset(task: Task) -> dict[str, Any]:
    """Derive ``n_timesteps``, ``n_envs`` and the network from the observation's size."""
    space = task.observation_space
    parts = [part for key, part in space.items() if key != "action_mask"] if isinstance(space, spaces.Dict) else [space]
    size = sum(map(spaces.flatdim, parts))
    default_steps = 400_000 if size < 40 else max(int(round(8e6 * min(100 / size, 1) ** 0.7, -5)), 100_000)
    steps = task.n_timesteps or default_steps
    n_envs = 2 ** int(math.log2(min(max(steps / max(size * 4, 2_000), 4), 256)))
    settings: dict[str, Any] = {
        "n_timesteps": steps,
        "n_envs": n_envs,
        "train_freq": max(64 // n_envs, 1),
        "gradient_steps": max(n_envs // 64, 1),
        "learning_starts": min(steps // 10, 5_000),
        "freeze_interval": max(steps // 20, 1),
        **({"eval_episodes": 20, "final_episodes": 50} if size > 1_000 else {}),
    }
    if size < 40:  # Rare lines of play are learned only if they are played.
        settings |= {"exploration_final_eps": 0.15}
    if not all(map(_is_unit_bounded, parts)):
        settings["normalize"] = {"norm_reward": False}
    shape = get_board_shape(space)
    is_board = shape and all(side in BOARD_SIDES for side in shape[:2]) and "normalize" not in settings
    if is_board and not task.chosen.get("policy"):
        settings["policy_kwargs.features_extractor_class"] = BOARD_EXTRACTOR
    return settings


SELF_PLAY = AlgorithmSpec(
    "self-play",
    "sb3_lab.algorithms.selfplay.self_play:SelfPlayDQN",
    SelfPlayConfig,
    FINITE,
    default_preset=build_default_preset,
    trusted={"features_extractor": ["sb3_lab.algorithms.selfplay.board:BoardExtractor"]},
    checks_steps=True,
    plays_as="dqn",
)
