"""Opening a trained agent, from a run directory or a model file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_lab.config.environments import get_canonical_name
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.storage.classes import Trust
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory

AGENTS = Path(__file__).parents[2] / "games" / "agents"


def list_pretrained_ids() -> list[str]:
    return sorted(config.parent.name for config in AGENTS.glob("*/config.yml"))


def get_pretrained_directory(env_id: str) -> RunDirectory:
    name, known = get_canonical_name(env_id), list_pretrained_ids()
    if name not in known:
        shipped = f" There are agents for {', '.join(known)}." if known else ""
        raise UserError(
            f"No agent ships for {env_id!r}.{format_suggestion(name, known)}{shipped} Or train one with `train`."
        )
    return RunDirectory(AGENTS / name)


def load(path: str | Path, best: bool = False, *, trust: Trust = (), **arguments: Any) -> Any:
    """Load the agent in a model file, or a run directory's final one. Its ``predict`` takes raw observations.

    :param best: Load the run's model with the best evaluation instead.
    :param trust: Your own modules that the model may import, or the classes themselves.
    :param arguments: Those of SB3's ``load``: ``env``, ``device``, ``custom_objects``.
    """
    from sb3_lab.storage.agent import load_agent  # needs torch, which finding a file does not

    return load_agent(find_model_file(path, best), trust=trust, **arguments)


def pretrained(env_id: str, **arguments: Any) -> Any:
    """Return the trained agent that ships for one of the built-in games. ``arguments`` are those of `load`."""
    return load(get_pretrained_directory(env_id).path, **arguments)


def find_model_file(path: str | Path, best: bool = False) -> Path:
    """The file that ``path`` stands for, which may be a shipped agent's id. As in SB3, ``.zip`` may be left out."""
    path = Path(path).expanduser()
    for file in (path, Path(f"{path}.zip")):
        if file.is_file() and not path.is_dir():
            if best:
                raise UserError(f"{file} is a single model. Give its run directory to get the best one.")
            return file
    if path.is_dir() and (zoo := ZooRunDirectory.of(path)):
        return zoo.model(best)
    is_shipped = not path.exists() and get_canonical_name(str(path)) in list_pretrained_ids()
    return _find_model(get_pretrained_directory(str(path)) if is_shipped else RunDirectory.existing(path), best)


def _find_model(directory: RunDirectory, best: bool) -> Path:
    expected = directory.best_model if best else directory.final_model
    if expected.is_file():
        return expected
    if directory.final_model.is_file():
        raise UserError(f"{directory} has no best model, since it was never evaluated. Use its final one.")
    hint = ", or take its best model so far with --best (best=True in Python)" * directory.best_model.is_file()
    raise UserError(
        f"{directory} has not finished, so it has no {expected.name}. Finish it with `train --resume`{hint}."
    )


@dataclass(frozen=True)
class WarmStart:
    """The whole model in ``file``, or only its layers whose names hold ``layers``."""

    file: Path
    layers: str | None = None

    @classmethod
    def of(cls, source: Any, layers: Any = None) -> WarmStart | None:
        """``source`` is a run directory, a model file, a shipped agent's id, or None."""
        if layers and not source:
            raise UserError(f"--layers {layers} selects among the weights of a trained agent. Name one with -i.")
        return cls(find_model_file(str(source)), str(layers) if layers else None) if source else None

    def apply(self, agent: Any) -> None:
        agent.warm_start(self.file, layers=self.layers)

    def identity(self) -> list[str | None]:
        """By content, since the file may be moved, or trained further."""
        with self.file.open("rb") as file:
            return [hashlib.file_digest(file, "sha256").hexdigest(), self.layers]
