"""The checkpoint state of an agent, for exact resume."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise

from sb3_lab.errors import UserError
from sb3_lab.storage import fields, streams
from sb3_lab.storage.attributes import (
    UnknownStateError,
    encode_attributes,
    get_protected_names,
    list_undeclared,
    validate_state_names,
)
from sb3_lab.storage.buffers import end_episodes, get_buffer_state, list_buffer_warnings, restore_buffer
from sb3_lab.storage.environment import StackMismatchError, is_complete, restore_stack, stack_state
from sb3_lab.storage.normalizer import build_normalizer, copy_statistics, describe_normalizer
from sb3_lab.storage.optimizers import adopt_optimizers, describe_optimizers
from sb3_lab.storage.tree import copy_tree
from sb3_lab.storage.user_state import (
    convert_like,
    describe_objects,
    get_network_state,
    restore_networks,
    restore_objects,
)
from sb3_lab.storage.values import collect_tags, decode, encode, get_noise_classes
from sb3_lab.storage.weights import get_torch_variables, restore_torch_variables

# The agent that resumes was built from the same settings, so it has these already, and no file need be trusted.
_REBUILT_TAGS = {"class", "space", "missing", "constant", "linear", "schedule"}
_SESSION_SETTINGS = ("verbose",)


class InexactResumeWarning(UserWarning):
    """A reason why a resumed run may differ from an uninterrupted one."""


def get_agent_state(agent: BaseAlgorithm) -> dict[str, Any]:
    attributes = encode_attributes(agent, exclude=[*_SESSION_SETTINGS, *_get_stateful_attributes(agent)])
    buffer = getattr(agent, "replay_buffer", None)
    return {
        "attributes": {name: value for name, value in attributes.items() if not collect_tags(value) & _REBUILT_TAGS},
        "undeclared": list_undeclared(type(agent), [*attributes, *_get_stateful_attributes(agent)]),
        "unsaved": [name for name, value in attributes.items() if _may_be_lost(name, vars(agent)[name], value)],
        "objects": describe_objects(agent, attributes),
        "in_progress": {name: encode(vars(agent)[name]) for name in _list_episode_attributes(agent)},
        "parameters": agent.get_parameters(),
        "optimizers": describe_optimizers(agent),
        "networks": get_network_state(agent),
        "variables": get_torch_variables(agent),
        "parts": {name: part.get_state() for name, part in _get_stateful_attributes(agent).items()},
        "buffer": None if buffer is None else get_buffer_state(buffer),
        "normalizer": describe_normalizer(agent._vec_normalize_env),
        "environment": None if agent.env is None or agent._last_obs is None else stack_state(agent.env),
        "action_streams": streams.get_space_rng_states(agent.action_space),
        "global_streams": streams.get_global_rng_states(),
    }


def _list_episode_attributes(agent: BaseAlgorithm) -> list[str]:
    """What SB3 keeps of the episodes in progress but leaves out of a model, such as a recurrent network's state."""
    return [name for name in agent._excluded_save_params() if name.startswith("_last_") and name in vars(agent)]


def _may_be_lost(name: str, value: Any, encoded: Any) -> bool:
    """Functions and kwargs are rebuilt from the settings. Any other object may have mutable state."""
    is_setting = name.endswith("_kwargs") or (callable(value) and not isinstance(value, ActionNoise | th.nn.Module))
    return "missing" in collect_tags(encoded) and not is_setting


