"""Writers of a run's log rows: TensorBoard, and Weights & Biases, whose failures never stop training."""

import importlib.util
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.record import RunMetadata
from sb3_lab.runs.directory.run_directory import RunDirectory

TIMEOUT_SECONDS = 20.0  # for the server, at the start of a run and again at its end
STEP = "global_step"  # as in runs that W&B takes from TensorBoard, which is how RL Zoo tracks


def require_client() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("--track needs Weights & Biases. Install it: pip install 'sb3-lab[wandb]'.")


class Tracker(KVWriter):
    """The tracked run has the run's own id, so a resumed run continues it."""

    def __init__(self, directory: RunDirectory, config: Config, record: RunMetadata) -> None:
        assert record.outputs.tracking
        arguments = record.outputs.tracking.model_dump() | {"id": record.id, "resume": "allow", "dir": str(directory)}
        arguments["name"] = f"{config.env}__{config.algo}__{config.seed}__{record.id[:8]}"
        self._run: Any = None
        upload = f"wandb sync --id {record.id} {directory.path / 'wandb' / 'offline-run-*'}"
        with self._warn_on_error(f"Tracking offline instead. To upload it later: {upload}"):
            self._open(config, arguments)
        if self._run is None:
            with self._warn_on_error("The run is not tracked."):
                # The client holds on to the id of the attempt that failed.
                self._open(config, arguments | {"mode": "offline", "resume": None, "id": uuid.uuid4().hex})

    def _open(self, config: Config, arguments: dict[str, Any]) -> None:
        import wandb

        settings = wandb.Settings(
            init_timeout=TIMEOUT_SECONDS, finish_timeout=TIMEOUT_SECONDS, console="off", quiet=True
        )
        self._run = wandb.init(**arguments, reinit="create_new", save_code=False, settings=settings)
        self._run.config.update(config.as_dict(), allow_val_change=True)
        self._run.define_metric("*", step_metric=STEP)  # W&B's own step cannot go back to a checkpoint

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._run is not None:
            numbers = {key: value for key, value in key_values.items() if isinstance(value, Real)}
            with self._warn_on_error("The rest of the run is not tracked."):
                self._run.log(numbers | {STEP: step})

    def close(self) -> None:
        if self._run is not None:
            with self._warn_on_error("Upload what is missing with `wandb sync`."):
                self._run.finish(exit_code=int(sys.exc_info()[0] is not None))

    @contextmanager
    def _warn_on_error(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            print(f"Weights & Biases failed ({' '.join(str(error).split())[:200]}). {consequence}", file=sys.stderr)


class EventWriter(TensorBoardOutputFormat):
    """SB3's writer, with the run's id in each file's name: a resume touches no other run's files."""

    def __init__(self, directory: Path, run_id: str) -> None:
        self.writer = SummaryWriter(log_dir=str(directory), filename_suffix=f".{run_id}")
        self._is_closed = False
        self._directory, self._run_id = directory, run_id

    def sizes(self) -> dict[str, int]:
        self.writer.flush()
        return {path.name: path.stat().st_size for path in _list_event_files(self._directory, self._run_id)}


def truncate_events(directory: Path, run_id: str, sizes: Mapping[str, int]) -> None:
    for path in _list_event_files(directory, run_id):
        if path.name in sizes:
            os.truncate(path, min(sizes[path.name], path.stat().st_size))
        else:
            path.unlink()


def _list_event_files(directory: Path, run_id: str) -> list[Path]:
    return list(directory.glob(f"events.out.tfevents.*.{run_id}"))
