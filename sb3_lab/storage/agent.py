"""Stable-Baselines3's saving and loading without pickles, and exact resume."""

import functools
import json
import warnings
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule, get_system_info

from sb3_lab.common.envs.batched import make_if_batched
from sb3_lab.common.spaces.agent import AdaptedAlgorithm
from sb3_lab.errors import UserError
from sb3_lab.storage import buffers, weight_transfer, weights
from sb3_lab.storage.archive import (
    File,
    StockModelError,
    format_path,
    read_archive,
    wrap_load_errors,
    wrap_read_errors,
    write_archive,
)
from sb3_lab.storage.attributes import SB3_TRANSIENT_ATTRIBUTES, get_protected_names, get_transient_names
from sb3_lab.storage.classes import Trust, is_listed, resolve
from sb3_lab.storage.image_layout import get_channels_last_keys
from sb3_lab.storage.importers.sb3_zip import StockModel
from sb3_lab.storage.importers.zoo_folder import ZooRunDirectory
from sb3_lab.storage.migrations.networks import adopt_history_length, rebuild_for_warm_start
from sb3_lab.storage.migrations.trees import upgrade_checkpoint, upgrade_model
from sb3_lab.storage.model_file import ModelLoader, describe_model
from sb3_lab.storage.normalizer import transfer_normalizer
from sb3_lab.storage.resume import get_agent_state, restore_agent
from sb3_lab.storage.values import UnserializableValue


