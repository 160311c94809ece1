"""The Labyrinth runs in a log directory, with their scores. Nothing that they name is imported."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

from sb3_lab.config.environments import get_canonical_name
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.spec import LABYRINTH
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from sb3_lab_envs.registry import GAMES

MAX_RUNS = 50
_MAX_DEPTH = 6  # logs/compare/ENV/runs/VARIANT/ALGO/RUN


class ListedRun(NamedTuple):
    model_file: Path
    mtime_ns: int
    score: str


def list_runs(log_directory: Path, best: bool) -> list[ListedRun]:
    """The newest first. Those that are still training offer their best model so far."""
    levels = (log_directory.glob("*/" * depth + "config.yml") for depth in range(_MAX_DEPTH + 1))
    models = {}
    for run in (RunDirectory(config.parent) for level in levels for config in level):
        choices = (run.best_model, run.final_model) if best else (run.final_model, run.best_model)
        with contextlib.suppress(StopIteration, OSError):
            file = next(filter(Path.is_file, choices))
            models[file] = file.stat().st_mtime_ns
    runs: list[ListedRun] = []
    for file in sorted(models, key=models.__getitem__, reverse=True):
        if len(runs) < MAX_RUNS and (score := _format_score(file, models[file])) is not None:
            runs.append(ListedRun(file, models[file], score))
    return runs


@functools.lru_cache(maxsize=4096)
def _format_score(model_file: Path, mtime_ns: int) -> str | None:
    """None unless it is a readable run of Labyrinth. ``mtime_ns`` is part of the cache key."""
    directory = RunDirectory(model_file.parent)
    try:
        config, evaluations = read_config(directory.config, trust=None), read_evaluations(directory.evaluations)
    except UserError, OSError:
        return None
    if (env_id := get_canonical_name(config.env)) not in LABYRINTH.envs:
        return None
    if not evaluations:
        return "not evaluated"
    is_best = model_file == directory.best_model
    measure = (max(evaluations, key=lambda evaluation: evaluation.merit) if is_best else evaluations[-1]).measures[0]
    rules = {
        "opponent": "greedy",
        "players": 2,
        **GAMES[env_id].defaults,
        **config.env_kwargs,
        **config.eval_env_kwargs,
    }
    rivals = {1: "alone", 2: f"against {rules['opponent']}"}.get(rules["players"])
    rivals = rivals or f"against {rules['opponent']} among {rules['players']} players"
    return f"{measure.brief} {rivals} on {rules['size']}x{rules['size']}" + ", at its best" * is_best
