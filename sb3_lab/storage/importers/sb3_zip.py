"""Converts a Stable-Baselines3 zip to the tree of an sb3_lab model file."""

import contextlib
import json
import pkgutil
import warnings
from collections.abc import Callable, Collection
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_lab import registry
from sb3_lab.errors import UserError
from sb3_lab.storage.archive import MAX_JSON_BYTES, File, format_path, open_zip
from sb3_lab.storage.attributes import SB3_TRANSIENT_ATTRIBUTES
from sb3_lab.storage.classes import get_class_path
from sb3_lab.storage.importers import sb3_metadata
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory
from sb3_lab.storage.values import UnserializableValue, encode
from sb3_lab.storage.weights import read_stock_tensors

# By the module of a file's policy: the algorithm's registered name, and the class that wrote the file.
_ALGORITHMS = {
    "stable_baselines3.dqn.policies": ("dqn", "stable_baselines3:DQN"),
    "stable_baselines3.td3.policies": ("td3", "stable_baselines3:TD3"),
    "stable_baselines3.sac.policies": ("sac", "stable_baselines3:SAC"),
    "stable_baselines3.common.policies": ("ppo", "stable_baselines3:PPO"),
    "sb3_contrib.qrdqn.policies": ("qrdqn", "sb3_contrib:QRDQN"),
    "sb3_contrib.common.maskable.policies": ("maskable-ppo", "sb3_contrib:MaskablePPO"),
}
# For a user's own policy, an attribute that only that algorithm has.
_ALGORITHM_BY_ATTRIBUTE = {
    "n_quantiles": "qrdqn",
    "exploration_rate": "dqn",
    "policy_delay": "td3",
    "target_entropy": "sac",
}
_SPACES = ("observation_space", "action_space")
_NEEDED_TO_PREDICT = ("policy_class", "policy_kwargs", *_SPACES)
_READERS: dict[str, Callable[[Any], Any]] = {
    "action_noise": sb3_metadata.parse_noise,
    "train_freq": sb3_metadata.parse_train_freq,
    "target_entropy": lambda _: "auto",  # which older releases turned into a numpy number
    **dict.fromkeys(_SPACES, sb3_metadata.parse_space),
}


