"""A config as a file of its own: complete, versioned, and in the shape that `-conf` reads."""

from pathlib import Path

from pydantic import ConfigDict

from sb3_lab import registry
from sb3_lab.config.algorithms import algorithm, get_class_spec
from sb3_lab.config.document import read_document, to_yaml
from sb3_lab.config.entries import VERSION, Entry, get_single_entry
from sb3_lab.config.environments import import_package
from sb3_lab.config.imports import prefix_errors, resolve_trusted_code
from sb3_lab.config.presets import build_config, get_gym_packages
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.registry import AlgorithmSpec
from sb3_lab.storage import classes
from sb3_lab.storage.atomic import write_text
from sb3_lab.storage.classes import Trust

_ONLY_FOR_TRAINING = ("replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs")


class _UnimportedConfig(Config):
    """The settings of a user's algorithm, as they stand, for a reader that imports nothing."""

    model_config = ConfigDict(extra="allow")


def format_config(config: Config) -> str:
    """Every setting is written, so that a later change of a default cannot change the run."""
    settings = config.as_dict()
    env = settings.pop("env")
    return to_yaml({"version": VERSION, env: settings})


def write_config(config: Config, path: str | Path) -> None:
    write_text(Path(path), format_config(config))


def read_config(path: str | Path, trust: Trust | None = (), for_playing: bool = False) -> Config:
    """Read a run's config, refusing one that would import a module outside ``trust``.

    ``trust=None`` skips that check, and so torch's import. It is for a caller that builds nothing from the config.
    ``for_playing`` leaves out the classes of buffers, and a ``reference`` that ``trust`` does not cover.
    """
    document = read_document(path)
    entry = get_single_entry(document)
    if entry is None or "algo" not in entry.settings:
        raise UserError(f"{path} is not a run's config: that has one entry, which names its algo.")
    for setting in _ONLY_FOR_TRAINING * for_playing:
        entry.settings.pop(setting, None)
    reference = str(entry.settings.get("reference") or "") if for_playing else ""
    if (
        trust is not None
        and reference
        and not (classes.find_supplied(reference, trust) or classes.is_trusted(reference.split(":")[0], trust))
    ):
        del entry.settings["reference"]
    name = str(entry.settings["algo"])
    if trust is None and not getattr(registry.get_algorithm_spec(name), "settings", None):
        return _UnimportedConfig.checked(entry.settings | {"algo": name, "env": entry.env}, entry.place)
    config = build_config(entry, _resolve_algorithm(name, entry, trust or ()), entry.env, {})
    return config if trust is None else resolve_trusted_code(config, trust, entry.place)


def _resolve_algorithm(name: str, entry: Entry, trust: Trust) -> AlgorithmSpec:
    with prefix_errors(entry.place("algo")):
        if ":" in name:
            return get_class_spec(classes.resolve(name, "agent", trust), name)
        if registry.get_algorithm_spec(name) is None:  # one of the run's modules, or of the caller's, may register it
            for package in dict.fromkeys([*get_gym_packages(entry), *classes.get_trusted_modules(trust)]):
                classes.require_trust(package, trust, f"The algorithm {name!r}")
                import_package(package)
        return algorithm(name)
