"""Minari's datasets."""

import importlib.util
import os
from pathlib import Path

from gymnasium import spaces

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.errors import UserError


def find_minari_data(source: str) -> Path | None:
    """The ``data`` directory of a dataset's directory or id. Nothing is downloaded."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))
    candidates = Path(source).expanduser(), Path(source).expanduser() / "data", root / source / "data"
    return next((path for path in candidates if (path / "metadata.json").is_file()), None)


def read_minari_dataset(path: Path) -> Dataset:
    if importlib.util.find_spec("minari") is None:
        raise UserError(f"{path} is a Minari dataset. Run: pip install 'sb3-lab[minari]'")
    from minari.dataset.minari_storage import MinariStorage

    try:
        # Without these, Minari would import and run the environment that the metadata names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(path).keys():
            raise ValueError("its metadata.json lacks observation_space or action_space")
        storage = MinariStorage.read(path)
        parts = storage.observation_space
        for space in (storage.action_space, *(parts.values() if isinstance(parts, spaces.Dict) else [parts])):
            if space.shape is None:
                raise ValueError(f"it has the nested space {space}; expected arrays, or one Dict of observations")
        episodes = [
            (episode["observations"], episode["actions"], episode["rewards"], bool(episode["terminations"][-1:].any()))
            for episode in storage.get_episodes(range(storage.total_episodes))
        ]
    except (ValueError, KeyError, OSError, ImportError, AssertionError, NotImplementedError) as error:
        raise UserError(f"Cannot read the Minari dataset {path}: {error}.") from None
    return Dataset.from_episodes(str(path), episodes, action_space=storage.action_space)
