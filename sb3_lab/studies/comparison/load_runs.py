"""Sorting run folders that already exist into groups of equal settings. Nothing that they name is imported."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sb3_lab.config.saved import read_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.record import read_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.studies.comparison.results import FINISHED, CodeRecord, Group, Run, read_run
from sb3_lab.studies.comparison.variants import INCIDENTAL, MAX_VARIANTS, compute_digest, get_code_label

MAX_LABEL_SETTINGS = 3
_MAX_DEPTH = 6  # logs/compare/ENV/runs/VARIANT/ALGO/RUN


def read_groups(paths: Sequence[str | Path]) -> list[Group]:
    folders = {folder.path.resolve(): folder for path in paths for folder in _find_runs(Path(path).expanduser())}
    by_settings: dict[str, tuple[Config, list[Run]]] = {}
    for folder in folders.values():
        config = read_config(folder.config, trust=None)
        with suppress(UserError):  # the seeds of one experiment may have pinned different values
            config = config.changed(read_record(folder).get_auto_settings())
        run = read_run(folder, config.seed, config.n_timesteps)
        by_settings.setdefault(compute_digest([_get_settings(config), _is_warm_started(run)]), (config, []))[1].append(
            run
        )
    configs = [config for config, _ in by_settings.values()]
    check_comparable(configs)
    return [
        Group(f"{_format_label(config, runs, configs)}{suffix}", config, _mark_repeated_seeds(same_code))
        for config, runs in by_settings.values()
        for suffix, same_code in _group_by_code(runs).items()
    ]


def _group_by_code(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs that `compare` trained before and after an edit of the user's code are not samples of one thing."""
    records = [CodeRecord.read(run.folder.path.resolve().parent.parent) for run in runs]
    codes = [record.digests if record else None for record in records]
    if len({compute_digest(code) for code in codes if code is not None}) < 2:
        return {"": runs}
    groups: dict[str, list[Run]] = {}
    for run, code in zip(runs, codes, strict=True):
        groups.setdefault(f" (code {'unknown' if code is None else get_code_label(code)})", []).append(run)
    return groups


def _find_runs(path: Path) -> list[RunDirectory]:
    levels = (path.glob("*/" * depth + "config.yml") for depth in range(_MAX_DEPTH + 1))
    inside = sorted(config.parent for level in levels for config in level)
    return [RunDirectory(folder) for folder in inside] or [RunDirectory.existing(path)]


def check_comparable(configs: Sequence[Config]) -> None:
    if len(envs := sorted({config.env for config in configs})) > 1:
        raise UserError(f"These runs are of {', '.join(envs)}, whose scores do not compare. Give the runs of one.")
    if len(configs) > MAX_VARIANTS:
        raise UserError(f"These runs have {len(configs)} different settings, and {MAX_VARIANTS} is the most.")


def _get_settings(config: Config) -> dict[str, Any]:
    return dict(_flatten_settings({key: value for key, value in config.as_dict().items() if key not in INCIDENTAL}))


def _is_warm_started(run: Run) -> bool:
    return run.folder.initial_model.exists()


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from (
            _flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]
        )


def _format_label(config: Config, runs: Sequence[Run], configs: Sequence[Config]) -> str:
    """The algorithm, and what sets this config apart: in its environment, or among that algorithm's."""
    settings = _get_settings(config)
    keys = {
        key
        for other in configs
        for key in _find_differences(settings, _get_settings(other))
        if other.algo == config.algo or key.startswith("env_kwargs.")
    }
    start = ["warm-started"] * _is_warm_started(runs[0])
    if len(keys) > MAX_LABEL_SETTINGS:
        return f"{config.algo} as in {runs[0].folder}"
    shown = (f"{key.removeprefix('env_kwargs.')}={settings.get(key, 'default')}" for key in sorted(keys))
    return " ".join([config.algo, *shown, *start])


def _find_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> set[str]:
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}


def _mark_repeated_seeds(runs: Sequence[Run]) -> list[Run]:
    """Equal settings and seeds give equal agents, so a repeat would only make the interval look narrower."""
    scored = [run for run in reversed(runs) if run.status == FINISHED]
    counted = {run.seed: run for run in sorted(scored, key=lambda run: len(run.final.returns))}  # most episodes wins
    repeats = [run.status == FINISHED and run is not counted[run.seed] for run in runs]
    return [
        dataclasses.replace(run, status="repeated") if repeat else run
        for run, repeat in zip(runs, repeats, strict=True)
    ]
