"""Which attributes of an agent or wrapper are stored, and which a file may set.

Each class of this package lists its attributes in ``stored_attributes`` or ``transient_attributes``. A file lists its
other attributes, SB3's and the user's, under ``undeclared``. A stored name that is in neither list is an error.
"""

import functools
from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_lab.errors import UserError
from sb3_lab.storage.values import encode

# SB3 stores these. A path and a clock belong to one process, and `_setup_model` rebuilds the others.
SB3_TRANSIENT_ATTRIBUTES = (
    *("tensorboard_log", "start_time"),
    *("lr_schedule", "exploration_schedule", "batch_norm_stats", "batch_norm_stats_target"),
)
_SPACES = ("observation_space", "action_space")


class UnknownStateError(UserError):
    """A file holds state that the loading class does not declare."""


def reject_unknown_names(cls: type, names: set[str]) -> None:
    if names:
        raise UnknownStateError(
            f"The file holds the attributes {sorted(names)}, which {cls.__name__} does not declare, so their state "
            "would be lost. Load it with the class and the sb3_lab release that saved it."
        )


def get_transient_names(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name in vars(base).get("transient_attributes", ())}


def get_declared_names(cls: type) -> set[str]:
    """The stored and transient attributes of ``cls`` and its bases."""
    return get_transient_names(cls).union(*(vars(base).get("stored_attributes", ()) for base in cls.__mro__))


def get_unstored_names(agent: BaseAlgorithm) -> set[str]:
    state_dicts, variables = agent._get_torch_save_params()
    return {*agent._excluded_save_params(), *(name.split(".")[0] for name in state_dicts + variables)}


def get_protected_names(agent: BaseAlgorithm) -> set[str]:
    """Names that no file may set: methods, properties, networks and transient attributes, except user exclusions."""
    builtin = next(base for base in type(agent).__mro__ if base.__module__.startswith("sb3_lab."))
    user_exclusions = set(agent._excluded_save_params()) - set(builtin._excluded_save_params(agent))  # type: ignore[attr-defined]
    return (get_unstored_names(agent) - user_exclusions) | _get_code_names(type(agent))


def encode_attributes(agent: BaseAlgorithm, exclude: Iterable[str] = (), include: Iterable[str] = ()) -> dict[str, Any]:
    excluded = get_unstored_names(agent).union(exclude).difference(include)
    attributes = dict(vars(agent))
    if attributes.keys() >= set(_SPACES):  # the environment's, from which the policy's follow
        attributes.update(zip(_SPACES, getattr(agent, "env_spaces", ()), strict=False))
    return {name: encode(value) for name, value in attributes.items() if name not in excluded}


def list_undeclared(cls: type, names: Iterable[str]) -> list[str]:
    """The file's ``undeclared`` entry for an agent of ``cls`` with the attributes ``names``."""
    return sorted(set(names) - get_declared_names(cls))


def validate_state_names(agent: BaseAlgorithm, stored: dict[str, Any]) -> None:
    """Raise if the model or checkpoint ``stored`` has state that ``agent`` would drop."""
    known = get_declared_names(type(agent)).union(stored["undeclared"], vars(agent), get_unstored_names(agent))
    reject_unknown_names(type(agent), {*stored["attributes"], *stored.get("parts", ())} - known)


@functools.lru_cache(maxsize=64)
def _get_code_names(cls: type) -> set[str]:
    data_types = (type(None), bool, int, float, str, tuple)
    # Reading `__annotations__` would evaluate a user's annotations, which may name an undefined type.
    names = {*dir(cls), *dir(type(cls))}.difference(_SPACES)
    code_names = {
        name for name in names if name.startswith("__") or not isinstance(getattr(cls, name, None), data_types)
    }
    return code_names | {"stored_attributes", "transient_attributes"}
