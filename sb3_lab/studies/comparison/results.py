"""What the runs of each variant achieved, as read from their folders."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from sb3_lab.config.settings import Config
from sb3_lab.runs.directory.record import Finish, read_record
from sb3_lab.runs.directory.run_directory import RunDirectory, format_directory_name
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations
from sb3_lab.storage.atomic import write_text

FINISHED = "finished"
DIVERGENCE_NOTE = "diverged.txt"
FINAL_SCORE = "final_score.npz"
CODE_RECORD = "code.json"  # in a variant's folder


@dataclass(frozen=True)
class Run:
    """Only a run whose ``status`` is `FINISHED` has a score. Any other status says why it has none."""

    folder: RunDirectory
    seed: int | None
    status: str
    finish: Finish | None = None
    evaluations: list[Evaluation] = field(default_factory=list)
    final_score: Evaluation | None = None
    # The user's controller, on the episodes of `evaluations` and on those of `final`.
    periodic_reference: Evaluation | None = None
    final_reference: Evaluation | None = None

    @property
    def final(self) -> Evaluation:
        """Of the final agent, since choosing the best evaluation would reward luck."""
        return self.final_score or self.evaluations[-1]

    @property
    def is_scored(self) -> bool:
        """A file with no evaluation records that the step budget allowed no final score."""
        path = self.folder.path / FINAL_SCORE
        return bool(self.final_score) or (self.status == FINISHED and path.exists() and not read_evaluations(path))


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed."""

    label: str
    config: Config
    runs: list[Run]

    @property
    def scored(self) -> list[Run]:
        return [run for run in self.runs if run.status == FINISHED]


def read_run(folder: RunDirectory, seed: int | None, budget: int) -> Run:
    """A run that is being extended to ``budget`` steps still has the record of its earlier finish."""
    if (folder.path / DIVERGENCE_NOTE).exists():
        return Run(folder, seed, "diverged")
    if not folder.record.exists() or (finish := read_record(folder).finish) is None or finish.budget < budget:
        return Run(folder, seed, "unfinished")
    evaluations = read_evaluations(folder.evaluations)
    if not evaluations or evaluations[-1].timesteps < finish.timesteps:
        return Run(folder, seed, "not evaluated", finish)
    scores = (
        evaluation
        for evaluation in read_evaluations(folder.path / FINAL_SCORE)
        if evaluation.timesteps == finish.timesteps
    )
    # The last evaluation's clock is the plot's, and leaves out the writing of the final files.
    return Run(folder, seed, FINISHED, finish.changed(seconds=evaluations[-1].seconds), evaluations, next(scores, None))


class CodeRecord(BaseModel):
    """The digests of the user's code that trained a variant's runs. Version 1 has legacy digests, and none of data."""

    version: Literal[1, 2] = 2
    digests: dict[str, str]

    @classmethod
    def read(cls, variant_directory: Path) -> CodeRecord | None:
        try:
            return cls.model_validate_json((variant_directory / CODE_RECORD).read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            return cls(digests={CODE_RECORD: "damaged"})  # which matches no code

    def write(self, variant_directory: Path) -> None:
        write_text(variant_directory / CODE_RECORD, self.model_dump_json(indent=2) + "\n")


def get_comparison_directory(log_folder: Path, env_id: str) -> Path:
    """Where the comparisons on one environment, and their runs, are kept."""
    return log_folder / "compare" / to_path_component(format_directory_name(env_id))


def to_path_component(text: str) -> str:
    """Any text as one harmless part of a path."""
    return "-".join(re.findall(r"[A-Za-z0-9_]+(?:\.[A-Za-z0-9_]+)*", text))[:60] or "unnamed"
