"""Weights from an earlier release, in which the same settings built a slightly different network."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.common.spaces.agent import AdaptedAlgorithm
from sb3_lab.errors import UserError
from sb3_lab.storage.migrations.renames import LEGACY_DEFAULTS
from sb3_lab.storage.normalizer import (
    build_normalizer,
    convert_image_spaces,
    get_observation_options,
    normalizes_observations,
)
from sb3_lab.storage.values import decode, encode
from sb3_lab.storage.weight_transfer import add_folded_statistics, get_stored_normalizer, remove_statistics

_OBSERVATION_FIELDS = ("norm_obs", "norm_obs_keys", "obs_rms", "clip_obs")


def rebuild_for_checkpoint(agent: AdaptedAlgorithm, state: dict[str, Any]) -> dict[str, Any]:
    """Give ``agent`` the network that ``state`` has weights for, and return ``state`` in the current form."""
    state = state | {"attributes": dict(state["attributes"])}
    source = None
    if "normalize_observations" not in state["attributes"] and _is_normalizer_from_settings(agent, state):
        source = build_normalizer(state["normalizer"], agent.observation_space)
        _move_statistics_to_policy(agent, state, source)
    saved = {name: decode(state["attributes"].get(name, default)) for name, default in LEGACY_DEFAULTS.items()}
    changed = {name: value for name, value in saved.items() if vars(agent).get(name, value) != value}
    if state["attributes"].get("_has_folded_statistics"):
        changed |= _get_float_image_changes(agent, saved["normalize_observations"])
    if changed:
        vars(agent).update(changed)
        agent._setup_model()
    if source is not None and source.norm_obs:
        state["parameters"] = add_folded_statistics(agent, state["parameters"], source)
    return state


def _get_float_image_changes(agent: AdaptedAlgorithm, setting: dict[str, Any]) -> dict[str, Any]:
    space = convert_image_spaces(agent.observation_space, setting)
    if space == agent.observation_space:
        return {}
    changes: dict[str, Any] = {"observation_space": space} | dict.fromkeys({"replay_buffer"} & vars(agent).keys())
    if agent.policy_class is agent.policy_aliases.get("CnnPolicy") and agent.policy.normalize_images:
        changes["policy_class"] = agent.policy_aliases["MlpPolicy"]  # which was chosen for floats
    return changes


def _is_normalizer_from_settings(agent: AdaptedAlgorithm, state: dict[str, Any]) -> bool:
    """In version 1 the setting ``normalize`` made a ``VecNormalize``. One that the user added is still there."""
    return state["normalizer"] is not None and agent.get_vec_normalize_env() is None


def _move_statistics_to_policy(agent: AdaptedAlgorithm, state: dict[str, Any], source: VecNormalize) -> None:
    if normalizes_observations(source):
        state["attributes"]["normalize_observations"] = encode(get_observation_options(source))
        state["attributes"]["_has_folded_statistics"] = True
    if state["environment"] is None:
        return
    layers = []
    for name, fields, notes in state["environment"]:
        if name != VecNormalize.__name__:
            layers.append([name, fields, notes])
            continue
        state["attributes"]["_last_obs"] = fields["old_obs"]
        if isinstance(agent._vec_normalize_env, RewardNormalizer):
            reward_fields = {key: value for key, value in fields.items() if key not in _OBSERVATION_FIELDS}
            layers.append([RewardNormalizer.__name__, reward_fields, notes])
    state["environment"] = layers


def rebuild_for_warm_start(agent: AdaptedAlgorithm, stored: dict[str, Any]) -> None:
    """Give ``agent`` the network that the model ``stored`` has weights for."""
    if "attributes" in stored and (
        changes := _get_layer_changes(agent, stored) | _get_normalized_key_changes(agent, stored)
    ):
        vars(agent).update(changes)
        agent._setup_model()


def adopt_history_length(agent: Any, stored: dict[str, Any], partial: bool) -> None:
    """With ``history_length="auto"``, take that of the model ``stored``, whose weights were trained with it."""
    saved, current = stored.get("attributes", {}).get("history_length", 0), getattr(agent, "history_length", 0)
    saved = 0 if saved == "auto" else saved
    if current == "auto":
        agent.history_length = saved
        if saved:
            agent._setup_model()
    elif current != saved and not partial:
        raise UserError(f"The saved model has history_length={saved!r}, and this agent {current}. Use the same value.")


def _get_layer_changes(agent: AdaptedAlgorithm, stored: dict[str, Any]) -> dict[str, Any]:
    saved, current = (remove_statistics(state)["policy"] for state in (stored["parameters"], agent.get_parameters()))
    switches = ("head_covers_extractor", "convolves_images") if saved.keys() != current.keys() else ()
    return {name: False for name in switches if vars(agent).get(name) and not stored["attributes"].get(name)}


def _get_normalized_key_changes(agent: AdaptedAlgorithm, stored: dict[str, Any]) -> dict[str, Any]:
    """A ``VecNormalize`` rescales images and flags too."""
    source, setting = get_stored_normalizer(agent, stored), agent.normalize_observations
    saved = (
        get_observation_options(source)
        if source and source.norm_obs
        else stored["attributes"].get("normalize_observations")
    )
    keys = saved.get("keys") if isinstance(saved, dict) else None
    options = dict(setting) if isinstance(setting, Mapping) else {}
    is_same = set(keys or ()) == set(getattr(agent.observation_normalizer, "by_key", ()))
    if not setting or not keys or is_same or "keys" in options:
        return {}
    return {"normalize_observations": options | {"keys": keys}}
