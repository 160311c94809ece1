"""The directory of a run: its file names, how it is claimed and how it is locked."""

import itertools
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from sb3_lab.errors import UserError, format_suggestion


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yml"
        self.record = self.path / "run.json"
        self.checkpoint = self.path / "checkpoint.zip"
        self.initial_model = self.path / "initial_model.zip"
        self.final_model = self.path / "final_model.zip"
        self.best_model = self.path / "best_model.zip"
        self.replay_buffer = self.path / "replay_buffer.zip"
        self.evaluations = self.path / "evaluations.npz"
        self.monitor = self.path / "0.monitor.csv"
        self.curve = self.path / "curve.png"
        self.game = self.path / "game.gif"

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def snapshot(self, timesteps: int) -> Path:
        return self.path / f"rl_model_{timesteps}_steps.zip"

    @classmethod
    def claim(cls, log_folder: str | Path, algo: str, env_id: str, unique: bool = False) -> RunDirectory:
        """Create ``log_folder/algo/ENV_N`` with the next free number. If ``unique``, a UUID follows that."""
        suffix = f"_{uuid.uuid4()}" if unique else ""
        return cls(
            create_numbered_directory(
                Path(log_folder).expanduser() / format_directory_name(algo), format_directory_name(env_id), suffix
            )
        )

    @classmethod
    def existing(cls, path: str | Path) -> RunDirectory:
        directory = cls(Path(path).expanduser())
        if not directory.config.is_file():
            problem = "is not a run directory: it has no config.yml" if directory.path.exists() else "does not exist"
            raise UserError(f"{directory} {problem}.{_suggest_run(directory.path)}")
        return directory

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run against other processes. The system frees the lock however this process ends."""
        for link in filter(Path.is_symlink, self.path.iterdir()):
            raise UserError(f"{link} is a link, through which the run would write elsewhere. Put a copy in its place.")
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"{self} is in use by another process. Wait for it to end, or stop it first.") from None
        with lock:
            yield


def format_directory_name(env_id: str) -> str:
    """The name of an environment or algorithm as one safe part of a path."""
    return re.sub(r"[^\w.-]", "-", env_id.rpartition(":")[2].removeprefix("sb3_lab/"))


def create_numbered_directory(parent: Path, stem: str, suffix: str = "") -> Path:
    """Create ``parent/stem_N`` above every N in use. ``mkdir`` decides between processes that start together."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        matches = [
            re.fullmatch(rf"{re.escape(stem)}_(\d+)(_[-0-9a-f]{{36}})?", entry.name) for entry in parent.iterdir()
        ]
        numbers = itertools.count(max((int(match[1]) for match in matches if match), default=0) + 1)
        return next(path for number in numbers if _try_mkdir(path := parent / f"{stem}_{number}{suffix}"))
    except OSError as error:
        raise UserError(f"Cannot write to {parent}: {error.strerror}. Choose another directory.") from None


def _try_mkdir(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _suggest_run(path: Path) -> str:
    nested = [*path.glob("*/config.yml"), *path.glob("*/*/config.yml")]
    if nested:
        return f" The latest run in it is {max(nested, key=lambda config: config.stat().st_mtime).parent}."
    siblings = [str(config.parent) for config in path.parent.glob("*/config.yml")]
    return format_suggestion(str(path), siblings) or " Give a directory that `train` made, such as logs/ALGO/ENV_1."
