"""Serialization of sb3_lab's and SB3's replay buffers, and lazy allocation of a loaded agent's buffer."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from sb3_lab.errors import UserError
from sb3_lab.storage import fields
from sb3_lab.storage.streams import get_global_rng_states, set_global_rng_states
from sb3_lab.storage.tensors import is_storable
from sb3_lab.storage.tree import copy_tree
from sb3_lab.storage.values import UnserializableValue, decode, encode

_SIZE_SETTING = {"replay_buffer": "buffer_size", "rollout_buffer": "n_steps"}
_PLACEHOLDER_ROWS = 64
# Attributes of the built-in buffers that are settings, or are serialized separately.
_BASE_ATTRIBUTES = frozenset(
    {"pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim", "n_steps", "gamma", "beta", "reward_threshold"}
    | {"optimize_memory_usage", "handle_timeout_termination", "n_sampled_goal", "her_ratio", "copy_info_dict", "env"}
    | {"_arguments", "_stream", "_scratch", "_priorities", "_reserves", "_drawn", "_storage", "device"}
)


def get_buffer_state(buffer: ReplayBuffer) -> Any:
    """Return views of the filled rows, and the numeric attributes of a user's subclass."""
    if fields.has_state_methods(buffer):
        state = fields.encode_object_state(buffer)
        if _has_additions(buffer):
            return state | {"fields": fields.get_numeric_fields(buffer, _BASE_ATTRIBUTES)[0]}
        return state
    rows = buffer.buffer_size if buffer.full else buffer.pos + 1  # optimize_memory_usage writes one row ahead
    arrays = {
        name: array[:rows] if _has_rows(buffer, name, array) else array for name, array in _iterate_arrays(buffer)
    }
    if not getattr(buffer, "copy_info_dict", True):
        del arrays["infos"]  # HER's, all empty
    state = {"rows": buffer.buffer_size, "pos": buffer.pos, "full": buffer.full, "arrays": encode(arrays)}
    others = fields.get_numeric_fields(
        buffer, {*_BASE_ATTRIBUTES, *(name.partition(".")[0] for name, _ in _iterate_arrays(buffer))}
    )
    return state | {"fields": others[0]}


def restore_buffer(buffer: ReplayBuffer, state: Any) -> None:
    """The inverse of ``get_buffer_state``, for a buffer of any size. No transition is dropped."""
    if not fields.has_state_methods(buffer):
        _restore_arrays(buffer, state)
        fields.restore_fields(buffer, state.get("fields", {}), _BASE_ATTRIBUTES)
        return
    if isinstance(state, dict) and {"arrays", "rows", "pos"} <= state.keys():
        _add_rows(buffer, state)
        return
    additions = state.get("fields", {}) if _has_additions(buffer) else {}
    for name, saved in additions.items():
        present = vars(buffer).get(name)
        if isinstance(present, np.ndarray) and _has_rows(buffer, name, present) and np.shape(saved) != present.shape:
            shapes = f"saved shape={np.shape(saved)}, expected {present.shape}"
            raise UserError(f"Replay buffer mismatch in {name}: {shapes}. Use the same buffer_size.")
    may_keep_arrays = fields.is_user_code(type(buffer).set_state)  # type: ignore[attr-defined]
    buffer.set_state(decode(copy_tree(state) if may_keep_arrays else state))  # type: ignore[attr-defined]
    fields.restore_fields(buffer, additions, _BASE_ATTRIBUTES)


def list_buffer_warnings(buffer: ReplayBuffer) -> list[str]:
    """The reasons, if any, why a restored buffer may differ from the saved one."""
    if not _has_additions(buffer):
        return []
    hint = "Give it get_state() and set_state(state)."
    return [f"Any state of {type(buffer).__name__} but its numeric attributes cannot be saved. {hint}"]


def _has_additions(buffer: ReplayBuffer) -> bool:
    """Whether ``buffer`` is a user's subclass that does not override ``get_state``."""
    return fields.is_user_code(type(buffer)) and not fields.is_user_code(getattr(type(buffer), "get_state", None))


def _restore_arrays(buffer: ReplayBuffer, state: Any) -> None:
    saved = decode(state.get("arrays", {}))
    _check_fit(buffer, dict(_iterate_arrays(buffer)), saved)
    needed = len(saved["rewards"])
    if not 0 <= state["pos"] < needed:
        raise ValueError(f"pos={state['pos']} is outside the buffer's {needed} rows")
    # As in SB3, a buffer that has wrapped around keeps its saved length: HER's episode indices depend on it.
    if needed > buffer.buffer_size or (state["full"] and needed != buffer.buffer_size):
        _resize(buffer, needed)
    arrays = dict(_iterate_arrays(buffer))
    for name, array in saved.items():
        arrays[name][: len(array)] = array
    if "ep_length" in arrays:
        arrays["ep_length"][needed:] = 0  # HER samples wherever it finds an episode
    buffer.pos, buffer.full = int(state["pos"]), bool(state["full"])


