"""Serialization of a stack of wrappers and its environments.

A layer with ``get_state`` and ``set_state`` defines its own state. Of any other wrapper, the numeric attributes
are saved. If a layer has other state, the remaining layers are restored and the environment is reset.
"""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import PassiveEnvChecker
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.envs.worker_vec_env import WorkerVecEnv
from sb3_lab.common.utils.transparent import TransparentWrapper
from sb3_lab.errors import UserError
from sb3_lab.masks import MaskAsMethod
from sb3_lab.storage import fields, streams
from sb3_lab.storage.attributes import get_declared_names, get_transient_names, reject_unknown_names
from sb3_lab.storage.values import decode, encode

# Monitors also hold file handles, timestamps and an unbounded history.
_STORED_BY_CLASS: dict[type, tuple[str, ...]] = {
    Monitor: ("rewards", "needs_reset", "total_steps", "current_reset_info"),
    VecMonitor: ("episode_returns", "episode_lengths", "episode_count"),
    PassiveEnvChecker: (),
}
_SIMPLE_TASKS = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.")
_IGNORED_ATTRIBUTES = frozenset(
    {"env", "venv", "class_attributes", "metadata", "_metadata", "spec", "_cached_spec", "_saved_kwargs"}
    | {"num_envs", "reset_infos", "_seeds", "_options", "_np_random_seed"}
)

SeparateEnvs = DummyVecEnv | SubprocVecEnv | WorkerVecEnv
StackState = list[Any]
"""For each layer, outermost first: its class's name, its state, and notes."""


class StackMismatchError(UserError):
    """The saved layers are not those of this environment."""


class StateAccess(TransparentWrapper):
    """The outermost wrapper of an environment in a ``SubprocVecEnv``. It exposes the layers to ``env_method``."""

    def stack_state(self) -> StackState:
        return stack_state(self.env)

    def restore_stack(self, state: StackState, mid_episode: bool) -> list[str]:
        env = self.env
        if state[0][0] != "MaskAsMethod" and (wrapper := unwrap_wrapper(env, MaskAsMethod)):
            env = wrapper.env  # release 0.1 did not save that layer from a subprocess
        return restore_stack(env, state, mid_episode)

    def call_with_attribute(self, function: Any, name: str, *args: Any) -> Any:
        return function(self.get_wrapper_attr(name), *args)


def stack_state(env: gym.Env | VecEnv) -> StackState:
    return [[_get_layer_name(layer), *_describe_layer(layer)] for layer in _iterate_layers(env)]


def is_complete(state: StackState | None) -> bool:
    """Whether every layer's state was saved, so that the episodes in progress can continue."""
    return state is not None and all(notes.get("whole", True) for _, _, notes in state)


def restore_stack(env: gym.Env | VecEnv, state: StackState, mid_episode: bool = True) -> list[str]:
    """Restore the result of ``stack_state`` into an equal stack. Return the reasons why it may be inexact.

    The stack must have been reset, so that it has all its attributes. Without ``mid_episode``, reset it again after.
    """
    layers = list(_iterate_layers(env))
    saved_names, names = [name for name, _, _ in state], list(map(_get_layer_name, layers))
    if saved_names != names:
        raise StackMismatchError(
            f"Environment mismatch: saved layers={saved_names}, expected {names}. Use the same ones."
        )
    reasons = []
    for layer, (_, layer_state, notes) in zip(layers, state, strict=True):
        if isinstance(layer, SeparateEnvs) and not fields.has_state_methods(layer):
            reasons += _restore_vec_env(layer, layer_state, mid_episode) if layer_state else []
        elif type(layer) is Monitor and not mid_episode:
            layer.allow_early_resets = True
        elif notes.get("whole", True):
            reasons += _list_map_warnings(layer, layer_state)
            _restore_layer(layer, layer_state, notes)
    if mid_episode:  # only now, as a wrapper's state may include what it wraps
        reasons += [
            reason
            for layer, (*_, notes) in zip(layers, state, strict=True)
            if (reason := _find_inexact_reason(layer, notes))
        ]
    return list(dict.fromkeys(reasons))


def _get_layer_name(layer: Any) -> str:
    """Environments have the same state in this process as in subprocesses."""
    return (DummyVecEnv if type(layer) in (SubprocVecEnv, LeanVecEnv, WorkerVecEnv) else type(layer)).__name__


def _iterate_layers(env: Any) -> Iterator[Any]:
    if not isinstance(env, TransparentWrapper):
        yield env
    if isinstance(env, VecEnvWrapper | gym.Wrapper):
        yield from _iterate_layers(env.venv if isinstance(env, VecEnvWrapper) else env.env)


def _describe_layer(layer: Any) -> tuple[Any, dict[str, Any]]:
    notes: dict[str, Any] = {
        "streams": {name: streams.get_space_rng_states(space) for name, space in _get_seeded_spaces(layer).items()}
    }
    try:
        if fields.has_state_methods(layer):
            return fields.encode_object_state(layer), notes | _get_user_metadata(layer)
        if isinstance(layer, SeparateEnvs):
            state = _get_vec_env_state(layer)
            return state, notes | {"whole": all(map(is_complete, state["lanes"]))}
        return _get_numeric_state(layer), notes
    except Exception:  # An error in one layer must not prevent the checkpoint.
        return None, {"whole": False}


