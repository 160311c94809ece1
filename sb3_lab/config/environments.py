"""Environments by name: registered ids, users' classes and functions, and whether what they need is installed."""

import functools
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_lab.common.envs.batched import is_batched_class, use_vector_entry_point
from sb3_lab.common.multiagent.registry import find_game_creator, is_game, list_game_ids, wrap_game_creator
from sb3_lab.errors import UserError, format_suggestion, is_user_code_error

_NAMESPACE = "sb3_lab/"
_ATARI_ID = re.compile(r"^ALE/|NoFrameskip-v\d$|^(Pong|Breakout|SpaceInvaders|Seaquest|Qbert|BeamRider|Enduro)-v\d$")
_ATARI_EXTRA = "sb3-lab[atari]"
# Entry point prefix: the modules that it needs, and what to install for them.
_REQUIREMENTS = {
    "ale_py": (["cv2"], _ATARI_EXTRA),
    "gymnasium.envs.box2d": (["Box2D"], "sb3-lab[box2d]"),
    "gymnasium.envs.mujoco": (["mujoco"], "gymnasium[mujoco]"),
}


def get_canonical_name(env_id: str) -> str:
    """Return our games' plain name however they were written, and any other id as it is."""
    return re.sub(r"^(sb3_lab(_envs)?:)?(sb3_lab/)?", "", env_id.strip())


def get_env_module(env_id: str) -> str:
    """Return the module that an id of the form ``module:Name`` imports, or an empty string."""
    return get_canonical_name(env_id).rpartition(":")[0]


def name_of(creator: Any) -> str:
    """Return ``module:Name`` for an ``Env`` class, or for a function that makes an environment."""
    while isinstance(creator, functools.partial):
        creator = creator.func
    if not (inspect.isroutine(creator) or _is_env_class(creator)):
        raise UserError(
            f"env takes an id, an Env class or a function that makes an environment, not {str(creator)[:60]}."
            " A run needs several of them, so wrap yours in a function."
        )
    return f"{creator.__module__}:{creator.__qualname__}"


def _is_env_class(creator: Any) -> bool:
    return isinstance(creator, type) and (issubclass(creator, gym.Env) or is_game(creator) or is_batched_class(creator))


def get_registration(env_id: str) -> dict[str, EnvSpec]:
    """The id's spec, to take to another process, unless the id says itself what to import there."""
    spec = None if ":" in env_id or _NAMESPACE + env_id in gym.registry else gym.registry.get(env_id)
    spec = spec or (_of_pettingzoo(env_id) if "pettingzoo" in sys.modules and ":" not in env_id else None)
    return {env_id: spec} if spec else {}


def find_spec(
    env_id: str, packages: Iterable[str] = (), supplied: Callable[..., Any] | EnvSpec | None = None
) -> EnvSpec:
    """Import ``packages`` and the id's own module, which the caller must trust, and look the id up.

    :param supplied: What ``env_id`` stands for, where the user handed that over.
    """
    for package in filter(None, [*packages, None if supplied else get_env_module(env_id)]):
        import_package(package)
    name = get_canonical_name(env_id).rpartition(":")[2]
    if supplied:
        return use_vector_entry_point(supplied) if isinstance(supplied, EnvSpec) else _spec_of(supplied, name)
    spec = _registered(name) or _in_module(get_env_module(env_id), name) or _of_pettingzoo(name) or _atari(name)
    if spec is None:
        known = [*map(get_canonical_name, gym.registry), *list_game_ids()]
        hint = format_suggestion(name, known) or " If a package registers it, add --gym-packages NAME."
        raise UserError(f"Unknown environment {env_id!r}.{hint}")
    for prefix, (modules, extra) in _REQUIREMENTS.items():
        if str(spec.entry_point).startswith(prefix):
            _require(modules, extra, name)
    return use_vector_entry_point(spec)


def is_atari(spec: EnvSpec) -> bool:
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith("ale_py")


def is_mujoco(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("gymnasium.envs.mujoco")


def is_registered(env_id: str) -> bool:
    name = env_id.rpartition(":")[2]
    return _registered(name) is not None or name in list_game_ids()


def _registered(name: str) -> EnvSpec | None:
    return gym.registry.get(_NAMESPACE + name) or gym.registry.get(name)


def _in_module(module: str, name: str) -> EnvSpec | None:
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not module or found is None:
        return None
    if name_of(found).partition(":")[0].partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        raise UserError(f"{module}:{name} is part of Python, and makes no environment.")
    return _spec_of(found, name)  # type: ignore[arg-type]


def _spec_of(creator: Callable[..., Any], name: str) -> EnvSpec:
    return EnvSpec(re.sub(r"\W", "", name.rpartition(".")[2]), wrap_game_creator(creator))


def _of_pettingzoo(name: str) -> EnvSpec | None:
    creator = None if _ATARI_ID.search(name) else find_game_creator(name) or find_game_creator(_NAMESPACE + name)
    return EnvSpec(re.sub(r"\W", "", name), creator, disable_env_checker=True) if creator else None


def _atari(name: str) -> EnvSpec | None:
    """Atari's games register on import, which is put off until an id is not found without them."""
    if _ATARI_ID.search(name):
        _require(["ale_py"], _ATARI_EXTRA, name)
    if importlib.util.find_spec("ale_py"):
        import_package("ale_py")
    return _registered(name)


def _require(modules: list[str], extra: str, name: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is not None:
            continue
        if module == "ale_py" and sys.version_info >= (3, 15):
            raise UserError(f"{name} needs ale-py, which has no build for Python 3.15. Use Python 3.14.")
        note = " (it compiles with swig and a C++ compiler)" * (module == "Box2D")
        raise UserError(f"{name} needs {module}, which is not installed. Run: pip install '{extra}'{note}")


def import_package(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except (ImportError, TypeError, ValueError) as error:  # the last two for a relative or an empty name
        if is_user_code_error(error) and not isinstance(error, ModuleNotFoundError):
            raise
        raise UserError(f"Cannot import {package!r}: {error}. Install it, or put its folder on PYTHONPATH.") from None


def import_attribute(name: str) -> Any:
    """Return what ``module:Name`` stands for. The caller must trust the module."""
    module, _, path = name.partition(":")
    found = import_package(module)
    for part in path.split("."):
        if not hasattr(found, part):
            raise UserError(f"{module} has no {path!r}.{format_suggestion(part, dir(found))}")
        found = getattr(found, part)
    return found