class StockModel:
    """A zip, or a run directory of RL Zoo. With ``takes_raw``, the agent must act on raw observations."""

    def __init__(self, path: File, takes_raw: bool) -> None:
        self.zoo, is_folder = ZooRunDirectory.of(path), ZooRunDirectory.is_one(path)
        self.file, self.takes_raw = self.zoo.model() if self.zoo and is_folder else path, takes_raw or is_folder
        with open_zip(self.file) as archive:
            if archive.getinfo("data").file_size > 16 * MAX_JSON_BYTES:  # it holds the latest observations too
                raise UserError(
                    f"{format_path(self.file)} is too large: its settings are over {MAX_JSON_BYTES >> 16} MiB."
                )
            self.data: dict[str, Any] = dict(json.loads(archive.read("data")))
            self.parameters, self.variables = read_stock_tensors(archive, format_path(self.file))
            self.algorithm = self._algorithm()

    def _algorithm(self) -> str | None:
        module = self.data["policy_class"]["__module__"]
        if module in _ALGORITHMS:
            name = _ALGORITHMS[module][0]
        elif module.startswith(("sb3_contrib.", "sbx.")):
            return None
        else:
            name = next((_ALGORITHM_BY_ATTRIBUTE[key] for key in _ALGORITHM_BY_ATTRIBUTE if key in self.data), "ppo")
        if name == "td3" and self.data["policy_delay"] == 1 and self.data["target_noise_clip"] == 0:
            return "ddpg"
        return None if name == "ppo" and "clip_range" not in self.data else name

    def agent_class(self) -> Any:
        if self.algorithm is None or (spec := registry.get_algorithm_spec(self.algorithm)) is None:
            raise UserError(
                f"{format_path(self.file)} was saved by an algorithm that sb3_lab does not have. "
                "In Python, open it with its own class: "
                "sb3_lab.storage.agent.with_safe_files(A2C).load(path), for example."
            )
        return spec.get_learner_class()

    def tree(self, cls: Any, env: VecEnv | None, provided: Collection[str]) -> dict[str, Any]:
        """``provided`` names the attributes that the caller supplies."""
        self._check_class(cls)
        self._check_statistics(env)
        names = [name for name in self.data if name not in provided and not self._is_transient(name)]
        attributes = {name: self._attribute(name, cls, env) for name in names}
        for kind in ("replay", "rollout"):
            self._clear_default_buffer(attributes, kind)
        if isinstance(kwargs := attributes.get("policy_kwargs"), dict):
            _upgrade_policy_kwargs(kwargs)
        if env is None and "action_space" in attributes and sb3_metadata.is_abridged(self.data["action_space"]):
            raise self._make_pickle_error("action_space")
        defaults = {"normalizer": None, "raw_observations": False, "class": get_class_path(cls)}
        return defaults | {"attributes": attributes, "parameters": self.parameters, "variables": self.variables}

    def _check_class(self, cls: type) -> None:
        name = "td3" if self.algorithm == "ddpg" else self.algorithm
        writer = next((pkgutil.resolve_name(path) for known, path in _ALGORITHMS.values() if known == name), object)
        is_library_class = self.data["policy_class"]["__module__"] in _ALGORITHMS
        if is_library_class and not issubclass(cls, writer):
            raise UserError(
                f"{format_path(self.file)} holds a {writer.__name__}, not a {cls.__name__}. Use sb3_lab.load(path)."
            )

    def _check_statistics(self, env: VecEnv | None) -> None:
        wrapper = None if env is None else unwrap_vec_normalize(env)
        if wrapper is not None and wrapper.ret_rms.count >= 1:
            return
        if self.zoo is not None and self.zoo.normalizes_observations():
            wrapped = f"VecNormalize.load({str(self.zoo.statistics)!r}, venv)"
            problem = (
                f"{format_path(self.file)} needs the statistics of its VecNormalize, which are only in a pickle. "
                f"If you trust it, load with env={wrapped} in Python, and save the agent, which then holds them."
            )
            if self.takes_raw:
                raise UserError(problem)
            warnings.warn(problem, stacklevel=5)
        elif self.zoo is None and "gae_lambda" in self.data and self.data.get("_last_original_obs") is not None:
            hint = "If that scaled observations, pass it to load as env=."
            warnings.warn(f"{format_path(self.file)} was trained behind a VecNormalize. {hint}", stacklevel=5)

    def _is_transient(self, name: str) -> bool:
        """What ``learn`` or ``_setup_model`` recreates."""
        is_episode_state = name.startswith(("_", "ep_")) and sb3_metadata.is_pickled(self.data[name])
        return (
            is_episode_state or name in SB3_TRANSIENT_ATTRIBUTES or "batch_norm_stats" in name or name == "n_quantiles"
        )

    def _attribute(self, name: str, cls: Any, env: VecEnv | None) -> Any:
        fields = self.data[name]
        if not sb3_metadata.is_pickled(fields):
            return encode(fields)
        if name in _SPACES and env is not None and _leaves_space_open(fields, getattr(env, name)):
            return encode(getattr(env, name))
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if name.endswith("_class"):
                return {"@": "class", "value": _get_replacement_policy(cls, sb3_metadata.get_class_name(fields))}
            if sb3_metadata.get_type_name(fields) == "dict":
                return sb3_metadata.parse_kwargs(fields)
            return encode(_READERS.get(name, sb3_metadata.parse_schedule)(fields))
        if name in _NEEDED_TO_PREDICT or sb3_metadata.get_type_name(fields).startswith("numpy."):
            raise self._make_pickle_error(name)
        return encode(UnserializableValue("a pickle"))

    def _clear_default_buffer(self, attributes: dict[str, Any], kind: str) -> None:
        """SB3 stores its default buffer class. Clear it, so that the agent selects its own default."""
        fields = self.data.get(f"{kind}_buffer_class") or {}
        if f"{kind}_buffer_class" in attributes and fields.get("__module__", "").endswith(
            ("common.buffers", "maskable.buffers")
        ):
            attributes[f"{kind}_buffer_class"] = None
            if isinstance(kwargs := attributes.get(f"{kind}_buffer_kwargs"), dict) and "n_steps" in kwargs:
                attributes["n_steps"] = kwargs.pop("n_steps")
                kwargs.pop("gamma", None)

    def _make_pickle_error(self, name: str) -> UserError:
        hint = f"env= or {name}=" if name in _SPACES else f"{name}="
        return UserError(
            f"{format_path(self.file)} holds its {name} only as a pickle, which can run code. Pass {hint} to load."
        )


def _leaves_space_open(fields: dict[str, Any], own: spaces.Space) -> bool:
    """Whether the metadata is too incomplete to compare with the environment's space."""
    try:
        return sb3_metadata.parse_space(fields).shape == own.shape and sb3_metadata.is_abridged(fields)
    except ValueError, LookupError, TypeError:
        return True


def _get_replacement_policy(cls: Any, name: str) -> str:
    """Return the path of the policy of ``cls`` that replaces the SB3 policy ``name``."""
    for policy in cls.policy_aliases.values():
        library = next(base for base in policy.__mro__ if not base.__module__.startswith("sb3_lab."))
        if name == f"{library.__module__}.{library.__name__}":
            return get_class_path(policy)
    return name


def _upgrade_policy_kwargs(kwargs: dict[str, Any]) -> None:
    kwargs.pop("device", None)
    if isinstance(widths := kwargs.get("net_arch"), list) and widths and isinstance(widths[0], dict):
        kwargs["net_arch"] = widths[0]
