"""An open study: Optuna's, with the seeds and settings that its trials stand for."""

import contextlib
import math
import secrets
import statistics
from typing import Any, cast

import numpy as np
import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from sb3_lab.common.utils import shell
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.reporting.tables import ResultFiles
from sb3_lab.studies.migrations import STUDY_VERSION, get_default_settings, is_same_setting, migrate_record
from sb3_lab.studies.tuning.database import Database
from sb3_lab.studies.tuning.plan import StudyConfig
from sb3_lab.studies.tuning.space import Dimension
from sb3_lab.studies.tuning.storage import StudyStorage

DIED = "its worker died"
COUNTED = (TrialState.COMPLETE, TrialState.PRUNED)
_PURPOSES = ("trial", "sampler", "selection", "report")
_SEEDS = 2**30


class Study:
    def __init__(self, plan: StudyConfig) -> None:
        """Create the study, or join it after checking that it is the same one."""
        self.plan, self.files = plan, ResultFiles(plan.folder)
        self.storage = StudyStorage(plan.database)
        with contextlib.ExitStack() as on_failure, self.storage.locked():
            on_failure.callback(self.storage.close)
            self.optuna = optuna.create_study(
                storage=cast(BaseStorage, self.storage),
                study_name=plan.name,
                direction="maximize" if plan.objective.sign > 0 else "minimize",
                load_if_exists=True,
            )
            self._record = self._read_record()
            self._check_unchanged()
            on_failure.pop_all()
        self.seed: int = self._record["seed"]

    def __enter__(self) -> Study:
        return self

    def __exit__(self, *_: object) -> None:
        self.storage.close()

    @property
    def left_out(self) -> dict[str, str]:
        """The settings of the space that the starting ones rule out, each with the reason."""
        return self._record.get("left_out", {})

    @property
    def is_narrowed(self) -> bool:
        return "left_out" in self._record

    @property
    def dimensions(self) -> list[Dimension]:
        """Those of the plan's space that trials draw."""
        return [dimension for dimension in self.plan.space.dimensions if dimension.name not in self.left_out]

    def leave_out(self, reasons: dict[str, str]) -> None:
        self._update_record(left_out=reasons)

    def adopt_code(self) -> str | None:
        """Record the user's code as the study's. Where trials of other code may count, refuse or return a remark."""
        code, done, stored = self.plan.code, self.trials(*COUNTED), self._record.get("code")
        trained_at = done[0].datetime_start.timestamp() if done and done[0].datetime_start else math.inf
        if stored is not None and self._record["version"] < STUDY_VERSION:
            stored = code.migrate_digests(stored, trained_at)
        change, since = None, f"since the earlier trials of the study {self.plan.name!r}"
        if done and stored is not None and (changes := code.get_changes(stored)):
            change = f"Your data or code has changed ({', '.join(changes)}) {since}"
            if not self.plan.allow_code_change:
                raise UserError(
                    f"{change}, so they would not compare. Choose another --study-name, or if the change affects no"
                    " result, continue with --allow-code-change."
                )
        elif done and stored is None and not code.is_older_than(trained_at):
            change = f"Your data or code may have changed {since}"
        self._update_record(code=code.digests, version=STUDY_VERSION)
        return change and f"{change}. They still count; to start afresh, choose another --study-name."

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def rank_trials(self) -> list[FrozenTrial]:
        """Return the completed trials, best first. Of equal scores, the one that got there sooner wins."""

        def get_rank_key(trial: FrozenTrial) -> list[float]:
            intermediate = statistics.fmean(trial.intermediate_values.values() or trial.values)
            return [self.plan.objective.sign * value for value in (trial.values[0], intermediate)]

        return sorted(self.trials(TrialState.COMPLETE), key=get_rank_key, reverse=True)

    def derive_seed(self, purpose: str, index: int) -> int:
        """Seeds are scattered, because environment ``i`` of a run takes ``seed + i``."""
        sequence = np.random.SeedSequence([self.seed, _PURPOSES.index(purpose), index])
        return int(sequence.generate_state(1)[0]) % _SEEDS

    def build_trial_config(self, trial: FrozenTrial | optuna.Trial) -> Config:
        """Return a trial's settings. They are rebuilt from our own space, so the database cannot name a class."""
        start = self.plan.start
        changes = {} if is_start(trial) else self.plan.space.changes(trial.params)
        pinned = ("seed", "compile")  # the second by trials of version 1
        return start.changed(changes | {key: trial.user_attrs[key] for key in pinned if key in trial.user_attrs})

    def _read_record(self) -> dict[str, Any]:
        if "sb3_lab" not in self.optuna.user_attrs:
            if self.trials():
                raise UserError(
                    f"The study {self.plan.name!r} was made by another program. Choose another --study-name."
                )
            seed = secrets.randbelow(_SEEDS) if self.plan.seed is None else self.plan.seed
            self.optuna.set_user_attr(
                "sb3_lab", {"version": STUDY_VERSION, "seed": seed, "identity": self.plan.identity()}
            )
        record = self.optuna.user_attrs["sb3_lab"]
        if record["version"] > STUDY_VERSION:
            raise UserError(f"The study {self.plan.name!r} was made by a newer sb3_lab. Upgrade to continue it.")
        return migrate_record(record)

    def _update_record(self, **changes: Any) -> None:
        with self.storage.locked():
            self._record = self._read_record() | changes
            self.optuna.set_user_attr("sb3_lab", self._record)

    def _check_unchanged(self) -> None:
        defaults = {f"setting {name}": value for name, value in get_default_settings(self.plan.start).items()}
        for what, now in self.plan.identity().items():
            if not is_same_setting(before := (defaults | self._record["identity"]).get(what, now), now):
                raise UserError(
                    f"The study {self.plan.name!r} has another {what} ({_format_difference(before, now)}),"
                    f" so its trials would not compare. Choose another --study-name, or restore that"
                    f"{self._format_restore_hint()}."
                )

    def _format_restore_hint(self) -> str:
        flags = ["-conf", str(self.plan.start_file), "--space", str(self.plan.space_file)]
        return f": its settings and space are {shell.join(flags)}" if self.plan.start_file.exists() else ""


def read_study_record(database: Database, name: str) -> dict[str, Any]:
    """Return what the study says of itself, or nothing if there is none yet."""
    if database.file and not database.file.is_file():
        return {}
    with database.wrap_errors():
        database.check_reachable()
        with contextlib.closing(StudyStorage(database)) as storage, contextlib.suppress(KeyError):
            return storage.get_study_user_attrs(storage.get_study_id_from_name(name))["sb3_lab"]
    return {}


def is_start(trial: FrozenTrial | optuna.Trial) -> bool:
    return bool(trial.user_attrs.get("start"))


def get_failure_reason(trial: FrozenTrial) -> str:
    """Return why a failed trial failed. A worker that was killed could not write it down."""
    return trial.user_attrs.get("failure", DIED)


def _format_difference(before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        return "in " + ", ".join(key for key in before | now if before.get(key) != now.get(key))
    return f"{before}, not {now}"
