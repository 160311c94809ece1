"""The folder of each variant's runs. It is found by the settings and the code, so that comparisons share runs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_lab.config.document import read_document
from sb3_lab.config.entries import list_entries
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.studies.comparison.results import (
    FINISHED,
    CodeRecord,
    Group,
    get_comparison_directory,
    read_run,
    to_path_component,
)
from sb3_lab.studies.comparison.variants import Variant, compute_digest, get_code_label
from sb3_lab.studies.migrations import is_same_setting

type StoredSettings = tuple[dict[str, Any], dict[str, Any]]  # a run's settings with today's defaults, and as written
# Settings whose default has changed between releases, each with the switch without which it does nothing.
_REQUIRED_SWITCHES = {"v_min": "distributional", "v_max": "distributional"}


@dataclass(frozen=True)
class VariantRuns:
    variant: Variant
    code: UserCode
    path: Path
    changed_code: str = ""  # what keeps earlier runs of these settings from counting

    @contextmanager
    def claim(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        with RunDirectory(self.path).locked():
            CodeRecord(digests=self.code.digests).write(self.path)
            yield

    def folders(self) -> dict[int | None, RunDirectory]:
        return {read_config(path, trust=None).seed: RunDirectory(path.parent) for path in _list_configs(self.path)}

    def get_pending_seeds(self, seeds: Sequence[int]) -> list[int]:
        """The seeds still to train, or to score."""
        runs = (read_run(folder, seed, self.variant.config.n_timesteps) for seed, folder in self.folders().items())
        done = {run.seed for run in runs if run.is_scored or run.status not in (FINISHED, "unfinished")}
        return [seed for seed in seeds if seed not in done]

    def group(self, seeds: Sequence[int]) -> Group:
        folders, config = self.folders(), self.variant.config
        return Group(self.variant.label, config, [read_run(folders[seed], seed, config.n_timesteps) for seed in seeds])


def find_runs(variants: Sequence[Variant], log_folder: Path) -> list[VariantRuns]:
    read_settings = functools.cache(_read_settings)
    found = [_find_directory(variant, log_folder, read_settings) for variant in variants]
    for first, second in itertools.combinations(found, 2):
        alike = first.variant.settings == second.variant.settings and first.code.digests == second.code.digests
        if alike or first.path == second.path:
            labels = f"{first.variant.label!r} and {second.variant.label!r}"
            raise UserError(f"{labels} have the same settings. Drop or change one.")
    return found


def _find_directory(variant: Variant, log_folder: Path, read_settings: Callable[[Path], StoredSettings]) -> VariantRuns:
    code, changes, parent = (
        UserCode(variant.config, log_folder),
        "",
        get_comparison_directory(log_folder, variant.config.env) / "runs",
    )
    for directory in sorted(parent.glob("*/"), key=lambda directory: directory.stat().st_mtime):
        if _has_settings(directory, variant, *read_settings(directory)):
            changes = _describe_changes(code, directory)
            if not changes:
                return VariantRuns(variant, code, directory)
    name = f"{to_path_component(variant.label)}-{get_code_label(code.digests)}-{compute_digest(variant.settings)}"
    return VariantRuns(variant, code, parent / name, changes)


def _has_settings(directory: Path, variant: Variant, stored: dict[str, Any], written: dict[str, Any]) -> bool:
    """A directory's name ends with a digest of the settings as its release wrote them, so those are restored first."""
    settings = dict(variant.settings)
    for key in stored.keys() & settings.keys() - {"seed", "env"}:
        is_unused = key in _REQUIRED_SWITCHES and settings[key] is None and not settings.get(_REQUIRED_SWITCHES[key])
        if is_unused or is_same_setting(stored[key], settings[key]):
            del settings[key]
            settings |= {key: written[key]} if key in written else {}
    return directory.name.endswith((compute_digest(settings), compute_digest(variant.settings)))


def _read_settings(directory: Path) -> StoredSettings:
    for path in _list_configs(directory)[:1]:
        with suppress(UserError):  # another variant's damage is no concern of this one
            return read_config(path, trust=None).as_dict(), list_entries(read_document(path))[0].settings
    return {}, {}


def _describe_changes(code: UserCode, directory: Path) -> str:
    trained_at = min((path.stat().st_mtime for path in _list_configs(directory)), default=math.inf)
    if (record := CodeRecord.read(directory)) is None:
        return "" if trained_at == math.inf or code.is_older_than(trained_at) else "your code"
    digests = code.migrate_digests(record.digests, trained_at) if record.version == 1 else record.digests
    return ", ".join(code.get_changes(digests))


def _list_configs(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*/config.yml"))
