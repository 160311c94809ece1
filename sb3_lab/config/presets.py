"""From an algorithm, an environment and what the user typed to one checked `Config`."""

import copy
import dataclasses
import difflib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_lab.common.datasets.spaces_env import DATASET_ENV
from sb3_lab.common.multiagent.registry import unwrap_game_creator
from sb3_lab.config.algorithms import PRESET_FOLDER as PRESET_FOLDER
from sb3_lab.config.algorithms import algorithm, get_config_class, has_own_update
from sb3_lab.config.datasets import adapt_recipe, describe_missing_env, has_logged_data
from sb3_lab.config.document import Document, read_document
from sb3_lab.config.entries import Entry, find_entry, get_single_entry, list_entries
from sb3_lab.config.environments import find_spec, get_canonical_name, is_atari, is_registered, name_of
from sb3_lab.config.fields import split_component
from sb3_lab.config.instance_limit import apply_instance_limit
from sb3_lab.config.settings import Config, Place, overlay
from sb3_lab.config.tasks import TASK_SETTINGS, get_batch_settings, inspect_task, select_default_algorithm
from sb3_lab.config.teams import build_team_defaults, get_team_settings
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.registry import AUTO, DEFAULT_ENV, AlgorithmSpec, Task

# What an Atari game gets from an algorithm whose presets have no `atari` entry.
_ATARI = {"env_wrapper": "stable_baselines3.common.atari_wrappers.AtariWrapper", "frame_stack": 4}
_SKIPS_FRAMES = re.compile(r"\b(AtariWrapper|AtariPreprocessing|MaxAndSkipEnv|MaxAndSkipObservation)$")


def preset(
    algo: str | type | None = None,
    env: str | Callable[..., gym.Env] | None = None,
    name: str | None = None,
    *,
    conf: str | Path | None = None,
    params: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Iterable[str] = (),
) -> Config:
    """Return the settings for training ``algo`` on ``env``, as `train` would use them.

    :param algo: A name, ``module:Class`` or a class. None or ``"auto"`` selects the one in ``conf``, else one that
        suits the action space.
    :param env: An id, an ``Env`` class, or a factory function. None selects the one in ``conf``, else the default game.
    :param name: Selects the entry ``ENV@name``. ``"default"`` selects the default recipe even if ``env`` has a preset.
    :param conf: A YAML file whose entry replaces the preset. The classes that it names will be imported.
    :param params: Overrides of individual settings, as in ``-params``.
    :param env_kwargs: Overrides of individual keyword arguments of the environment.
    :param gym_packages: Modules to import so that they register environments or algorithms.
    """
    document = None if conf is None else read_document(conf)
    if env is None and document is None and params and params.get("dataset"):
        env, params = DATASET_ENV, describe_missing_env(params) | dict(params)
    env_id = (
        get_canonical_name(env or _get_document_env(document)) if env is None or isinstance(env, str) else name_of(env)
    )
    supplied = {env_id: env} if callable(env) else {}
    packages = list(dict.fromkeys([*_get_document_packages(document, env_id, name), *gym_packages]))
    env_spec = find_spec(env_id, packages, supplied.get(env_id))
    if not (env or is_registered(env_id) or isinstance(unwrap_game_creator(env_spec.entry_point), type)):
        raise UserError(f"{conf} names the function {env_id}, which no file may call. If yours, add --env {env_id}.")
    changes = {**(params or {}), **{f"env_kwargs.{key}": value for key, value in (env_kwargs or {}).items()}}
    changes |= {"gym_packages": packages} if packages else {}
    atari = is_atari(env_spec)

    entry = _find_user_entry(document, env_id, name, atari) if document else None
    requested = _select_algorithm(entry, algo)
    if callable(env_spec.entry_point):
        is_self_play = requested is not None and "frozen_copies" in get_config_class(requested).model_fields
        changes = get_team_settings(_build_task_config(entry, env_id, changes, supplied), is_self_play) | changes
    chosen = requested or algorithm(select_default_algorithm(_build_task_config(entry, env_id, changes, supplied)))
    if has_logged_data(changes) and chosen.default_preset:  # an environment's own preset starts from random play
        name = name or "default"
    entry = entry or _find_builtin_entry(chosen, env_id, name, atari)
    may_be_batched = not is_registered(env_id) or env_spec.entry_point == env_spec.vector_entry_point
    if may_be_batched and not (document and entry and "n_envs" in entry.settings):
        changes = get_batch_settings(_build_task_config(entry, env_id, changes, supplied)) | changes
    is_default = document is None and (entry is None or entry.env == "default")
    settings = (entry.settings if entry else {}) | (_ATARI if atari and is_default else {})
    origin = _Preset(
        chosen,
        env_id,
        settings if document else _filter_settings(chosen, settings),
        supplied,
        fits_task=is_default and not (entry and entry.name) and chosen.default_preset is not None,
        has_default_algorithm=requested is None,
        skips_once=atari and not (document and entry and entry.env not in ("atari", "default")),
        explicit_paths=tuple(settings) if document else (),
    )
    return apply_instance_limit(origin.changed(changes, _make_locator(entry, changes)))


