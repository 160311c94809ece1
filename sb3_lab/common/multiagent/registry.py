"""Ids in PettingZoo's registries, and users' own games, as entry points for Gymnasium."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, Literal

from gymnasium.envs.registration import EnvSpec, load_env_creator

from sb3_lab.errors import UserError, is_user_code_error

_FAMILY = re.compile(r"^(classic|atari|butterfly|sisl)/")


class SeatEnvCreator:
    """Calls ``creator``, whose signature it has. If that makes a game, it gives a `SeatEnv` or a `TeamEnv` of it.

    ``shared_policy`` selects the team. With None a ``ParallelEnv`` is one, and with "auto" also a cooperative AEC game
    whose seats move at the same time.
    """

    shared_policy: bool | Literal["auto"] | None = "auto"
    seat_index: bool | Literal["auto"] = "auto"

    def __init__(self, creator: Callable[..., Any], makes_game: bool, defaults: dict[str, Any] | None = None) -> None:
        self.__wrapped__, self._makes_game, self._defaults = creator, makes_game, defaults or {}
        self.__name__ = getattr(creator, "__name__", "The function")

    def __call__(self, **kwargs: Any) -> Any:
        kwargs = self._defaults | kwargs
        if not self._makes_game:  # as far as is known
            if not is_game(made := self.__wrapped__(**kwargs)):
                return made
            made.close()
        render_mode = kwargs.pop("render_mode", None)
        try:
            return self._make_env(functools.partial(self.__wrapped__, **kwargs), render_mode)
        except ImportError as error:  # some of PettingZoo's games import what they need only now
            if is_user_code_error(error):
                raise
            raise UserError(f"This game needs more packages: {' '.join(str(error).split())}") from None

    def _make_env(self, make_game: Callable[..., Any], render_mode: str | None) -> Any:
        from pettingzoo.utils import aec_to_parallel

        from sb3_lab.common.multiagent.seat_env import SeatEnv
        from sb3_lab.common.multiagent.team_env import TeamEnv, is_cooperative

        game, is_team = make_game(), self.shared_policy
        is_parallel, metadata = is_parallel_env(game), getattr(game, "metadata", {})
        is_simultaneous = is_parallel or metadata.get("is_parallelizable", False)
        if is_team is None or is_team == "auto":
            is_team = is_parallel or bool(is_team and is_simultaneous and is_cooperative(aec_to_parallel(game)))
        if not is_team:
            game.close()
            return SeatEnv(functools.partial(_make_aec_game, make_game), render_mode)
        if not is_simultaneous:
            raise UserError("shared_policy=True needs a ParallelEnv, or an AEC game with is_parallelizable metadata.")
        if render_mode in metadata.get("render_modes", ()):
            with contextlib.suppress(TypeError):  # the function may take no render_mode
                unused_game, game = game, make_game(render_mode=render_mode)
                unused_game.close()
        return TeamEnv(game if is_parallel else aec_to_parallel(game), self.seat_index)


def _make_aec_game(make_game: Callable[..., Any], **kwargs: Any) -> Any:
    return convert_to_aec(make_game(**kwargs))


def convert_to_aec(game: Any) -> Any:
    return sys.modules["pettingzoo"].utils.parallel_to_aec(game) if is_parallel_env(game) else game


def configure_game_spec(spec: EnvSpec, **options: Any) -> EnvSpec:
    """``spec`` with the attributes of its `SeatEnvCreator`, if it has one, set to ``options``."""
    if not isinstance(spec.entry_point, SeatEnvCreator):
        return spec
    vars(creator := copy.copy(spec.entry_point)).update(options)
    return dataclasses.replace(spec, entry_point=creator)


def is_game(value: Any) -> bool:
    """Whether it is an AEC or parallel environment, or the class of one."""
    return _has_pettingzoo_base(value, "AECEnv") or is_parallel_env(value)


def is_parallel_env(value: Any) -> bool:
    return _has_pettingzoo_base(value, "ParallelEnv")


def _has_pettingzoo_base(value: Any, name: str) -> bool:
    pettingzoo, cls = sys.modules.get("pettingzoo"), value if isinstance(value, type) else type(value)
    return pettingzoo is not None and issubclass(cls, getattr(pettingzoo, name))


def wrap_game_creator(creator: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap any ``creator`` that may return a game; a function's result is unknown until it is called."""
    may_make_game = is_game(creator) or ("pettingzoo" in sys.modules and not inspect.isclass(creator))
    return SeatEnvCreator(creator, is_game(creator)) if may_make_game else creator


def unwrap_game_creator(entry_point: Any) -> Any:
    return entry_point.__wrapped__ if isinstance(entry_point, SeatEnvCreator) else entry_point


def list_game_ids() -> list[str]:
    return list(_get_registrations())


def _get_registrations() -> dict[str, Any]:
    pettingzoo = importlib.import_module("pettingzoo") if importlib.util.find_spec("pettingzoo") else None
    return pettingzoo.parallel_registry | pettingzoo.aec_registry if pettingzoo else {}


def find_game_creator(name: str) -> SeatEnvCreator | None:
    """As in PettingZoo, ``_v3`` stands for ``-v3``."""
    if _FAMILY.search(name) and not importlib.util.find_spec("pettingzoo"):
        raise UserError(f"{name} needs pettingzoo, which is not installed. Run: pip install 'sb3-lab[pettingzoo]'")
    if (spec := _get_registrations().get(name := re.sub(r"_v(?=\d+$)", "-v", name))) is None:
        return None
    try:
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except ImportError as error:
        hint = f" Run: pip install 'pettingzoo[{spec.namespace}]'" if _FAMILY.search(name) else ""
        raise UserError(f"{name} cannot be imported: {error}.{hint}") from None
    limit = {} if spec.max_cycles in (None, -1) else {"max_cycles": spec.max_cycles}
    return SeatEnvCreator(creator, True, limit | spec.kwargs)