class SafeAgent(AdaptedAlgorithm):
    """Saving, loading and exact resume without pickles. It goes first among the bases of an agent."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_has_folded_statistics", "_channels_last", "is_pretrained")
    transient_attributes: ClassVar[tuple[str, ...]] = ("_deferred", "_resumed", *SB3_TRANSIENT_ATTRIBUTES)

    _resumed = False
    is_pretrained = False  # if true, the policy selects actions before ``learning_starts`` too
    _has_folded_statistics: bool = False  # the network was first trained behind a VecNormalize
    _channels_last: tuple[str | None, ...] = ()  # an exported policy takes images in the environment's layout

    if not TYPE_CHECKING:
        replay_buffer = buffers.DeferredBuffer()
        rollout_buffer = buffers.DeferredBuffer()

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.env is not None:
            self._channels_last = get_channels_last_keys(self.env) or self._channels_last

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_pretrained and "learning_starts" in kwargs:
            kwargs["learning_starts"] = 0
        return super().collect_rollouts(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *get_transient_names(type(self))]

    def save(
        self,
        path: File,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
        for_playing: bool = False,
    ) -> None:
        """Save the model atomically. ``include`` overrides ``exclude``, and can add ``replay_buffer``.

        ``for_playing`` omits optimizers and target networks, which makes the file about a quarter of the size.
        """
        included = set(include or ())
        if refused := included & get_protected_names(self) - {"replay_buffer"}:
            raise UserError(f"include={sorted(refused)} cannot be stored without pickling. Pass them to load instead.")
        model = describe_model(self, set(exclude or ()) - included, included - {"replay_buffer"}, for_playing)
        if "replay_buffer" in included:
            model["buffer"] = buffers.get_buffer_state(self._require_buffer())
        write_archive(path, "model", model)

    @classmethod
    def load(
        cls,
        path: File,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        trust: Trust = (),
        **kwargs: Any,
    ) -> Self:
        """SB3's ``load``, which also opens SB3's files. ``trust`` lists the modules or classes that may be imported."""
        found = _read(path)
        overrides = _select_stored(found, path, custom_objects) | kwargs
        if print_system_info:
            saved_system = json.dumps(found.get("system") if isinstance(found, dict) else None, indent=2, default=str)
            print(
                f"== CURRENT SYSTEM INFO ==\n{get_system_info(False)[1]}\n== SAVED MODEL SYSTEM INFO ==\n{saved_system}"
            )
        return cls._from_stored(found, path, env, device, overrides, force_reset, trust)

    @classmethod
    def _from_stored(
        cls,
        stored: dict[str, Any] | StockModel,
        path: File,
        env: GymEnv | None,
        device: th.device | str,
        overrides: dict[str, Any],
        force_reset: bool,
        trust: Trust,
    ) -> Self:
        if isinstance(stored, StockModel):
            env = None if env is None else cls._wrap_env(maybe_make_env(make_if_batched(env), 0))
            with wrap_load_errors(path):
                stored = stored.tree(cls, env, overrides)
        with wrap_read_errors(path):
            cls = _select_class(cls, stored["class"], path)
            loader = ModelLoader(upgrade_model(cls, stored), overrides, trust)
        venv = None if env is None else loader.attach(cls, env, force_reset)
        with (
            wrap_load_errors(path, f"Check the values passed to load: {list(overrides)}.")
            if overrides
            else wrap_load_errors(path)
        ):
            agent = loader.build(cls, venv, device)
            if "buffer" in stored:
                try:
                    buffer = agent._require_buffer()
                except UserError as error:  # Predicting does not need it.
                    warnings.warn(f"The model is loaded without its replay buffer. {error}", stacklevel=3)
                else:
                    buffers.restore_buffer(buffer, stored["buffer"])
        return agent

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer states from a dict, an sb3_lab model file or a stock SB3 zip."""
        if isinstance(load_path_or_dict, dict):
            if exact_match:
                weight_transfer.check_same_units(self, load_path_or_dict)
            weights.check_fit(self, load_path_or_dict, exact_match)
            super().set_parameters(load_path_or_dict, exact_match, device)
            return
        stored = weights.read_weights(load_path_or_dict)
        with wrap_load_errors(load_path_or_dict):
            self.set_parameters(
                weight_transfer.get_compatible_parameters(self, stored, not exact_match), exact_match, device
            )

    def warm_start(self, path: File, partial: bool = False, layers: str | None = None) -> list[str]:
        """Load the weights and observation statistics of an sb3_lab model file or a stock SB3 zip.

        Optimizers and counters are not loaded. With ``partial``, only layers of equal name and shape are transferred;
        with ``layers``, only those of them whose name contains that string. Returns the names of the skipped weights.
        After a complete transfer, the agent acts with its policy during the warm-up.
        """
        stored = weights.read_weights(path)
        with wrap_load_errors(path):
            adopt_history_length(self, stored, partial or bool(layers))
            if not (partial or layers):
                rebuild_for_warm_start(self, stored)
            skipped_names = weight_transfer.warm_start(self, stored, partial or bool(layers), layers)
        self.is_pretrained = not (skipped_names or layers)
        return skipped_names

    def save_replay_buffer(self, path: File) -> None:
        write_archive(path, "replay buffer", buffers.get_buffer_state(self._require_buffer()))

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Load a saved buffer into this agent's, which must be of the same type, and grows if necessary."""
        state = read_archive(path, "replay buffer", mapped=True)
        if isinstance(self, OffPolicyAlgorithm) and vars(self).get("replay_buffer") is None:
            vars(self).pop("replay_buffer", None)  # The user may have released it to free its memory.
            vars(self)["_deferred"] = "replay_buffer"
        buffer = self._require_buffer()
        with wrap_load_errors(path):
            buffers.restore_buffer(buffer, state)
        buffer.device = self.device
        # As in SB3, one-step transitions load unchanged. Only n-step returns and HER read past the last one.
        n_steps = max(getattr(owner, "n_steps", 1) for owner in (self, buffer))
        if truncate_last_traj and (n_steps > 1 or hasattr(buffer, "truncate_last_trajectory")):
            buffers.end_episodes(buffer)

    def _require_buffer(self) -> Any:
        if (buffer := getattr(self, "replay_buffer", None)) is None:
            hint = " Its buffer needs an environment: pass one to load." * ("_deferred" in vars(self) and not self.env)
            raise UserError(f"{type(self).__name__} has no replay buffer.{hint}")
        return buffer

    def get_state(self) -> dict[str, Any]:
        """Return the complete training state, as a tree that may contain views. Call it at the start of a rollout."""
        return get_agent_state(self)

    def set_state(self, state: dict[str, Any]) -> bool:
        """Restore ``state`` into an agent with the same settings; continue with ``reset_num_timesteps=False``.

        Returns False if the environment's state could not be saved, so that new episodes begin. Any other possible
        difference from an uninterrupted run issues an ``InexactResumeWarning``.
        """
        with wrap_load_errors("The checkpoint"):
            episodes_continue = restore_agent(self, upgrade_checkpoint(self, state))
        self._resumed = True
        return episodes_continue

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        venv = self._wrap_env(env, self.verbose)
        super().set_env(
            transfer_normalizer(venv, self._vec_normalize_env, self.observation_normalizer is not None), force_reset
        )

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._require_code()
        noise = deepcopy(self.action_noise) if self._resumed and self._last_obs is not None else None
        result = super()._setup_learn(*args, **kwargs)
        if noise is not None and type(noise) is type(self.action_noise):  # SB3 has just reset it
            self.action_noise = noise
        self._resumed = False
        return result

    def _require_code(self) -> None:
        """Raise if a schedule or class that training needs was loaded as an `UnserializableValue`."""
        missing = {
            name: part for name, value in vars(self).items() if isinstance(part := _unwrap(value), UnserializableValue)
        }
        if needed := [name for name in missing if name != "lr_schedule"]:
            raise missing[needed[0]].make_error(needed[0])
        if missing:
            self._setup_lr_schedule()