def _add_rows(buffer: ReplayBuffer, state: Any) -> None:
    """Fill an sb3_lab buffer from the saved arrays of an SB3 buffer."""
    saved, pos = decode(state["arrays"]), int(state["pos"])
    length = len(saved["rewards"])
    order = [*range(pos, length if state["full"] else 0), *range(pos)]
    if saved["rewards"].shape[1:] != (buffer.n_envs,) or len(order) > buffer.buffer_size:
        raise UserError(
            f"Replay buffer mismatch: saved n_envs={saved['rewards'].shape[-1]}, rows={len(order)}; "
            f"expected n_envs={buffer.n_envs}, rows<={buffer.buffer_size}. Use the same buffer_size and n_envs."
        )

    def observations(name: str, row: int) -> Any:
        parts = {key.partition(".")[2]: rows[row] for key, rows in saved.items() if key.startswith(f"{name}.")}
        return parts or saved[name][row]

    has_next = any(key.startswith("next_observations") for key in saved)  # not with optimize_memory_usage
    buffer.reset()
    for row in order if has_next or not state["full"] else order[1:]:
        reached = (
            observations("next_observations", row) if has_next else observations("observations", (row + 1) % length)
        )
        step: list[Any] = [saved[name][row] for name in ("actions", "rewards", "dones")]
        step.append([{"TimeLimit.truncated": flag} for flag in saved["timeouts"][row]])
        buffer.add(observations("observations", row), reached, *step)


def _resize(buffer: ReplayBuffer, rows: int) -> None:
    for name, array in list(_iterate_arrays(buffer)):
        if _has_rows(buffer, name, array):
            attribute, _, key = name.partition(".")
            owner = vars(buffer)[attribute] if key else vars(buffer)
            owner[key or attribute] = np.resize(array, (rows, *array.shape[1:]))
    buffer.buffer_size = rows


def _has_rows(buffer: ReplayBuffer, name: str, array: np.ndarray) -> bool:
    return array.shape[:1] == (buffer.buffer_size,) and name != "_current_ep_start"


def end_episodes(buffer: ReplayBuffer) -> None:
    """Mark the latest transitions as truncated, so that no n-step return crosses into the next episode."""
    if hasattr(buffer, "end_episodes"):
        buffer.end_episodes()
    elif hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()
    elif buffer.handle_timeout_termination and buffer.size() > 0:
        last = buffer.pos - 1
        buffer.timeouts[last, buffer.dones[last] == 0] = 1
        buffer.dones[last] = 1


def _iterate_arrays(buffer: ReplayBuffer) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in vars(buffer).items():
        parts = {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
        for key, part in parts.items():
            if isinstance(part, np.ndarray) and part.ndim and (is_storable(part.dtype) or part.dtype == object):
                yield key, part


def _check_fit(buffer: ReplayBuffer, arrays: dict[str, np.ndarray], saved: dict[str, np.ndarray]) -> None:
    def layout(named: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: (array.shape[1:], array.dtype) for name, array in named.items() if array.dtype != object}

    actual, expected = layout(saved), layout(arrays)
    if names := {name for name, _ in actual.items() ^ expected.items()} | (saved.keys() - arrays.keys()):
        name = min(names)
        raise UserError(
            f"Replay buffer mismatch: the rows of {name} have (shape, dtype)={actual.get(name)}, "
            f"expected {expected.get(name)}. Use the same replay_buffer_class, spaces and n_envs."
        )
    if getattr(buffer, "copy_info_dict", False) and "infos" not in saved:
        warnings.warn("The saved buffer has no infos, so HER relabels its transitions without them.", stacklevel=2)


def set_up_without_buffers(agent: BaseAlgorithm) -> None:
    """Run ``_setup_model`` with a placeholder buffer. ``DeferredBuffer`` allocates the real one."""
    name = next((name for name, size in _SIZE_SETTING.items() if {f"{name}_class", size} <= vars(agent).keys()), None)
    if name is None:
        agent._setup_model()
        return
    attributes, setting = vars(agent), _SIZE_SETTING[name]
    placeholders = {
        setting: min(attributes[setting], _PLACEHOLDER_ROWS * agent.n_envs if name == "replay_buffer" else 1)
    }
    if _find_missing_setting(agent, name) or _lacks_environment(agent, name):
        placeholders |= {f"{name}_class": None, f"{name}_kwargs": {}}
    real = {key: attributes[key] for key in placeholders}
    attributes.update(placeholders)
    _set_up_again(agent)
    attributes.update(real, _deferred=name)
    del attributes[name]


def _find_missing_setting(agent: BaseAlgorithm, name: str) -> str | None:
    return next(
        (key for key in (f"{name}_class", f"{name}_kwargs") if isinstance(vars(agent).get(key), UnserializableValue)),
        None,
    )


def _lacks_environment(agent: BaseAlgorithm, name: str) -> bool:
    """``HerReplayBuffer`` needs the environment's ``compute_reward``."""
    return agent.env is None and hasattr(vars(agent)[f"{name}_class"], "set_env")


def _set_up_again(agent: Any) -> None:
    if vars(agent).get("replay_buffer_class") is NStepReplayBuffer and agent.n_steps > 1:
        agent.replay_buffer_class = None  # SB3 selected it, and would now warn that it is a custom class
    agent._setup_model()


class DeferredBuffer:
    """Allocates a loaded agent's buffer on first use, so that prediction alone allocates none."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, agent: Any, owner: type) -> Any:
        if agent is None:
            return self
        if vars(agent).get("_deferred") != self.name:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        if part := _find_missing_setting(agent, self.name):
            raise vars(agent)[part].make_error(part)
        if _lacks_environment(agent, self.name):
            return None
        # Only `_setup_model` knows a subclass's buffer, and it also replaces the networks: so run it on a copy.
        clone, rng_states = copy.copy(agent), get_global_rng_states()
        vars(clone).update({self.name: None, "set_random_seed": lambda seed=None: None})
        _set_up_again(clone)
        set_global_rng_states(rng_states)
        return vars(agent).setdefault(self.name, vars(clone)[self.name])
