"""Converts an agent to the tree in a model file, and back."""

import functools
import warnings
from annotationlib import Format, get_annotations
from collections.abc import Collection
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_lab.common.envs.batched import make_if_batched
from sb3_lab.common.normalization.rewards import RewardNormalizer
from sb3_lab.common.spaces.agent import AdaptedAlgorithm
from sb3_lab.errors import UserError
from sb3_lab.storage.attributes import (
    encode_attributes,
    get_protected_names,
    get_unstored_names,
    list_undeclared,
    validate_state_names,
)
from sb3_lab.storage.buffers import set_up_without_buffers
from sb3_lab.storage.classes import Trust, get_class_path
from sb3_lab.storage.fields import is_user_code
from sb3_lab.storage.normalizer import (
    build_normalizer,
    convert_image_spaces,
    describe_normalizer,
    extract_reward_normalizer,
    get_observation_options,
    normalizes_observations,
    transfer_normalizer,
)
from sb3_lab.storage.optimizers import adopt_optimizers, describe_optimizers
from sb3_lab.storage.user_state import convert_like, describe_objects, restore_objects
from sb3_lab.storage.values import UnserializableValue, collect_tags, decode, encode
from sb3_lab.storage.weight_transfer import add_folded_statistics
from sb3_lab.storage.weights import (
    get_torch_variables,
    limit_network_size,
    restore_torch_variables,
    strip_training_state,
)

MAX_ENVS = 2**16
_EPISODES_IN_PROGRESS = ("_last_obs", "_last_original_obs", "_last_masks", "ep_info_buffer", "ep_success_buffer")
_KWARGS_SETTINGS = ("policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs")
_ONLY_FOR_TRAINING = ("action_noise", "replay_buffer_class", "rollout_buffer_class", *_KWARGS_SETTINGS[1:])


def describe_model(
    agent: AdaptedAlgorithm, exclude: Collection[str], include: Collection[str], for_playing: bool
) -> dict[str, Any]:
    if agent.n_envs > MAX_ENVS:  # over the reader's limit; the `env` passed to `load` sets `n_envs` again
        exclude = [*exclude, *_EPISODES_IN_PROGRESS]
    attributes = encode_attributes(agent, [*exclude, *(_EPISODES_IN_PROGRESS if for_playing else ())], include)
    attributes["n_envs"] = min(agent.n_envs, MAX_ENVS)
    for name in _KWARGS_SETTINGS:
        if "missing" in collect_tags(attributes.get(name)):
            warnings.warn(f"{name} holds code, which is not saved. Pass {name}= again to load.", stacklevel=3)
    parameters = {name: state for name, state in agent.get_parameters().items() if name not in exclude}
    return {
        "class": get_class_path(type(agent)),
        "attributes": attributes,
        "undeclared": list_undeclared(type(agent), attributes),
        "objects": describe_objects(agent, attributes),
        "parameters": strip_training_state(parameters) if for_playing else parameters,
        "optimizers": {} if for_playing else describe_optimizers(agent),
        "for_playing": for_playing,
        "variables": get_torch_variables(agent),
        "normalizer": describe_normalizer(agent._vec_normalize_env),
        # True where the normaliser is the agent's, not the user's. In version 1 it may cover observations too.
        "raw_observations": isinstance(agent._vec_normalize_env, RewardNormalizer),
        "system": _get_system_info(),
    }


@functools.cache
def _get_system_info() -> dict[str, str]:
    return get_system_info(print_info=False)[0]


def _decode_attribute(name: str, stored: Any, trust: Trust) -> Any:
    """A training-only attribute that cannot be decoded becomes a placeholder, which raises on use."""
    if name not in _ONLY_FOR_TRAINING:
        return decode(stored, name, trust)
    if name in _KWARGS_SETTINGS and "missing" in collect_tags(stored):
        return UnserializableValue(name, stored)
    try:
        return decode(stored, name, trust)
    except UserError as error:
        return UnserializableValue(str(error), stored)


def _is_annotated(cls: type, name: str) -> bool:
    return any(name in get_annotations(base, format=Format.FORWARDREF) for base in cls.__mro__)


