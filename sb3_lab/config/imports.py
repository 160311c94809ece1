"""The classes and modules that a config names, and who may have them imported.

A `Config` in memory is trusted, since the user wrote or passed it. One from a run folder first goes through
`resolve_trusted_code`. Even a trusted name must be a class of the right kind: `os.system` is never a callback.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.envs.registration import EnvSpec

from sb3_lab.config.environments import get_env_module, import_attribute, import_package, is_registered
from sb3_lab.config.fields import split_component
from sb3_lab.config.settings import Config, Place
from sb3_lab.errors import UserError
from sb3_lab.storage import classes
from sb3_lab.storage.classes import EVERYTHING, Trust, UntrustedError
from sb3_lab.storage.known_classes import ROLE_OF_SETTING

Component = tuple[type, dict[str, Any]]
_COMPONENT_SETTINGS = ("env_wrapper", "vec_env_wrapper", "callback")
_WRAPPER_ROLES = ("env_wrapper", "vec_env_wrapper")
# These need trust only when given a file to write.
_MONITORS = ("stable_baselines3.common.monitor.Monitor", "stable_baselines3.common.vec_env.VecMonitor")
# The names that RL Zoo has in scope when it evaluates a setting.
_SHORT_NAMES = {
    r"^nn\.": "torch.nn.",
    r"^th\.": "torch.",
    r"^HerReplayBuffer$": "stable_baselines3.HerReplayBuffer",
    r"^RMSpropTFLike$": "stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike",
}


def components(config: Config, setting: str) -> list[Component]:
    """Return the classes and keywords that a setting such as ``env_wrapper`` lists."""
    listed = map(split_component, getattr(config, setting))
    return [(_get_class(config, setting, name), copy.deepcopy(keywords)) for name, keywords in listed]


def resolve_classes(config: Config, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a learner's arguments with each class in place of its name."""
    replaced = _replace_class_names(arguments, lambda setting, name: _get_class(config, setting, name))
    validate_class_keywords(config, replaced, "Give it under a keyword that ends in _class.")
    return replaced


def validate_class_keywords(config: Config, keywords: dict[str, Any], hint: str) -> None:
    """Where no class is looked up by its name, the user's code would get that name in its place."""
    for key, value in keywords.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, dict):
                validate_class_keywords(config, item, hint)
            elif isinstance(item, str) and isinstance(config.supplied.get(item), type):
                raise UserError(f"{key} holds the class {item}, which a saved run could not tell from text. {hint}")


def get_reference(config: Config) -> Callable[..., Any] | None:
    """Return the controller class or callable that ``reference`` names, importing its module."""
    if (name := config.reference) is None:
        return None
    if name in config.supplied:
        return config.supplied[name]
    with prefix_errors(f"reference={name!r}"):
        if not callable(controller := import_attribute(name)):
            raise UserError(f"expected a function or a class, got {type(controller).__name__}.")
    return controller


def resolve_trusted_code(config: Config, trust: Trust, place: Place) -> Config:
    """Return the config with what its names stand for, or raise unless all is on the fixed lists or in ``trust``."""
    with prefix_errors(place("gym_packages")):
        for package in config.gym_packages:
            classes.require_trust(package, trust, f"The environment {config.env}")
        found = _resolve_environment(config, trust)
    for key, setting, name in _list_class_names(config):
        with prefix_errors(place(key)):
            found[name] = _resolve(setting, name, trust)
    if config.reference and "<" in config.reference:  # it existed only in the process that trained
        config = config.changed(reference=None)
    elif config.reference:
        name = config.reference
        with prefix_errors(place("reference")):
            found[name] = classes.find_supplied(name, trust) or classes.import_trusted(name, "reference", trust)
    return config.bound(config.algorithm, found)