def build_config(entry: Entry | None, algo: str | AlgorithmSpec, env: str, changes: Mapping[str, Any]) -> Config:
    """The settings exactly as ``entry`` and ``changes`` give them."""
    spec = algorithm(algo) if isinstance(algo, str) else algo
    return _Preset(spec, env, entry.settings if entry else {}, {}).changed(changes, _make_locator(entry, changes))


@dataclasses.dataclass(frozen=True)
class _Preset:
    """An entry's ``settings``, then those that the algorithm fits to the task, then the user's ``changes`` in turn."""

    algorithm: AlgorithmSpec
    env: str
    settings: Mapping[str, Any]
    supplied: Mapping[str, Any]
    fits_task: bool = False
    skips_once: bool = False  # An Atari game's own frame skip is turned off where a wrapper has one.
    has_default_algorithm: bool = False
    changes: tuple[Mapping[str, Any], ...] = ()
    task: Task | None = None
    explicit_paths: tuple[str, ...] = ()  # those of ``settings`` that the user wrote

    def changed(self, changes: Mapping[str, Any], place: Place = lambda *keys: "") -> Config:
        if fixed := changes.keys() & {"algo", "env"}:
            raise UserError(f"Choose the {min(fixed)} with --{min(fixed)}, not among the settings.")
        if "env" in self.settings:
            raise UserError(f"{place('env')}: the entry's own key names the environment; remove 'env'.")
        preset = dataclasses.replace(self, changes=(*self.changes, changes))
        if self.fits_task and (self.task is None or any(_get_root_key(path) in TASK_SETTINGS for path in changes)):
            preset = dataclasses.replace(preset, task=preset._inspect_task(place))
        paths = [*self.explicit_paths, *(path for changed in preset.changes for path in changed)]
        config = preset._build_config(place).mark_explicit(paths)
        copied = {key: value if key == "reference" else copy.deepcopy(value) for key, value in changes.items()}
        preset = dataclasses.replace(preset, changes=(*self.changes, copied))
        return config.bound(self.algorithm, self.supplied, preset if self.fits_task or self.skips_once else None)

    def replace_default_algorithm(self, name: str, spent_steps: int) -> Config | None:
        chosen, spec = self._apply_changes({}), algorithm(name)
        if not self.has_default_algorithm or chosen.keys() - ({*Config.model_fields, "max_cost"} - {"policy"}):
            return None
        entry = _find_builtin_entry(spec, self.env, "default", atari=False)
        preset = dataclasses.replace(self, algorithm=spec, settings=entry.settings if entry else {})
        config = preset.changed({})
        return (
            config.changed(n_timesteps=max(config.n_timesteps - spent_steps, 1)) if "n_timesteps" in chosen else config
        )

    def _build_config(self, place: Place) -> Config:
        settings = self._apply_changes(overlay(self.settings, self._get_task_defaults()))
        config = get_config_class(self.algorithm).checked(
            settings | {"algo": self.algorithm.name, "env": self.env}, place
        )
        wrappers = (split_component(component)[0] for component in (*config.env_wrapper, *config.vec_env_wrapper))
        if self.skips_once and "frameskip" not in config.env_kwargs and any(map(_SKIPS_FRAMES.search, wrappers)):
            return config.changed({"env_kwargs.frameskip": 1})
        return config

    def _apply_changes(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return functools.reduce(overlay, self.changes, dict(settings))

    def _get_task_defaults(self) -> Mapping[str, Any]:
        if self.task is None or self.algorithm.default_preset is None:
            return {}
        chosen = self._apply_changes({})
        requested = chosen.get("n_timesteps")
        steps = (
            None if requested is None else Config.checked({"algo": "", "env": "", "n_timesteps": requested}).n_timesteps
        )
        known = tuple(get_config_class(self.algorithm).model_fields)
        task = dataclasses.replace(self.task, n_timesteps=steps, chosen=chosen, settings=known)
        task = dataclasses.replace(task, has_own_update=has_own_update(self.algorithm))
        defaults = build_team_defaults(self.algorithm.default_preset, task)
        if type(limit := chosen.get("max_env_instances")) is int and 0 < limit < defaults.get("n_envs", 1):
            task = dataclasses.replace(task, chosen={"n_envs": limit} | chosen)  # so that n_envs stays a default
            defaults = {**build_team_defaults(self.algorithm.default_preset, task), "n_envs": limit}
        return _filter_settings(self.algorithm, adapt_recipe(task, defaults))

    def _inspect_task(self, place: Place) -> Task | None:
        config = _build_env_config(self._apply_changes(self.settings), self.env, self.supplied, place)
        try:
            return inspect_task(config)
        except UserError:  # A later change may supply what it lacks. If not, building it reports this again.
            return None


def _build_task_config(
    entry: Entry | None, env: str, changes: Mapping[str, Any], supplied: Mapping[str, Any]
) -> Config:
    return _build_env_config(
        overlay(entry.settings if entry else {}, changes), env, supplied, _make_locator(entry, changes)
    )


def _build_env_config(settings: Mapping[str, Any], env: str, supplied: Mapping[str, Any], place: Place) -> Config:
    of_task = {name: settings[name] for name in TASK_SETTINGS if name in settings}
    return Config.checked(of_task | {"algo": AUTO, "env": env}, place).bound(None, supplied)


def _get_root_key(path: str) -> str:
    return path.partition(".")[0]


def _make_locator(entry: Entry | None, changes: Mapping[str, Any]) -> Place:
    return lambda *keys: (
        entry.place(*keys) if entry and not any(_get_root_key(path) in keys[:1] for path in changes) else ""
    )


def _filter_settings(spec: AlgorithmSpec, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A class that borrows our presets may lack some of our switches, as SB3's own DQN does."""
    if spec.settings or (spec.presets and not Path(spec.presets).is_relative_to(PRESET_FOLDER)):
        return settings
    return {
        path: value for path, value in settings.items() if _get_root_key(path) in get_config_class(spec).model_fields
    }


def _find_builtin_entry(spec: AlgorithmSpec, env: str, name: str | None, atari: bool) -> Entry | None:
    if spec.presets:
        return find_entry(read_document(spec.presets), env, name, atari=atari)
    if name:
        raise UserError(f"{spec.name} has no named presets, so none called {name!r}.")
    return None


def _find_user_entry(document: Document, env: str, name: str | None, atari: bool) -> Entry:
    entry = find_entry(document, env, name, atari=atari)
    if entry is None:
        hint = format_suggestion(env, (other.key for other in list_entries(document)))
        raise UserError(f"{document.path} has no entry for {env} and no 'default' entry.{hint}")
    if entry.env == "default":
        _check_misspelled_keys(list_entries(document), env)
    return entry


def _check_misspelled_keys(entries: list[Entry], env: str) -> None:
    """A slip in an entry's key would silently train with `default` instead. Another number is no slip."""
    for entry in entries:
        same_numbers = re.findall(r"\d+", entry.env) == re.findall(r"\d+", env)
        if same_numbers and not is_registered(entry.env) and difflib.get_close_matches(entry.env, [env], cutoff=0.9):
            raise UserError(f"{entry.place()}: {entry.env!r} is no known environment. Did you mean {env!r}?")


def _get_document_env(document: Document | None) -> str:
    if document is None:
        return DEFAULT_ENV
    entry = get_single_entry(document)
    if entry is None:
        raise UserError(f"{document.path} is not about one environment; choose one with --env.")
    return entry.env


def _select_algorithm(entry: Entry | None, requested: str | type | None) -> AlgorithmSpec | None:
    """None where the action space is to choose. A user's class may take the settings written for its base."""
    written = str(entry.settings.get("algo") or "") if entry else ""
    provided = [
        candidate for candidate in (requested, written) if candidate and str(candidate).strip().casefold() != AUTO
    ]
    if not provided:
        return None
    spec = algorithm(provided[0])
    if entry and len(provided) == 2 and written.rpartition(":")[2] != spec.name.rpartition(":")[2]:
        other = algorithm(written)
        if other.name != spec.name and (
            spec.settings or not issubclass(spec.get_learner_class(), other.get_learner_class())
        ):
            raise UserError(f"{entry.place('algo')}: these settings are for {written}, not {spec.name}; drop --algo.")
    return spec


def _get_document_packages(document: Document | None, env: str, name: str | None) -> tuple[str, ...]:
    """The entry's packages are needed first, to find the environment at all."""
    entry = document and find_entry(document, env, name, atari=bool(name))
    return get_gym_packages(entry) if entry else ()


def get_gym_packages(entry: Entry) -> tuple[str, ...]:
    settings = {"algo": "", "env": entry.env, "gym_packages": entry.settings.get("gym_packages")}
    return Config.checked(settings, entry.place).gym_packages
