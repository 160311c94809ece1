"""The layout of an RL Zoo run directory."""

import os
import re
from pathlib import Path
from typing import Any

from sb3_lab.errors import UserError

_MAX_CONFIG_BYTES = 2**18


class ZooRunDirectory:
    """``RUN/ENV.zip`` is its final model, and ``RUN/ENV/`` holds its settings."""

    def __init__(self, settings: Path) -> None:
        self.path, self.final_model = settings.parent, settings.parent / f"{settings.name}.zip"
        self.config, self.arguments = settings / "config.yml", settings / "args.yml"
        self.statistics = settings / "vecnormalize.pkl"

    @classmethod
    def of(cls, path: Any) -> ZooRunDirectory | None:
        """Return the run whose directory or model file is ``path``."""
        if not isinstance(path, str | os.PathLike):
            return None
        directory = Path(path) if Path(path).is_dir() else Path(path).parent
        found = (item.parent for item in sorted(directory.glob("*/args.yml")) if item.with_name("config.yml").is_file())
        runs = (cls(settings) for settings in found)
        return next((run for run in runs if Path(path).is_dir() or run._has_model_called(Path(path).name)), None)

    @classmethod
    def is_one(cls, path: Any) -> bool:
        return isinstance(path, str | os.PathLike) and Path(path).is_dir() and cls.of(path) is not None

    def _has_model_called(self, name: str) -> bool:
        own = rf"({re.escape(self.final_model.stem)}|best_model|rl_model_\d+_steps)(\.zip)?"
        return re.fullmatch(own, name) is not None

    def model(self, best: bool = False) -> Path:
        expected = self.path / "best_model.zip" if best else self.final_model
        if not expected.is_file():
            others = ", ".join(sorted(file.name for file in self.path.glob("*.zip"))) or "none"
            raise UserError(f"RL Zoo's run {self.path} has no {expected.name}. Name one of its models: {others}.")
        return expected

    def normalizes_observations(self) -> bool:
        with self.config.open("rb") as file:
            text = file.read(_MAX_CONFIG_BYTES).decode(errors="replace")
        is_on = re.search(r"- normalize\s+- (?!false|null)", text) or self.statistics.exists()
        return bool(is_on) and not re.search(r"norm_obs\W+false", text, re.IGNORECASE)