def restore_agent(agent: BaseAlgorithm, state: dict[str, Any]) -> bool:
    """The inverse of ``get_agent_state``. Warn of each inexact part, and return whether the episodes continue."""
    if (n_envs := state["attributes"]["n_envs"]) != agent.n_envs:
        raise UserError(f"The checkpoint has n_envs={n_envs}, but the agent has {agent.n_envs}. Use the same number.")
    validate_state_names(agent, state)
    state = {name: part if name == "buffer" else copy_tree(part) for name, part in state.items()}  # it may hold views
    parameters, reasons = adopt_optimizers(agent, state)
    agent.set_parameters(parameters)
    restore_torch_variables(agent, state["variables"])
    reasons += restore_networks(agent, state["networks"]) + _list_inexact_reasons(agent, state)
    _restore_attributes(agent, state["attributes"])
    reasons += restore_objects(agent, state["objects"])
    for name in state["in_progress"].keys() & _list_episode_attributes(agent):
        vars(agent)[name] = convert_like(vars(agent)[name], decode(state["in_progress"][name]))
    if state["buffer"] is not None:
        restore_buffer(agent.replay_buffer, state["buffer"])  # type: ignore[attr-defined]
        reasons += list_buffer_warnings(agent.replay_buffer)  # type: ignore[attr-defined]
    episodes_continue = _restore_environment(agent, state, reasons)
    for name, part in _get_stateful_attributes(agent).items():
        if name in state["parts"]:
            part.set_state(state["parts"][name])
    streams.set_space_rng_states(agent.action_space, state["action_streams"])
    streams.set_global_rng_states(state["global_streams"])
    for reason in reasons:
        warnings.warn(reason, InexactResumeWarning, stacklevel=3)
    return episodes_continue


def _list_inexact_reasons(agent: BaseAlgorithm, state: dict[str, Any]) -> list[str]:
    unsaved, objects = state["unsaved"], state["objects"]
    reasons = [f"The agent's {name} cannot be saved, so it is recreated." for name in unsaved if name not in objects]
    reasons += [f"Of the agent's {name}, only the weights and data are saved." for name in unsaved if name in objects]
    if agent.use_sde:
        reasons.append("With use_sde, a rollout's noise cannot be saved, so it is resampled.")
    if agent.device.type != "cpu":
        reasons.append(f"Arithmetic on {agent.device.type} does not repeat bit for bit.")
    return reasons


def _get_stateful_attributes(agent: BaseAlgorithm) -> dict[str, Any]:
    """The attributes that keep their own state, apart from the buffer and the environment."""
    return {
        name: part
        for name, part in vars(agent).items()
        if hasattr(type(part), "get_state") and part is not agent.env and name != "replay_buffer"
        if fields.has_state_methods(part) and not isinstance(part, th.Generator | np.random.RandomState)
    }


def _restore_attributes(agent: BaseAlgorithm, saved: dict[str, Any]) -> None:
    trust = get_noise_classes(agent.action_noise)
    for name in saved.keys() - get_protected_names(agent):
        present, value = vars(agent).get(name), decode(saved[name], name, trust)
        # RNGs and tensors are updated in place, because other objects may reference them.
        if isinstance(present, np.random.Generator):
            present.bit_generator.state = value.bit_generator.state
        elif isinstance(present, th.Tensor) and present.shape == value.shape:
            present.detach().copy_(value)
        else:
            vars(agent)[name] = convert_like(present, value)


def _restore_environment(agent: BaseAlgorithm, state: dict[str, Any], reasons: list[str]) -> bool:
    if agent.env is not None and state["environment"] is not None:
        if not (complete := is_complete(state["environment"])):
            _reseed_env(agent)
        agent.env.reset()  # A restored wrapper such as EpisodicLifeEnv may require an episode in progress.
        try:
            reasons += restore_stack(agent.env, state["environment"], mid_episode=complete)
        except StackMismatchError, UnknownStateError:
            raise
        except Exception as error:  # A layer raised. The agent's state is valid, so continue with new episodes.
            reasons.append(f"Restoring the environment's state failed ({type(error).__name__}: {error}).")
        else:
            if complete:
                return True
    if (normalizer := agent._vec_normalize_env) is not None:
        copy_statistics(build_normalizer(state["normalizer"], agent.observation_space), normalizer)
    if agent._last_obs is None:
        return True  # no episode had begun
    begin_new_episodes(agent)
    return False


def begin_new_episodes(agent: BaseAlgorithm) -> None:
    agent._last_obs = None  # so that `learn` resets the environment
    _reseed_env(agent)
    if (buffer := getattr(agent, "replay_buffer", None)) is not None:
        end_episodes(buffer)
    if agent.action_noise is not None:
        agent.action_noise.reset()


def _reseed_env(agent: BaseAlgorithm) -> None:
    if agent.env is not None and agent.seed is not None:
        agent.env.seed(streams.derive_resume_seed(agent.seed, agent.num_timesteps))
