"""From what `--algo` names to a complete spec. A user's class takes after its nearest base that has one."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from importlib import resources
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from gymnasium import spaces
from pydantic import BeforeValidator, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from sb3_lab import registry
from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.config import fields, learners, stock
from sb3_lab.config.environments import import_attribute
from sb3_lab.config.keywords import get_parameters, get_scalar_type
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.registry import AlgorithmSpec

PRESET_FOLDER = Path(str(resources.files("sb3_lab_configs")))
_DIRECTORIES = {"presets": PRESET_FOLDER, "search_space": PRESET_FOLDER / "spaces"}
_GIVEN_TO_BUILD_OR_LOAD = ("policy", "env", "seed", "device", "_init_setup_model")
_FROM_OTHER_SETTINGS = ("action_noise", "normalize_observations", "normalize_actions", "ignore_masks")
_NOT_SETTINGS = {*_GIVEN_TO_BUILD_OR_LOAD, *_FROM_OTHER_SETTINGS, "verbose", "tensorboard_log"}
_INHERITED = ("action_spaces", "presets", "search_space", "default_preset", "masks_each_factor")
_SHARED_SETTINGS: list[type[Config]] = [
    learners.ActionNoiseConfig,
    learners.OffPolicyConfig,
    learners.NetworkConfig,
    Config,
]
_SETTING_TYPES: dict[Any, Any] = {bool: bool, int: fields.Integer, float: fields.Real}


def algorithm(algo: str | type) -> AlgorithmSpec:
    """Return the spec of a registered name, of a class, or of ``module:Class``, which the caller must trust."""
    if not isinstance(algo, str):
        return get_class_spec(algo)
    if spec := registry.get_algorithm_spec(algo):
        return _complete_spec(spec)
    if ":" in algo:
        return get_class_spec(import_attribute(algo.strip()), algo.strip())
    names = registry.get_algorithm_names()
    hint = format_suggestion(algo, names) or " If a package registers it, add --gym-packages NAME."
    raise UserError(f"Unknown algorithm {algo!r}.{hint} Choose from {', '.join(names)}, or give module:Class.")


def get_class_spec(cls: Any, name: str | None = None) -> AlgorithmSpec:
    """``name`` is what files will call it, unless it is registered."""
    from stable_baselines3.common.base_class import BaseAlgorithm

    from sb3_lab.storage.agent import SafeAgent

    if not (isinstance(cls, type) and issubclass(cls, BaseAlgorithm)):
        raise UserError(f"{name or cls!r} is no algorithm. Give a subclass of one of sb3_lab's or SB3's.")
    if cls.__bases__[0] is SafeAgent and _get_full_name(cls.__bases__[-1]) == _get_full_name(
        cls
    ):  # from `with_safe_files`
        cls = cls.__bases__[-1]
    registered = (spec for spec in registry.get_algorithm_specs() if _refers_to(spec.learner, cls))
    return _complete_spec(next(registered, AlgorithmSpec(name or _get_full_name(cls), cls)))


def get_config_class(spec: AlgorithmSpec) -> type[Config]:
    return spec.settings or _derived_settings(spec.get_learner_class())


def has_own_update(spec: AlgorithmSpec) -> bool:
    return not spec.settings and getattr(spec.get_learner_class(), "has_own_update", bool)()


def _get_full_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _refers_to(reference: registry.ClassRef | None, cls: type) -> bool:
    """The names are compared first, so that no other algorithm is imported."""
    if isinstance(reference, str):
        return reference.rpartition(":")[2] == cls.__qualname__ and registry.import_reference(reference) is cls
    return reference is cls


def _find_base_specs(cls: type) -> Iterator[AlgorithmSpec]:
    """Nearest first. Of several specs for one class, such as DQN's, the first counts."""
    for base in cls.__mro__:
        specs = (
            spec
            for spec in registry.get_algorithm_specs()
            if _refers_to(spec.learner, base) or _refers_to(spec.drop_in_for, base)
        )
        if spec := next(specs, None):
            yield spec


def _complete_spec(spec: AlgorithmSpec) -> AlgorithmSpec:
    spec = _resolve_files(spec)
    is_builtin = isinstance(spec.learner, str) and spec.learner.startswith("sb3_lab.") and spec.settings
    for base in (
        () if is_builtin and spec.action_spaces else map(_resolve_files, _find_base_specs(spec.get_learner_class()))
    ):
        inherited = {name: getattr(spec, name) or getattr(base, name) for name in _INHERITED}
        if spec.presets:
            inherited["default_preset"] = spec.default_preset
        checks = base.checks_steps and issubclass(spec.get_learner_class(), base.get_learner_class())
        plays_as = spec.plays_as or base.plays_as
        spec = dataclasses.replace(spec, **inherited, checks_steps=spec.checks_steps or checks, plays_as=plays_as)
    return dataclasses.replace(spec, action_spaces=spec.action_spaces or (spaces.Space,))


