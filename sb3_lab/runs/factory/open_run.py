"""A trained agent together with the settings that describe its environment."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sb3_lab.common.datasets.spaces_env import DATASET_ENV
from sb3_lab.config.algorithms import algorithm, get_config_class
from sb3_lab.config.environments import get_canonical_name, get_env_module, import_package
from sb3_lab.config.presets import build_config, preset
from sb3_lab.config.saved import read_config
from sb3_lab.config.settings import Config
from sb3_lab.config.zoo_run import read_zoo_config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.loading import find_model_file, load
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.factory.building import build, make_env
from sb3_lab.storage.classes import Trust, get_trust_entries
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory


class OpenedRun(NamedTuple):
    agent: Any
    config: Config
    find_model_file: Path


def open_run(
    run: str | Path,
    best: bool = False,
    trust: Trust = (),
    env_kwargs: Mapping[str, Any] | None = None,
    env: str | None = None,
    gym_packages: Sequence[str] = (),
) -> OpenedRun:
    """Open a run directory, ours or RL Zoo's, a model file, or the id of a shipped agent, on the CPU.

    ``env_kwargs`` go into the config's ``eval_env_kwargs``, so ``make_env(config, training=False)`` suits the agent.

    :param env: Replaces the run's environment. A model file outside a run needs it.
    """
    file, overrides = find_model_file(run, best), dict(env_kwargs or {})
    directory, trust = (
        RunDirectory(file.parent),
        [*get_trust_entries(trust), *gym_packages, *filter(None, [get_env_module(env or "")])],
    )
    for package in gym_packages:
        import_package(package)
    if zoo := ZooRunDirectory.of(file):
        return _open_zoo_run(zoo, file, trust, overrides, env)
    if env and not (directory.record.exists() or (directory.final_model == file and directory.config.exists())):
        agent = load(file, trust=trust, device="cpu")
        return OpenedRun(agent, _infer_config(agent, get_canonical_name(env), overrides, file), file)
    if not directory.config.is_file():
        raise UserError(f"{file} has no config.yml beside it to say what its environment is. Name that with --env.")
    config = read_config(directory.config, trust, for_playing=True)
    changes = {"device": "cpu", "eval_env_kwargs": config.eval_env_kwargs | overrides}
    agent = load(file, trust=trust, device="cpu")
    if env and config.env == DATASET_ENV:  # The agent keeps its own bounds, which came from the logs.
        config = config.changed(changes, env=get_canonical_name(env), env_kwargs={}, gym_packages=list(gym_packages))
        _check_shapes(agent, config, file)
        return OpenedRun(agent, config, file)
    config = config.changed(changes, env=get_canonical_name(env or config.env))
    return OpenedRun(_refit_agent(agent, config, file) if (overrides or env) else agent, config, file)


def has_settings(file: Path) -> bool:
    return RunDirectory(file.parent).config.is_file() or ZooRunDirectory.of(file) is not None


def _open_zoo_run(
    zoo: ZooRunDirectory, file: Path, trust: Trust, overrides: dict[str, Any], env: str | None
) -> OpenedRun:
    config = read_zoo_config(zoo, trust)
    config = config.changed(
        {"eval_env_kwargs": config.eval_env_kwargs | overrides}, env=get_canonical_name(env or config.env)
    )
    with closing(make_env(config, 1, training=False)) as venv:
        return OpenedRun(load(file, trust=trust, device="cpu", env=venv), config, file)


def _infer_config(agent: Any, env: str, overrides: dict[str, Any], file: Path) -> Config:
    """The plain environment if the agent fits that, else the one of its preset, as Atari's games need."""
    spec, changes = algorithm(type(agent)), {"device": "cpu", "seed": agent.seed}
    plain = build_config(None, spec, env, changes | {"env_kwargs": overrides})
    if (spaces := _get_spaces(plain)) == agent.env_spaces:
        return plain
    default = preset(spec.get_learner_class(), env, params=changes, env_kwargs=overrides).pinned()
    if _get_spaces(default) == agent.env_spaces:
        return default
    mismatch = (
        f"{file} takes {agent.env_spaces[0]} and gives {agent.env_spaces[1]}; {env} has {spaces[0]} and {spaces[1]}"
    )
    hint = "Check --env and --env-kwargs. If it was wrapped, give --env module:function, for one that wraps it."
    raise UserError(f"{' '.join(mismatch.split())}. {hint}")


def _get_spaces(config: Config) -> tuple[Any, Any]:
    with closing(make_env(config, 1, training=False)) as env:
        return env.observation_space, env.action_space


def _check_shapes(agent: Any, config: Config, file: Path) -> None:
    saved, expected = ([space.shape for space in pair] for pair in (agent.env_spaces, _get_spaces(config)))
    if saved != expected:
        raise UserError(f"{file} has observations and actions of shapes {saved}, but {config.env} has {expected}.")


def _refit_agent(agent: Any, config: Config, file: Path) -> Any:
    """Some weights fit other spaces than they were trained on, such as a board of any size."""
    if _get_spaces(config) == agent.env_spaces:
        return agent
    if name := config.algorithm.plays_as:
        settings = get_config_class(algorithm(name))
        shared = {key: value for key, value in config.as_dict().items() if key in settings.model_fields}
        config = settings.checked(shared | {"algo": name}).bound(algorithm(name), config.supplied)
    refitted = build(config.changed(env_kwargs=config.env_kwargs | config.eval_env_kwargs, vec_env="dummy"))
    refitted.env.close()
    refitted.warm_start(file)
    return refitted