def _get_user_metadata(layer: Any) -> dict[str, Any]:
    """A user's ``get_state`` may omit ``np_random``, or values that the constructor sampled."""
    if not fields.is_user_code(type(layer)):
        return {}
    return {
        "np_random": encode(vars(layer).get("_np_random")),
        "checksums": fields.compute_checksums(layer, _IGNORED_ATTRIBUTES),
    }


def _get_seeded_spaces(layer: Any) -> dict[str, gym.Space]:
    """The layer's spaces that have a random generator."""
    spaces = {name: value for name, value in vars(layer).items() if isinstance(value, gym.Space)}
    return {name: space for name, space in spaces.items() if vars(space).get("_np_random") is not None}


def _get_skipped_names(layer: Any) -> frozenset[str]:
    if type(layer) in _STORED_BY_CLASS:
        return frozenset(vars(layer)) - set(_STORED_BY_CLASS[type(layer)])
    return _IGNORED_ATTRIBUTES | get_transient_names(type(layer))


def _get_numeric_state(layer: Any) -> dict[str, Any]:
    is_simple_task = _is_simple_task(layer)  # whose other attributes are for rendering
    if not (is_simple_task or isinstance(layer, gym.Wrapper | VecEnvWrapper)):
        raise TypeError("an environment may keep its state anywhere, such as in a physics engine")
    state, opaque = fields.get_numeric_fields(layer, _get_skipped_names(layer))
    if opaque and not (is_simple_task or type(layer) in _STORED_BY_CLASS):
        raise TypeError(f"the attributes {opaque} are not numeric")
    return state


def _restore_layer(layer: Any, state: Any, notes: dict[str, Any]) -> None:
    if notes.get("np_random"):
        fields.restore_fields(layer, {"_np_random": notes["np_random"]})
    if fields.has_state_methods(layer):
        layer.set_state(decode(state))
    else:
        if type(layer).__module__.startswith("sb3_lab"):
            reject_unknown_names(type(layer), state.keys() - vars(layer).keys() - get_declared_names(type(layer)))
        fields.restore_fields(layer, state, _get_skipped_names(layer))
    for name, saved in notes.get("streams", {}).items():
        if isinstance(space := vars(layer).get(name), gym.Space):
            streams.set_space_rng_states(space, saved)


def _list_map_warnings(layer: Any, state: Any) -> list[str]:
    """FrozenLake can generate an unseeded map. It is restored here, but not in evaluation environments."""
    if _is_simple_task(layer) and "desc" in state and not np.array_equal(decode(state["desc"]), layer.desc):
        return [f"Each new {type(layer).__name__} draws a map, and those for evaluation cannot be saved."]
    return []


def _is_simple_task(layer: Any) -> bool:
    return type(layer).__module__.startswith(_SIMPLE_TASKS)


def _find_inexact_reason(layer: Any, notes: dict[str, Any]) -> str | None:
    name = type(layer).__name__
    if fields.has_state_methods(layer):
        now = fields.compute_checksums(layer, _IGNORED_ATTRIBUTES) if notes.get("checksums") else {}
        changed = [field for field, checksum in notes.get("checksums", {}).items() if now.get(field) != checksum]
        return f"{name}.{changed[0]} cannot be saved unless get_state() gives it, and differs now." if changed else None
    functions = [value for field, value in vars(layer).items() if callable(value) and field not in _IGNORED_ATTRIBUTES]
    if any(map(fields.is_user_code, (type(layer), *functions))):
        return f"Any state of {name} but its numeric attributes cannot be saved. Define get_state() and set_state()."
    return None


def _get_vec_env_state(venv: SeparateEnvs) -> dict[str, Any]:
    if isinstance(venv, DummyVecEnv):
        stacks = [stack_state(env) for env in venv.envs]
    elif venv.has_attr("stack_state"):
        stacks = venv.env_method("stack_state")
    else:
        raise TypeError("the environments in subprocesses have no stack_state method")
    # ``reset_infos`` may hold the next action mask.
    infos = [{key: value for key, value in info.items() if fields.is_numeric(value)} for info in venv.reset_infos]
    return {"lanes": stacks, "reset_infos": encode(infos)}


def _restore_vec_env(venv: SeparateEnvs, state: dict[str, Any], mid_episode: bool) -> list[str]:
    reasons = []
    for index, stack in zip(range(venv.num_envs), state["lanes"], strict=True):
        if isinstance(venv, DummyVecEnv):
            reasons += restore_stack(venv.envs[index], stack, mid_episode)
        else:
            reasons += venv.env_method("restore_stack", stack, mid_episode, indices=index)[0]
    venv.reset_infos = decode(state["reset_infos"])
    return reasons