def list_required_modules(config: Config) -> list[str]:
    """Return the modules that must be trusted to open a run of this config."""
    names = [(setting, _expand_name(name)) for _, setting, name in _list_class_names(config)]
    foreign = [classes.get_module_name(name) for setting, name in names if not _is_listed(setting, name)]
    algo = (
        []
        if ":" not in config.algo
        else [config.algo.partition(":")[0], config.algorithm.get_learner_class().__module__]
    )
    is_listed = algo and classes.is_listed(classes.get_class_path(config.algorithm.get_learner_class()), "agent")
    reference = [config.reference.partition(":")[0]] if config.reference and "<" not in config.reference else []
    env = [get_env_module(config.env), classes.get_defining_module(config.env)]
    modules = [*config.gym_packages, *env, *([] if is_listed else algo), *foreign, *reference]
    return list(dict.fromkeys(filter(None, modules)))


def get_trust(config: Config) -> list[Any]:
    """Return the ``trust`` that opens a run of this config again, in a process that holds the config."""
    live = [
        code for name, code in config.supplied.items() if not (isinstance(code, EnvSpec) or name.endswith(" object>"))
    ]
    return [*list_required_modules(config), *live, config.algorithm.get_learner_class()]


@contextlib.contextmanager
def prefix_errors(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{place}: {error}".removeprefix(": ")) from None


def _resolve_environment(config: Config, trust: Trust) -> dict[str, Any]:
    """An id of the form ``module:Name`` may be one that the module registers, or else a class or function in it."""
    if not (module := get_env_module(config.env)):
        return {}
    if found := classes.find_supplied(config.env, trust):
        return {config.env: found}
    if module != classes.MAIN:
        classes.require_trust(module, trust, f"The environment {config.env}")
        for package in [*config.gym_packages, module]:
            import_package(package)
    if is_registered(config.env) or config.env.partition(":")[2].rpartition("-v")[2].isdigit():
        return {}
    return {config.env: classes.import_trusted(config.env, "environment", trust)}


def _list_class_names(config: Config) -> list[tuple[str, str, str]]:
    """Return, for each class named: the config's key, the setting within it that the class is for, and the name."""
    listed = [(key, *split_component(component)) for key in _COMPONENT_SETTINGS for component in getattr(config, key)]
    found = [(key, key, name) for key, name, keywords in listed if name not in _MONITORS or "filename" in keywords]
    for key, value in {"policy": config.policy, **config.get_learner_arguments()}.items():
        _replace_class_names({key: value}, lambda setting, name, key=key: found.append((key, setting, name)))  # type: ignore[misc]
    return found


def _replace_class_names(settings: dict[str, Any], replace: Callable[[str, str], Any]) -> dict[str, Any]:
    def visit(setting: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _replace_class_names(value, replace)
        return replace(setting, value) if isinstance(value, str) and _holds_class(setting, value) else value

    return {setting: visit(setting, value) for setting, value in settings.items()}


def _holds_class(setting: str, text: str) -> bool:
    if setting == "policy":
        return bool(classes.get_module_name(text))  # else it is one of the learner's own aliases
    is_meant_as_class = setting in ROLE_OF_SETTING or (
        setting.endswith(("_class", "_fn")) and classes.get_module_name(text)
    )
    return bool(is_meant_as_class) or _expand_name(text).startswith("torch.nn.")


def _get_class(config: Config, setting: str, name: str) -> type:
    if live := config.supplied.get(name):
        return _resolve(setting, classes.get_class_path(live), [live])
    return _resolve(setting, name, EVERYTHING)


def _resolve(setting: str, name: str, trust: Trust) -> type:
    name = _expand_name(name)
    found = classes.resolve(name, _get_role(setting, name, trust), trust)
    if not isinstance(found, type):
        raise UserError(f"{setting} takes a class, and {name!r} is a function; settings never call one.")
    return found


def _get_role(setting: str, name: str, trust: Trust) -> str:
    """Either wrapper setting takes either kind of wrapper, so that the user need not know which ours are."""
    if setting in _WRAPPER_ROLES:
        for role in _WRAPPER_ROLES:
            with contextlib.suppress(UserError):
                classes.resolve(name, role, trust)
                return role
    return classes.get_role(setting)


def _is_listed(setting: str, name: str) -> bool:
    try:
        _resolve(setting, name, ())
    except UntrustedError:
        return False
    return True


def _expand_name(name: str) -> str:
    for short, full in _SHORT_NAMES.items():
        name = re.sub(short, full, name)
    return name
