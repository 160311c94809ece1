"""Opening a dataset from any source, an earlier run's replay buffer among them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.datasets.minari import find_minari_data, read_minari_dataset
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.errors import UserError


def read_dataset(source: str | Path, columns: Mapping[str, str | Sequence[str]] | None = None) -> Dataset:
    """Read a CSV, Parquet or ``.npz`` file, a Minari directory or id, or a run directory with a saved buffer.

    :param columns: For a table, the names of each role's columns, as a list or separated by commas.
    """
    path = Path(source).expanduser()
    if path.is_file():
        from sb3_lab.common.datasets.columns import read_table_dataset  # which imports polars

        listed = {
            role: names.split(",") if isinstance(names, str) else [*map(str, np.ravel(names))]
            for role, names in (columns or {}).items()
        }
        return read_table_dataset(path, listed)
    minari_data = find_minari_data(str(source))
    if not (minari_data or (path / "config.yml").is_file()):
        raise UserError(f"dataset={str(source)!r} is no file, run directory or local Minari dataset.")
    if columns:
        raise UserError(f"columns applies to tables, and dataset={str(source)!r} is not one. Remove --columns.")
    return read_minari_dataset(minari_data) if minari_data else _read_run_buffer(path)


def _read_run_buffer(path: Path) -> Dataset:
    from sb3_lab.storage.agent import load_agent  # which imports torch

    if not all((path / name).is_file() for name in ("final_model.zip", "replay_buffer.zip")):
        raise UserError(f"The run {path} has no replay_buffer.zip. Train it to its end with --save-replay-buffer.")
    agent: Any = load_agent(path / "final_model.zip", device="cpu")
    agent.load_replay_buffer(path / "replay_buffer.zip")
    buffer = agent.replay_buffer
    rows = (np.arange(buffer.size()) + (buffer.pos if buffer.full else 0)) % buffer.buffer_size

    def concatenate_envs(values: Any) -> np.ndarray:
        return np.concatenate(np.swapaxes(values[rows], 0, 1))

    actions, dones = concatenate_envs(buffer.actions), concatenate_envs(buffer.dones) > 0
    if hasattr(agent.action_space, "low"):
        actions = agent.policy.unscale_action(actions.reshape(-1, *agent.action_space.shape))
    terminated = dones & (concatenate_envs(buffer.timeouts) == 0)
    dones[len(rows) - 1 :: max(len(rows), 1)] = True
    return Dataset(
        str(path),
        tree_map(concatenate_envs, buffer.observations),
        agent._action_adapter(actions) if agent._action_adapter else actions,
        concatenate_envs(buffer.rewards),
        tree_map(concatenate_envs, buffer.next_observations),
        terminated,
        dones,
        agent.env_spaces[1],
    )
