"""The settings of a run in which one policy takes every seat of a PettingZoo game."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from sb3_lab.common.envs.batched import is_batched
from sb3_lab.common.multiagent.registry import SeatEnvCreator
from sb3_lab.config.settings import Config
from sb3_lab.config.tasks import get_env_kwargs, get_seat_count, open_single_env
from sb3_lab.errors import UserError
from sb3_lab.registry import Task

_MAX_STEP_FACTOR = 3


def get_team_settings(config: Config, is_self_play: bool) -> dict[str, Any]:
    """``shared_policy`` and ``seat_index`` as a probe of the game decides them. Empty unless it is a team."""
    with suppress(UserError):  # building the environment reports the error
        is_batched(config.env_spec, get_env_kwargs(config))  # calls a user's function, which may import PettingZoo
        if isinstance(config.env_spec.entry_point, SeatEnvCreator) and config.shared_policy is not False:
            probed = config if is_self_play or config.shared_policy else config.changed(shared_policy="auto")
            with open_single_env(probed) as env:
                if get_seat_count(env):
                    return {"shared_policy": not is_self_play, "seat_index": env.get_wrapper_attr("has_seat_index")}
    return {}


def build_team_defaults(build_defaults: Callable[[Task], Mapping[str, Any]], task: Task) -> Mapping[str, Any]:
    """``n_envs`` counts games, but the learner gets a row for each seat, and each row is a timestep."""
    defaults = build_defaults(task)
    if not task.seat_count or not {"n_envs", "n_timesteps"} <= defaults.keys():
        return defaults
    game_count = task.chosen.get("n_envs")
    if not isinstance(game_count, int):
        game_count = max(round(defaults["n_envs"] / task.seat_count), 1)
    steps = task.n_timesteps or defaults["n_timesteps"] * min(task.seat_count, _MAX_STEP_FACTOR)
    chosen = {**task.chosen, "n_envs": game_count * task.seat_count}
    return {**build_defaults(dataclasses.replace(task, n_timesteps=steps, chosen=chosen)), "n_envs": game_count}
