"""RL Zoo's shape of file: entries keyed by environment id, with `atari` and `default` for the rest."""

from dataclasses import dataclass
from typing import Any

from sb3_lab.config.document import Document
from sb3_lab.config.environments import get_canonical_name
from sb3_lab.errors import UserError, format_suggestion

VERSION = 1
NAME_MARK = "@"  # `ENV@NAME` is the entry that `--preset NAME` picks


@dataclass(frozen=True)
class Entry:
    document: Document
    key: str

    @property
    def settings(self) -> dict[str, Any]:
        return self.document.data[self.key]

    @property
    def env(self) -> str:
        return get_canonical_name(self.key.partition(NAME_MARK)[0])

    @property
    def name(self) -> str:
        return self.key.partition(NAME_MARK)[2]

    def place(self, *keys: str | int) -> str:
        return self.document.place(self.key, *keys)


def list_entries(document: Document) -> list[Entry]:
    if not isinstance(document.data, dict) or not document.data.keys() - {"version"}:
        raise UserError(f"{document.place()}: expected an environment id, such as 'CartPole-v1:', with settings below.")
    _check_version(document)
    entries = [Entry(document, key) for key in document.data if key != "version"]
    for entry in entries:
        if not isinstance(entry.settings, dict):
            raise UserError(
                f"{entry.place()}: {entry.key[:60]!r} should be an environment id with settings below it,"
                " or be indented under one."
            )
    return entries


def find_entry(document: Document, env: str, name: str | None = None, *, atari: bool = False) -> Entry | None:
    """Return the entry for ``env``, else `atari` where that applies, else `default`.

    A name must exist. The name `default` picks that entry even where ``env`` has its own.
    """
    entries = list_entries(document)
    keys = [
        get_canonical_name(env),
        get_canonical_name(env).rpartition(":")[2],
        *(["atari"] if atari else []),
        "default",
    ]
    matching = [entry for key in keys for entry in entries if entry.env.casefold() == key.casefold()]
    named = [entry for entry in matching if entry.name.casefold() == (name or "").casefold()]
    if not named and (name or "").casefold() == "default":
        named = [entry for entry in matching if entry.key.casefold() == "default"]
    if name and not named:
        names = list(dict.fromkeys(entry.name for entry in matching if entry.name))
        choices = f" It has: {', '.join(names)}." if names else ""
        raise UserError(f"{document.path} has no preset {name!r} for {env}.{format_suggestion(name, names)}{choices}")
    return named[0] if named else None


def get_single_entry(document: Document) -> Entry | None:
    """Return the entry of a file that is about one environment, as a saved config is."""
    entries = [entry for entry in list_entries(document) if entry.env not in ("default", "atari")]
    return entries[0] if len({entry.env for entry in entries}) == 1 else None


def _check_version(document: Document) -> None:
    version = document.data.get("version", VERSION)
    if str(version) != str(VERSION):
        raise UserError(
            f"{document.place('version')}: this sb3_lab reads settings of version {VERSION}, not {str(version)[:20]};"
            " upgrade it to read a newer file."
        )