def _resolve_files(spec: AlgorithmSpec) -> AlgorithmSpec:
    """Make ``presets`` and ``search_space`` paths. Ours are called after their algorithm."""
    files: dict[str, Any] = {}
    for field, folder in _DIRECTORIES.items():
        declared_name = getattr(spec, field)
        builtin = folder / f"{declared_name or spec.name}.yml"
        files[field] = (
            builtin if ":" not in builtin.name and builtin.is_file() else Path(declared_name) if declared_name else None
        )
    return dataclasses.replace(spec, **files)


@functools.cache
def _derived_settings(cls: type) -> type[Config]:
    """A setting for each keyword of the constructor, and of those that it passes ``**kwargs`` up to."""
    parameters = _get_constructor_parameters(cls)
    declared = [spec.settings for spec in _find_base_specs(cls) if spec.settings]
    base = next(schema for schema in [*declared, *_SHARED_SETTINGS] if _accepts_settings(schema, parameters))
    # A keyword keeps the range that it has in the base class, or for an on-policy class with none, in PPO.
    defaults = [*declared, stock.PPOConfig if base is learners.NetworkConfig and not declared else base]
    known = {name: field for schema in reversed(defaults) for name, field in schema.model_fields.items()}
    keywords = {name: parameter for name, parameter in parameters.items() if name not in _NOT_SETTINGS}
    definitions: dict[str, Any] = {
        name: _define_setting(parameter, None if name == "workers" else known.get(name))
        for name, parameter in keywords.items()
    }
    if base is learners.ActionNoiseConfig:  # only a base's spec can tell that the class needs noise to explore
        definitions["noise_type"] = learners.NoiseType, known["noise_type"].default if declared else None
    config_class = create_model(f"{cls.__name__}Config", __base__=base, **definitions)
    config_class.optional_arguments = frozenset(
        name for name, parameter in keywords.items() if not _is_data(parameter.default)
    )
    config_class.remake_class = staticmethod(functools.partial(_derived_settings, cls))
    return config_class


def _get_constructor_parameters(cls: type) -> dict[str, Parameter]:
    parameters, _ = get_parameters(cls)
    for name in _GIVEN_TO_BUILD_OR_LOAD:
        if name not in parameters:
            raise UserError(f"{cls.__name__}'s constructor must take {name}. Give it **kwargs, and pass them up.")
    named = (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    keywords = {
        name: parameter
        for name, parameter in parameters.items()
        if parameter.kind in named and not name.startswith("_")
    }
    for name in keywords.keys() - _NOT_SETTINGS:
        if name in Config.model_fields.keys() - {"columns", "workers"} or hasattr(Config, name):
            raise UserError(f"{cls.__name__}'s keyword {name!r} is already a setting of every run. Rename it.")
        if keywords[name].default is Parameter.empty and name in get_signature(cls).parameters:
            raise UserError(f"Give {cls.__name__}'s keyword {name!r} a default: a saved model is built without it.")
    return keywords


def _accepts_settings(settings: type[Config], parameters: dict[str, Parameter]) -> bool:
    arguments = settings.model_fields.keys() - Config.model_fields.keys() - settings.not_arguments
    needs_noise = issubclass(settings, learners.ActionNoiseConfig)
    return arguments <= parameters.keys() and (not needs_noise or "action_noise" in parameters)


def _define_setting(parameter: Parameter, known: FieldInfo | None) -> tuple[Any, Any]:
    """A type and a default. A keyword of the user's own may shape the graph."""
    default = fields.plain(parameter.default) if _is_data(parameter.default) else None
    if known is not None:
        setting_type: Any = Annotated[known.annotation, *known.metadata] if known.metadata else known.annotation
        with contextlib.suppress(ValueError):
            return setting_type, TypeAdapter(setting_type).validate_python(default)
        if default is None:
            return setting_type | None, None
    return _get_setting_type(parameter, default), default


def _get_setting_type(parameter: Parameter, default: Any) -> Any:
    if setting_type := _SETTING_TYPES.get(get_scalar_type(parameter)):
        return (
            setting_type | None
            if default is None or re.search("None|Optional", str(parameter.annotation))
            else setting_type
        )
    if isinstance(default, tuple):
        return Annotated[fields.Data, BeforeValidator(lambda value: tuple(value) if isinstance(value, list) else value)]
    return fields.Data


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