class ModelLoader:
    """Rebuilds an agent. ``overrides`` replace stored attributes, which are then not even decoded."""

    def __init__(self, stored: dict[str, Any], overrides: dict[str, Any], trust: Trust) -> None:
        self.stored, self.overrides, self.trust = stored, overrides, trust
        kept = {name: value for name, value in stored["attributes"].items() if name not in overrides}
        self.attributes = {name: _decode_attribute(name, value, trust) for name, value in kept.items()} | overrides
        space, normalizer = self.attributes["observation_space"], stored["normalizer"]
        self.normalizer = None if normalizer is None else build_normalizer(normalizer, space)
        self._folded: VecNormalize | None = None
        if "policy_kwargs" not in self.overrides and "missing" in collect_tags(
            encode(self.attributes.get("policy_kwargs"))
        ):
            raise UserError("The model's policy_kwargs held code, which is not saved. Pass policy_kwargs= to load.")
        if not 1 <= self.attributes["n_envs"] <= MAX_ENVS:
            raise ValueError(f"n_envs={self.attributes['n_envs']} is not between 1 and {MAX_ENVS}")

    def attach(self, cls: type[AdaptedAlgorithm], env: GymEnv | str, force_reset: bool) -> VecEnv:
        """Wrap ``env`` as the agent needs it, and check its spaces against the stored ones."""
        venv = cls._wrap_env(maybe_make_env(make_if_batched(env), 0), self.attributes.get("verbose", 0))
        if not (normalizes_observations(self.normalizer) and normalizes_observations(unwrap_vec_normalize(venv))):
            self._fold_normalizer()
        venv = transfer_normalizer(venv, self.normalizer, bool(self.attributes.get("normalize_observations")))
        try:
            check_for_correct_spaces(
                self._get_policy_spaces(venv), self.attributes["observation_space"], self.attributes["action_space"]
            )
        except ValueError as error:
            raise UserError(f"The model was trained on another task. {' '.join(str(error).split())}") from error
        if force_reset or venv.num_envs != self.attributes["n_envs"]:
            self.attributes["_last_obs"] = None
        self.attributes["n_envs"] = venv.num_envs
        return venv

    def _get_policy_spaces(self, venv: VecEnv) -> Any:
        space = venv.observation_space
        if self.attributes.get("_has_folded_statistics"):
            space = convert_image_spaces(space, self.attributes["normalize_observations"])
        return SimpleNamespace(observation_space=space, action_space=venv.action_space)

    def build[Agent: AdaptedAlgorithm](self, cls: type[Agent], env: VecEnv | None, device: th.device | str) -> Agent:
        if env is None:
            self._fold_normalizer()
        policy = self.attributes.get("policy_class")
        agent = cls(policy=policy, env=env, device=device, _init_setup_model=False)
        validate_state_names(agent, self.stored)
        self._set_attributes(agent)
        restore_objects(agent, self.stored["objects"], skip=self.overrides)  # The constructor's may shape the networks.
        # Trusted user code may build a large network and keep only part of it.
        with nullcontext() if self._names_users_code(cls) else limit_network_size(self.stored["parameters"]):
            set_up_without_buffers(agent)
        self._warn_of_ignored_attributes(agent)
        for line in restore_objects(agent, self.stored["objects"], skip=self.overrides):
            warnings.warn(line, stacklevel=4)
        self._set_weights(agent)
        return agent

    def _names_users_code(self, cls: type) -> bool:
        named = [cls, self.attributes.get("policy_class"), *(self.attributes.get("policy_kwargs") or {}).values()]
        return any(isinstance(item, type) and is_user_code(item) for item in named)

    def _fold_normalizer(self) -> None:
        """With ``raw_observations``, move the observation statistics into the policy, and keep the reward's."""
        if self.normalizer is None or not self.stored["raw_observations"]:
            return
        if self.normalizer.norm_obs:
            if self.attributes.get("normalize_observations"):
                raise UserError("The model normalises, and had a VecNormalize too. Pass one to load as env=.")
            self._folded = self.normalizer
            self.attributes |= {"normalize_observations": get_observation_options(self.normalizer), "_last_obs": None}
            self.attributes["_has_folded_statistics"] = True
        self.normalizer = extract_reward_normalizer(self.normalizer)

    def _set_attributes(self, agent: AdaptedAlgorithm) -> None:
        skipped = (get_protected_names(agent) | self._get_recreated_names(agent)) - self.overrides.keys()
        for name, value in self.attributes.items():
            # A placeholder for code blocks training, which only an attribute that the class knows should do.
            is_new = name not in vars(agent) and name not in self.overrides
            is_extra_code = is_new and "missing" in collect_tags(self.stored["attributes"].get(name))
            if name in skipped or (is_extra_code and not _is_annotated(type(agent), name)):
                continue
            present = None if name in self.overrides else vars(agent).get(name)
            vars(agent)[name] = convert_like(present, value)
        if agent.env is None:
            agent._vec_normalize_env = self.normalizer  # for the next save, or the next environment

    def _get_recreated_names(self, agent: AdaptedAlgorithm) -> set[str]:
        """The attributes that could not be stored, but that a subclass's constructor has recreated."""
        lost = {name: value for name, value in self.attributes.items() if isinstance(value, UnserializableValue)}
        filled = {name for name in self.stored["objects"] if vars(agent).get(name) is not None}
        return filled | {name for name, value in lost.items() if encode(vars(agent).get(name)) == encode(value)}

    def _warn_of_ignored_attributes(self, agent: AdaptedAlgorithm) -> None:
        if ignored := sorted(self.attributes.keys() - vars(agent).keys() - get_unstored_names(agent)):
            hint = "To keep one, create it in the constructor of a subclass."
            warnings.warn(f"The attributes {ignored} hold or replace code, so they are ignored. {hint}", stacklevel=4)

    def _set_weights(self, agent: AdaptedAlgorithm) -> None:
        parameters, lost = adopt_optimizers(agent, self.stored, self.trust)
        for line in lost:
            warnings.warn(line, stacklevel=5)
        agent.set_parameters(
            parameters if self._folded is None else add_folded_statistics(agent, parameters, self._folded)
        )
        restore_torch_variables(agent, self.stored["variables"])
        if agent.use_sde:
            agent.policy.reset_noise()  # type: ignore[operator]
