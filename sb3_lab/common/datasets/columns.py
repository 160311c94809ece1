"""From the columns of a table to transitions and episodes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.datasets.tables import Table, normalize_name, read_table
from sb3_lab.errors import UserError, format_suggestion

# The names that each role has unless `columns` gives others. A vector may be numbered, as in obs_0, obs_1.
DEFAULT_NAMES = {
    "observation": ("observation", "observations", "obs"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_observation": ("next_observation", "next_observations", "next_obs"),
    "terminated": ("terminated", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
    "episode": ("episode", "episode_id"),
    "cost": (),  # a column of that name need not be info["cost"]
}
_VECTOR_ROLES = ("observation", "action", "next_observation")
_CONTINUITY_TOLERANCE = 1e-4


def read_table_dataset(path: Path, columns: Mapping[str, Sequence[str]]) -> Dataset:
    expected_names = [name for role in DEFAULT_NAMES for name in columns.get(role, DEFAULT_NAMES[role])]
    table = read_table(path, expected_names)
    roles = _assign_roles(path, table, columns)
    values, row_numbers = _read_roles(path, table, roles)
    order, ends = np.arange(len(row_numbers)), np.zeros(len(row_numbers), bool)
    if "episode" in roles:  # parallel environments interleave their episodes
        labels = table.read_labels(roles["episode"][0]).rank("dense").to_numpy()
        if len(labels) != len(order):
            raise UserError(f"{path} has {len(labels)} episode labels for {len(order)} rewards.")
        _, first_rows, episode_indices = np.unique(labels, return_index=True, return_inverse=True)
        order = np.argsort(first_rows[episode_indices], kind="stable")
        values, ends[:-1] = {role: array[order] for role, array in values.items()}, np.diff(labels[order]) != 0

    def locate(index: int, role: str, column: int) -> str:
        indices = roles.get(role) or roles["observation"]
        name = table.names[indices[column] if len(indices) == values[role][0].size else indices[0]]
        return f"row {row_numbers[order[index + (role not in roles)]]}, column {name!r}"

    flags = {role: values.setdefault(role, np.zeros(len(ends))) for role in ("terminated", "truncated")}
    for role, flag in flags.items():
        if len(invalid := np.flatnonzero((flag != 0) & (flag != 1))):
            raise UserError(f"{path}, {locate(invalid[0], role, 0)}: {role} is {flag[invalid[0]]}; expected 0 or 1.")
    terminated, observations, rewards = flags["terminated"] == 1, values["observation"], values["reward"]
    ends |= terminated | (flags["truncated"] == 1)
    ends[-1] = True
    for role in ("observation", "action", "reward", "next_observation", "cost"):
        if role in values and not (is_finite := np.isfinite(values[role])).all():
            index, column = divmod(int(is_finite.argmin()), values[role][0].size)
            raise UserError(
                f"{path}, {locate(index, role, column)}: the {role} is {np.ravel(values[role][index])[column]}."
            )
    if (successors := values.get("next_observation")) is not None:
        if successors.shape != observations.shape:
            raise UserError(f"{path}: observation has shape {observations.shape}, next_observation {successors.shape}.")
        differs = ~np.isclose(successors[:-1], observations[1:], _CONTINUITY_TOLERANCE, _CONTINUITY_TOLERANCE)
        differs = differs.reshape(len(ends) - 1, observations[0].size) & ~ends[:-1, None]
        if differs.any() and roles.keys() & {"episode", "truncated"}:
            index, column = divmod(int(differs.argmax()), differs.shape[1])
            raise UserError(
                f"{path}, {locate(index + 1, 'observation', column)}: it differs from the previous next_observation "
                f"in {locate(index, 'next_observation', column)}, so rows are missing or out of order. "
                "If an episode ends there, mark that row as truncated."
            )
        ends[:-1] |= differs.any(axis=1)
        arrays = observations, values["action"], rewards, successors, terminated, ends
        return Dataset(str(path), *arrays, costs=values.get("cost"), locate=locate)
    # A truncated episode's last row has no successor, and only supplies the previous row's.
    values["next_observation"], kept = observations, np.flatnonzero(~ends | terminated)
    starts = np.flatnonzero(np.concatenate([[True], ends[:-1]]))
    episode_indices = np.searchsorted(starts, kept, side="right") - 1
    return Dataset(
        str(path),
        observations[kept],
        values["action"][kept],
        rewards[kept],
        observations[kept + ~ends[kept]],
        terminated[kept],
        np.diff(episode_indices, append=-1) != 0,
        costs=values["cost"][kept] if "cost" in values else None,
        logged_returns=np.add.reduceat(rewards, starts)[np.unique(episode_indices)],
        locate=lambda index, role, column: locate(kept[index], role, column),
    )


def _read_roles(path: Path, table: Table, roles: dict[str, list[int]]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    indices = [index for role in roles if role != "episode" for index in roles[role]]
    arrays = dict(zip(indices, table.read_numbers(indices), strict=True))
    if not (row_count := len(arrays[roles["reward"][0]])):
        raise UserError(f"{path} has no rows.")
    for index, array in arrays.items():
        if len(array) != row_count:
            raise UserError(f"{path}: {table.names[index]!r} has {len(array)} rows, but the reward has {row_count}.")
    values = {}
    for role in roles.keys() - {"episode"}:
        parts = [arrays[index].reshape(row_count, -1) for index in roles[role]]
        if role in _VECTOR_ROLES:
            values[role] = (
                arrays[roles[role][0]] if arrays[roles[role][0]].ndim > 2 and not parts[1:] else np.hstack(parts)
            )
        elif parts[0].shape[1] == 1:
            values[role] = parts[0][:, 0].astype(np.float64)
        else:
            raise UserError(f"{path}: {role} has {parts[0].shape[1]} values in each row; expected 1.")
    return values, table.row_numbers if len(table.row_numbers) else np.arange(row_count)


def _assign_roles(path: Path, table: Table, columns: Mapping[str, Sequence[str]]) -> dict[str, list[int]]:
    names, header = [*map(normalize_name, table.names)], ", ".join(table.names)[:500]

    def find_column(name: str) -> int:
        matches = [index for index, other in enumerate(names) if other == normalize_name(name)]
        matches = [index for index in matches if table.names[index] == name] or matches
        if len(matches) != 1:
            hint = "" if matches else format_suggestion(name, table.names)
            raise UserError(f"{path} has {len(matches) or 'no'} columns named {name!r}.{hint} Its columns: {header}.")
        return matches[0]

    roles = {}
    for role, listed in columns.items():
        if role not in DEFAULT_NAMES:
            raise UserError(f"columns has the role {role!r}; expected one of {', '.join(DEFAULT_NAMES)}.")
        if not listed or (len(listed) > 1 and role not in _VECTOR_ROLES):
            raise UserError(f"columns lists {len(listed)} names for {role}: {list(listed)}.")
        roles[role] = [*map(find_column, listed)]
    for role in [role for role in DEFAULT_NAMES if DEFAULT_NAMES[role] and role not in roles]:
        pattern = rf"(?:{'|'.join(DEFAULT_NAMES[role])})" + r"(?:[_.\[]?(\d+)\]?)?" * (role in _VECTOR_ROLES)
        assigned = {index for indices in roles.values() for index in indices}
        matches = [(match, index) for index, name in enumerate(names) if (match := re.fullmatch(pattern, name))]
        numbered = sorted((int(match[1]) if match.lastindex else -1, index) for match, index in matches)
        if len({number for number, _ in numbered}) < len(numbered):
            raise UserError(f"{path} has several columns for {role}. Choose with --columns {role}:NAME, from {header}.")
        found = [index for _, index in numbered if index not in assigned]
        if role == "next_observation" and not found:
            prefixed = [f"next_{names[index]}" for index in roles["observation"]]
            found = [*map(find_column, prefixed)] if set(prefixed) & set(names) else []
        if found:
            roles[role] = found
        elif role in ("observation", "action", "reward"):
            raise UserError(f"{path} has no {role} column. Name it with --columns {role}:NAME. Its columns: {header}.")
    assigned_names = {names[index] for indices in roles.values() for index in indices}
    if "terminated" not in roles and (flags := {"done", "dones"}.intersection(names) - assigned_names):
        raise UserError(f"{path}: column {min(flags)!r} is ambiguous. Add --columns terminated:NAME or truncated:NAME.")
    return roles
