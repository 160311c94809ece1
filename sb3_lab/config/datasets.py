"""The settings that follow from a run's dataset."""

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.datasets.minari import find_minari_data
from sb3_lab.common.datasets.spaces_env import DATASET_ENV, SpacesEnv, describe_spaces
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.registry import Task
from sb3_lab.storage.datasets import read_dataset

gym.register(DATASET_ENV, SpacesEnv, disable_env_checker=True)  # type: ignore[arg-type]


def load_dataset(settings: Mapping[str, Any]) -> Dataset:
    """The dataset that ``settings`` name. It is read again only if a file has changed."""
    config = Config.checked({"algo": "", "env": "", **{key: settings.get(key) for key in ("dataset", "columns")}})
    path = (find_minari_data(str(config.dataset)) or Path(str(config.dataset)).expanduser()).resolve()
    files = [path, *path.rglob("*")] if path.exists() else []
    signature = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return _read_cached(str(path) if files else str(config.dataset), json.dumps(config.columns), signature)


@functools.lru_cache(maxsize=1)
def _read_cached(source: str, columns: str, signature: object) -> Dataset:
    return read_dataset(source, json.loads(columns))


def describe_missing_env(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `DATASET_ENV`, for a run with a dataset and no environment."""
    if not settings.get("offline"):
        raise UserError(
            f"dataset={settings['dataset']!r} needs --env to go on online, or --offline to learn from it alone."
        )
    dataset = load_dataset(settings)
    limit = {"max_episode_steps": dataset.episode_limit} if dataset.episode_limit else {}
    return {"env_kwargs": describe_spaces(dataset) | limit, "eval_freq": 0}


def has_logged_data(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("dataset") or settings.get("demonstrations"))


def adapt_recipe(task: Task, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A pretrained agent needs no random warm-up, and less exploration."""
    if not has_logged_data(task.chosen):
        return dict(recipe)
    changes: dict[str, Any] = {"learning_starts": 0, "n_steps_starts": 0, "initial_gamma": None}
    changes |= {"exploration_initial_eps": 0.05, "history_length": 0}
    if "target_entropy" in recipe:  # half the standard deviation of each action
        changes["target_entropy"] = round(recipe["target_entropy"] - math.log(2) * spaces.flatdim(task.action_space), 3)
    if task.chosen.get("offline"):
        row_count = len(load_dataset(task.chosen)) if task.chosen.get("dataset") else 0
        changes |= {"n_timesteps": min(max(row_count // 8, 20_000), 100_000), "n_envs": 1}
        changes |= {"train_freq": 1, "gradient_steps": 1, "target_update_interval": 1, "tau": 0.02}
    elif "target_entropy" in recipe:  # Pretraining is too short for the coefficient to fall, so it starts low.
        changes["ent_coef"] = "auto_0.001"
    return dict(recipe) | {name: value for name, value in changes.items() if name in task.settings}
