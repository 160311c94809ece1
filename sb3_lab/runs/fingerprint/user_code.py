"""The user's code behind a config: environment, wrappers, policy, algorithm and callbacks, with its data files."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_lab.config.environments import import_package
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.fingerprint.data_files import DataFiles
from sb3_lab.runs.fingerprint.modules import Module, find_user_modules
from sb3_lab.runs.fingerprint.objects import ObjectDigest, get_env_definition, is_importable

_DOTTED_NAME = re.compile(r"([^\W\d][\w.]*):(\S+)|([^\W\d][\w.]*)\.(\w+)")
_BEFORE_RUNNING: dict[str, str] = {}  # by an object's digest after our runs, the one that it had before them


class UserCode:
    """``digests`` has one for each module, each data path, and each class or function that cannot be imported.

    :param log_folder: Holds the cache of the data files' digests.
    :param more_settings: Other values that settings may take, as in a search space.
    """

    def __init__(self, config: Config, log_folder: Path = Path("logs"), more_settings: Any = ()) -> None:
        settings = config.as_dict()
        texts = list(_find_strings([settings, more_settings]))
        objects = _objects(config, texts)
        walked = {name: ObjectDigest(value) for name, value in objects.items()}
        classes = (text for text in texts if _split_name(text)[1][:1].isupper())  # and not a file, such as maze.txt
        required = {
            *config.gym_packages,
            *map(_get_module_name, objects.values()),
            *(_split_name(text)[0] for text in classes),
        }
        named = {*required, *(_split_name(text)[0] for text in texts)}
        for name in sorted(required & {module.name for module in find_user_modules(required, ())}):
            import_package(name)  # which may put the folder of its own imports on the path
        self.modules = find_user_modules(
            named, {module for object_digest in walked.values() for module in object_digest.modules}
        )
        self._objects = {name: value for name, value in objects.items() if not is_importable(value)}
        self._is_in_files = not any(object_digest.holds_code for object_digest in walked.values())
        self.digests = {f"module {module.name}": module.digest for module in self.modules}
        self.digests |= {name: _BEFORE_RUNNING.get(walked[name].text, walked[name].text) for name in self._objects}
        arguments = {name: value for name, value in settings.items() if name not in ("algo", "env", "gym_packages")}
        self.data = DataFiles(
            [arguments, more_settings, config.env_spec.kwargs, config.supplied.get(config.env)], log_folder
        )
        self.digests |= self.data.digests
        outdated = [module for module in self.modules if module.is_outdated_in_memory()]
        self.needs_fresh_process = bool(outdated)  # or the old code would run under the new digests
        made = [spec for object_digest in walked.values() for spec in object_digest.registrations]
        is_plain_id = config.env in self._objects and ":" not in config.env
        self.install_definitions = _make_installer(texts, [*made, config.env_spec] if is_plain_id else made)
        self.worker_preparations: list[Callable[[], None]] = [
            functools.partial(_import_eagerly, tuple(self.modules), frozenset(required)),
            self.install_definitions,
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {"digests": self.digests}  # all that a worker asks for

    def get_changes(self, stored: Mapping[str, str]) -> list[str]:
        return [name for name in {**self.digests, **stored} if self.digests.get(name) != stored.get(name)]

    def migrate_digests(self, stored: Mapping[str, str], trained_at: float) -> dict[str, str]:
        """Bring an earlier release's digests to today's form. It has none for data, which counts if it is older."""
        same = [name for name, value in self._objects.items() if ObjectDigest(value, True).text == stored.get(name)]
        same += [name for name, modified_at in self.data.modified_at.items() if modified_at <= trained_at]
        return {**stored, **{name: self.digests[name] for name in same}}

    def is_older_than(self, trained_at: float) -> bool:
        """The best evidence for results that came with no digests."""
        times = [*(module.file.stat().st_mtime for module in self.modules), *self.data.modified_at.values()]
        return self._is_in_files and max(times, default=0) <= trained_at

    @contextlib.contextmanager
    def track_training(self) -> Iterator[None]:
        """What the code does to its own variables in this block, such as counting its calls, is not an edit."""
        try:
            yield
        finally:
            for name, value in self._objects.items():
                _BEFORE_RUNNING[ObjectDigest(value).text] = self.digests[name]
            self.data.save_cache()


def _objects(config: Config, texts: Sequence[str]) -> dict[str, Any]:
    """What the names in the settings stand for, where that is known without importing more."""
    learner, spec = config.algorithm.learner, config.env_spec
    found = {text: value for text in texts for value in _find_in_main([text]).values()}
    found |= {text: config.supplied[text] for text in texts if text in config.supplied}
    found[config.algo] = learner if isinstance(learner, type) else ModuleType(_split_name(learner)[0])
    return found if spec.namespace == "sb3_lab" else found | {config.env: get_env_definition(spec)}


@functools.cache
def _import_eagerly(modules: tuple[Module, ...], names: frozenset[str]) -> None:
    """People edit while runs train. A worker that imported later would run other code than the digests say."""
    for module in modules:
        if module.is_edited():
            raise UserError(f"{module.file} was edited before a worker could read it. Start again.")
        if module.name in names:
            importlib.import_module(module.name)


def _make_installer(texts: Sequence[str], registrations: Sequence[EnvSpec]) -> Callable[[], None]:
    """A job that gives a worker whatever is known by name in this process alone."""
    names = [*texts, *(spec.entry_point for spec in registrations if isinstance(spec.entry_point, str))]
    return functools.partial(_install, _find_in_main(names), registrations)


def _install(definitions: Mapping[str, Any], registrations: Sequence[EnvSpec]) -> None:
    vars(sys.modules["__main__"]).update(definitions)
    for spec in registrations:
        if isinstance(spec.entry_point, str):
            load_env_creator(spec.entry_point)  # first, since its module may register the id too
        gym.registry[spec.id] = spec


def _find_in_main(texts: Sequence[str]) -> dict[str, Any]:
    main = vars(sys.modules["__main__"])
    return {name: main[name] for module, name in map(_split_name, texts) if module == "__main__" and name in main}


def _get_module_name(value: Any) -> str:
    value = value[0] if isinstance(value, list) else value
    value = value.func if isinstance(value, functools.partial) else value
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _split_name(text: str) -> tuple[str, str]:
    """The module and the name in ``module:Name`` or ``module.Name``."""
    parts = _DOTTED_NAME.fullmatch(text)
    return (parts[1] or parts[3], parts[2] or parts[4]) if parts else ("", text)


def _find_strings(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _find_strings(item)
