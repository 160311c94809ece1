"""A study as one command asks for it. Workers get a copy."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_lab.config.settings import Config
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.runs.reporting.tables import strip_main_prefix
from sb3_lab.studies.tuning.database import Database
from sb3_lab.studies.tuning.objectives import Objective
from sb3_lab.studies.tuning.space import Space

SPACE_FILE = "searched.yml"


@dataclass(frozen=True)
class StudyConfig:
    name: str
    folder: Path
    database: Database
    start: Config
    space: Space
    objective: Objective = field(default_factory=Objective)
    code: UserCode = field(kw_only=True)
    allow_code_change: bool = False
    full_length: int = 0  # the steps of the preset, where a trial is shorter
    seed: int | None = None  # for a new study; None draws one
    n_trials: float = math.inf  # completed and pruned, in the whole study
    timeout: float = math.inf  # seconds for this command, confirmation included
    workers: int = 1
    reference: Any = None  # the user's controller
    sampler: str = "tpe"
    pruner: str = "gentle"
    finalists: int = 3  # 0 skips the confirmation
    selection_seeds: int = 3
    report_seeds: int = 5
    grace_seconds: int = 20
    verbose: int = 1
    began: float = field(default_factory=time.time)

    @property
    def title(self) -> str:
        return f"{strip_main_prefix(self.start.algo)} on {strip_main_prefix(self.start.env)}"

    @property
    def start_file(self) -> Path:
        return self.folder / "start.yml"

    @property
    def space_file(self) -> Path:
        return self.folder / SPACE_FILE

    @property
    def seconds_left(self) -> float:
        return self.began + self.timeout - time.time()

    @property
    def confirmation_runs(self) -> int:
        return (self.finalists + 1) * self.selection_seeds + 2 * self.report_seeds if self.finalists else 0

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same for the study's trials to be comparable."""
        settings = {key: value for key, value in self.start.as_dict().items() if key not in ("seed", "device")}
        return {
            "algorithm": settings.pop("algo"),
            "environment": settings.pop("env"),
            "objective": self.objective.label,
            "search space": self.space.describe(),
            **{f"setting {key}": value for key, value in settings.items()},
        }
