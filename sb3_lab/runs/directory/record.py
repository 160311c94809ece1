"""``run.json``: how a run was started, on what software, and whether it finished."""

import json
import platform
import uuid
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, ValidationError

from sb3_lab.common.utils import shell
from sb3_lab.common.utils.release import RELEASE
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.storage.atomic import write_text

FORMAT_VERSION = 2
MAX_BYTES = 1 << 24
_LIBRARIES = ("stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy", "numba")


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def changed(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Tracking(_Frozen):
    """Where in Weights & Biases a run is tracked."""

    project: str = "sb3"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = []


class Outputs(_Frozen):
    """What a run writes besides the usual. None of it changes what is learned.

    ``log_interval`` is SB3's: episodes, or rollouts of an on-policy agent, between log rows. 0 leaves those of
    evaluations alone.
    """

    save_freq: NonNegativeInt = 0
    keep_checkpoint: bool = False
    tensorboard_log: str | None = None
    log_interval: NonNegativeInt | None = None
    progress_bar: bool = False
    save_replay_buffer: bool = False
    uuid: bool = False
    tracking: Tracking | None = None


class Finish(_Frozen):
    """``timesteps`` is what was done of ``budget``: a rollout can overshoot it, and a target or callback stop short."""

    budget: NonNegativeInt
    timesteps: NonNegativeInt
    seconds: NonNegativeFloat
    evaluation_seconds: NonNegativeFloat
    reached_target: bool = False
    reference: dict[str, Any] | None = None  # the reference's scores, and the agent's paired difference from them


class RunMetadata(_Frozen):
    version: int = FORMAT_VERSION
    id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    command: str
    later_commands: list[str] = []
    seed: int | None
    compile: bool | str
    device: str | None = None  # with `back_end`, as the run last started; version 1 lacks them
    back_end: str | None = None
    num_threads: int | None
    versions: dict[str, str]
    outputs: Outputs
    finish: Finish | None = None
    env_steps: dict[str, NonNegativeInt] = {}  # by purpose, as of the finish
    failed_steps: NonNegativeInt = 0  # those of them that raised an exception
    settings: dict[str, Any] | None = None  # those in use, by which an edit of config.yml shows; version 1 lacks them

    def get_auto_settings(self) -> dict[str, str]:
        """Those that the run decides while it trains, and then pins in config.yml."""
        return {"history_length": "auto"} if (self.settings or {}).get("history_length") == "auto" else {}

    @classmethod
    def new(cls, config: Config, flags: Sequence[str], outputs: Outputs) -> RunMetadata:
        return cls(
            id=uuid.uuid4().hex,
            command=format_train_command(flags),
            versions=get_versions(),
            outputs=outputs,
            seed=config.seed,
            compile=getattr(config, "compile", False),
            num_threads=config.num_threads,
            settings=config.as_dict(),
        )


def format_train_command(flags: Sequence[str]) -> str:
    return shell.join(["python", "-m", "sb3_lab.train", *flags])


def get_versions() -> dict[str, str]:
    system = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    return {"sb3-lab": RELEASE, **{name: metadata.version(name) for name in _LIBRARIES}, **system}


def write_record(record: RunMetadata, directory: RunDirectory) -> None:
    write_text(directory.record, json.dumps(record.model_dump() | {"version": FORMAT_VERSION}, indent=2) + "\n")


def read_record(directory: RunDirectory) -> RunMetadata:
    if not directory.record.is_file():
        raise UserError(
            f"{directory} has no {directory.record.name}, so it cannot be resumed. Start from its model with -i."
        )
    with directory.record.open("rb") as file:
        text = file.read(MAX_BYTES)
    try:
        if _Versioned.model_validate_json(text).version > FORMAT_VERSION:
            raise UserError(f"{directory.record} was written by a newer sb3_lab. Upgrade to resume this run.")
        return RunMetadata.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise UserError(
            f"{directory.record} is damaged ({cause}). Restore it, or start from a model with -i."
        ) from None


class _Versioned(BaseModel):
    version: int
