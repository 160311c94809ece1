"""Continuing the studies and comparisons of earlier releases, whose presets, defaults and class paths differed.

Study records have a version. 1 has no digests; 2 has those of code alone, in their legacy form; 3 adds data files.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from sb3_lab.config.settings import Config

STUDY_VERSION = 3
_NAMES_CODE = re.compile(r'"[^"]*[^\W\d][.:][^\W\d][^"]*"')  # which a database may not do


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 ends each setting's range with the two switches that it depends on."""
    if record["version"] > 1:
        return {"first_version": record["version"]} | record
    space = {name: re.sub(r", \S+, \S+\]$", "]", text) for name, text in record["identity"]["search space"].items()}
    return record | {"version": 2, "first_version": 1, "identity": record["identity"] | {"search space": space}}


def is_legacy_study(record: dict[str, Any]) -> bool:
    return record.get("first_version", record.get("version", STUDY_VERSION)) < STUDY_VERSION


def is_same_setting(stored: Any, current: Any) -> bool:
    """Our classes are compared by name alone, since they move between releases."""
    texts = (json.dumps(value, sort_keys=True) for value in (stored, current))
    first, second = (json.loads(re.sub(r"\bsb3_lab\.(\w+[.:])+(?=\w)", "sb3_lab.", text)) for text in texts)
    return first == second


def get_legacy_settings(record: dict[str, Any], config: Config, explicit: Collection[str] | None) -> dict[str, Any]:
    """Return a legacy study's values for the settings that come from a preset which has changed since.

    :param explicit: The settings that the user gave. With None, they are those that differ from their default.
    """
    identity = record.get("identity", {})
    if not is_legacy_study(record) or (identity["algorithm"], identity["environment"]) != (config.algo, config.env):
        return {}
    current, defaults = config.as_dict(), get_default_settings(config)
    if explicit is None:
        explicit = [name for name in defaults if not is_same_setting(current[name], defaults[name])]
    names = defaults.keys() - {name.partition(".")[0] for name in explicit} - {"seed", "device", "gym_packages"}
    stored = {name: identity.get(f"setting {name}", defaults[name]) for name in sorted(names)}
    return {
        name: value
        for name, value in stored.items()
        if not is_same_setting(value, current[name]) and not _NAMES_CODE.search(json.dumps(value))
    }


def get_default_settings(config: Config) -> dict[str, Any]:
    """A setting that a study has no record of did not exist then, and its default is what its trials had."""
    fields = type(config).model_fields
    return {
        name: field.get_default(call_default_factory=True)
        for name, field in fields.items()
        if not (field.is_required() or field.exclude)
    }