@functools.cache
def with_safe_files(cls: type[BaseAlgorithm]) -> type[SafeAgent]:
    """Return ``cls`` with `SafeAgent` mixed in, under the same name, which saved files record."""
    names: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    names |= {
        "__reduce__": lambda agent: (_create_uninitialized, (cls,), vars(agent))
    }  # pickle would look it up by that name
    return cls if issubclass(cls, SafeAgent) else type(cls.__name__, (SafeAgent, cls), names)


def _create_uninitialized(cls: type[BaseAlgorithm]) -> SafeAgent:
    return object.__new__(with_safe_files(cls))


def load_agent(
    path: File, env: GymEnv | None = None, device: th.device | str = "auto", trust: Trust = (), **overrides: Any
) -> SafeAgent:
    """Load a model of any class. Its ``predict`` takes raw observations, unless ``env`` has a ``VecNormalize``."""
    stored = _read(path, takes_raw=True)
    with wrap_read_errors(path):
        if isinstance(stored, StockModel):
            cls = stored.agent_class()
        else:
            cls = with_safe_files(resolve(stored["class"], "agent", trust))
            stored["raw_observations"] = True
    overrides = _select_stored(stored, path, overrides.pop("custom_objects", None)) | overrides
    return cls._from_stored(stored, path, env, device, overrides, True, trust)


def _read(path: File, takes_raw: bool = False) -> dict[str, Any] | StockModel:
    with suppress(StockModelError):
        if not ZooRunDirectory.is_one(path):
            return weights.read_model(path)
    return StockModel(path, takes_raw)


def _select_stored(
    stored: dict[str, Any] | StockModel, path: File, custom_objects: dict[str, Any] | None
) -> dict[str, Any]:
    """As in SB3, ``custom_objects`` replaces stored attributes and adds none."""
    with wrap_read_errors(path):
        names = {*(stored.data if isinstance(stored, StockModel) else stored["attributes"]), *SB3_TRANSIENT_ATTRIBUTES}
    return {name: value for name, value in (custom_objects or {}).items() if name in names}


def _unwrap(value: Any) -> Any:
    return vars(value)["value_schedule"] if isinstance(value, FloatSchedule) else value


def _select_class(cls: Any, stored_name: str, path: File) -> Any:
    if not is_listed(stored_name, "agent"):
        return cls  # a user's subclass, which any of its bases may load
    stored_class = resolve(stored_name, "agent")
    if cls.__module__ == "sb3_lab.stock" and cls.__bases__[-1] in stored_class.__bases__:
        return stored_class  # the drop-in for the same algorithm; the stock class would lose part of its state
    # A class of sb3_lab.stock only adds safe files to its last base, whose other subclasses may load them too.
    is_stock = stored_class.__module__ == "sb3_lab.stock"
    if not issubclass(cls, stored_class.__bases__[-1] if is_stock else stored_class):
        raise UserError(
            f"{format_path(path)} holds a {stored_class.__name__}, not a {cls.__name__}. Use sb3_lab.load(path)."
        )
    return cls
