"""What the commands know about each algorithm and game: ours, and those that users register.

Ours are named here by where their spec is, and a spec names its classes as ``module:Class``, so nothing imports torch.
"""

import functools
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from gymnasium import spaces

from sb3_lab.errors import UserError

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

_BUILTIN_ALGORITHMS = {
    "dqn": "dqn.config:DQN",
    "rainbow": "dqn.config:RAINBOW",
    "dqn2013": "dqn.config:DQN_2013",
    "neural-q": "dqn.config:NEURAL_Q",
    "self-play": "algorithms.selfplay.config:SELF_PLAY",
    "sac": "sac.config:SAC",
    "td3": "td3.config:TD3",
    "ddpg": "ddpg.config:DDPG",
    "random": "algorithms.baselines.config:RANDOM",
    "tabular": "algorithms.baselines.config:TABULAR",
    "value-iteration": "algorithms.baselines.config:VALUE_ITERATION",
    "ppo": "ppo.config:PPO",
    "maskable-ppo": "ppo.config:MASKABLE_PPO",
    "qrdqn": "config.stock:QRDQN",
    "a2c": "config.stock:A2C",
    "trpo": "config.stock:TRPO",
    "ppo-lstm": "ppo.config:RECURRENT_PPO",
    "tqc": "config.stock:TQC",
    "crossq": "config.stock:CROSSQ",
}
_BUILTIN_GAMES = (
    "games.labyrinth.spec:LABYRINTH",
    "games.flappy.spec:FLAPPY_BIRD",
    "games.reacher.spec:REACHER",
)

DEFAULT_ENV = "Labyrinth-v0"
AUTO = "auto"
DISCRETE_DEFAULT, CONTINUOUS_DEFAULT = "dqn", "sac"

ClassRef = str | type
"""A class, or ``module:Class`` for one that is imported on first use."""


def import_reference(reference: ClassRef) -> Any:
    return pkgutil.resolve_name(reference) if isinstance(reference, str) else reference


def make_lazy_function(function: str) -> Callable[..., Any]:
    """Stand in for ``module:function``, which is imported when it is called."""
    return functools.partial(_call, function)


def _call(function: str, /, *args: Any, **kwargs: Any) -> Any:
    return import_reference(function)(*args, **kwargs)


@dataclass(frozen=True)
class Task:
    """What a preset may depend on. The spaces are those inside ``frame_stack`` and any wrapper of the ``VecEnv``."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    episode_limit: int | None
    n_timesteps: int | None = None  # None unless the user chose it
    chosen: Mapping[str, Any] = field(default_factory=dict)  # the user's own settings, as they wrote them
    settings: Collection[str] = ()  # the names of all that the algorithm takes
    has_own_update: bool = False  # a user's `train` stands in place of ours
    lists_vec_normalize: bool = False  # one of its wrappers is a `VecNormalize` of observations
    seat_count: int = 0  # of a team, whose seats share the policy; 0 for any other task
    has_goals: bool = False  # it has goal observations and `compute_reward`


@dataclass(frozen=True)
class AlgorithmSpec:
    """Declares an algorithm for ``--algo NAME``. Omitted fields are inherited from the nearest base class with a spec.

    :param learner: A subclass of SB3's ``BaseAlgorithm``.
    :param settings: Its settings with their ranges. By default they are read from its constructor.
    :param presets: A YAML file of presets, or the name of a built-in one.
    :param search_space: Likewise, the search space of ``tune``.
    :param default_preset: Returns the settings for a task with no entry of its own. They override the ``default``
        entry.
    :param policies: Names for ``policy``, besides those that the class knows.
    :param trusted: Classes that its files may name without ``--trust``, by role (such as ``features_extractor``).
    :param drop_in_for: The library's class that it replaces, whose subclasses then start from its presets too.
    :param checks_steps: It validates values and masks itself, so a run skips those checks.
    :param masks_each_factor: It needs action masks, with a part for each factor of the action.
    :param plays_as: The algorithm that loads its weights for a task with other spaces, if it cannot do so itself.
    """

    name: str
    learner: ClassRef
    settings: type[Any] | None = None
    action_spaces: tuple[type[spaces.Space[Any]], ...] = ()
    presets: str | Path | None = None
    search_space: str | Path | None = None
    default_preset: Callable[[Task], Mapping[str, Any]] | None = None
    policies: Mapping[str, ClassRef] = field(default_factory=dict)
    trusted: Mapping[str, Sequence[ClassRef]] = field(default_factory=dict)
    drop_in_for: str | None = None
    checks_steps: bool = False
    masks_each_factor: bool = False
    plays_as: str | None = None

    def get_learner_class(self) -> Any:
        return import_reference(self.learner)


@dataclass(frozen=True)
class MeasureSpec:
    """An episode metric, from ``info[key]`` at each episode's last step: by default its mean.

    :param is_rate: The values are booleans.
    :param per: Divide the sum of the values by the sum of this other key's.
    :param when: It applies only if the environment has these keyword arguments.
    :param inverse_label: If given, lower is better. Model selection and tuning then maximize the inverse, under this
        label.
    """

    name: str
    label: str
    key: str
    format: str = ".2f"
    is_rate: bool = False
    per: str | None = None
    when: Mapping[str, Any] = field(default_factory=dict)
    inverse_label: str = ""


class Report(Protocol):
    """A game's own account of a run: lines for the summary, and a panel of ``curve.png``."""

    def describe(self) -> list[str]: ...

    def draw(self, axes: Any) -> None: ...


@dataclass(frozen=True)
class GameSpec:
    """Customizes the commands for the environments whose ids are ``envs``.

    :param algo: The algorithm that ``auto`` selects, regardless of the action space.
    :param policies: Names for ``policy``.
    :param trusted: Other classes that files may name without ``--trust``, by role (such as ``features_extractor``).
    :param measures: Metrics, of which the first that applies is reported beside the mean return.
    :param n_eval_envs: The maximum number of parallel evaluation environments.
    :param makes_gif: ``train`` ends by writing ``game.gif``.
    :param prepare_keywords: Maps ``env_kwargs`` and the trusted modules to the environment's arguments.
    :param check: Raises a ``UserError`` for settings that cannot work on these environments.
    :param opponent: Maps ``env_kwargs`` to the opponent's name, or to None in a single-player game.
    :param report: Builds the game's report from a run's config and the columns of its monitor file.
    :param turn_based: Its subclass of ``sb3_lab.algorithms.selfplay.turn_based.TurnBasedEnv``, for self-play.
    :param tournament: Maps a ``TournamentRequest`` to its players by name, and a function that plays a match of two.
    :param window: Maps ``play``'s ``PlayRequest`` to a ``WindowGame``, or to None to watch the agent.
    :param web: Takes the same request, and serves the game for ``play --web``.
    """

    name: str
    envs: tuple[str, ...]
    algo: str | None = None
    policies: Mapping[str, ClassRef] = field(default_factory=dict)
    trusted: Mapping[str, Sequence[ClassRef]] = field(default_factory=dict)
    measures: tuple[MeasureSpec, ...] = ()
    n_eval_envs: int = 16
    makes_gif: bool = False
    prepare_keywords: Callable[[dict[str, Any], Sequence[str]], dict[str, Any]] | None = None
    check: Callable[[Any, VecEnv], None] | None = None
    opponent: Callable[[Mapping[str, Any]], str | None] | None = None
    report: Callable[[Any, dict[str, np.ndarray]], Report] | None = None
    turn_based: ClassRef | None = None
    tournament: Callable[..., Any] | None = None
    window: Callable[..., Any] | None = None
    web: Callable[..., Any] | None = None

    def find_measure(self, env_kwargs: Mapping[str, Any]) -> MeasureSpec | None:
        return next((measure for measure in self.measures if measure.when.items() <= env_kwargs.items()), None)


_custom_algorithms: dict[str, AlgorithmSpec] = {}
_custom_games: dict[str, GameSpec] = {}


def register(spec: AlgorithmSpec | GameSpec) -> None:
    """Register an algorithm or game for every command. A second spec of the same name replaces the first."""
    if isinstance(spec, GameSpec):
        _check_game(spec)
        _custom_games[spec.name] = spec
    elif (
        _normalize_name(spec.name) in map(_normalize_name, [*_BUILTIN_ALGORITHMS, AUTO])
        or not _normalize_name(spec.name).isalnum()
    ):
        raise UserError(f"An algorithm cannot be called {spec.name!r}. Use a new name of letters, digits and dashes.")
    else:
        _custom_algorithms[_normalize_name(spec.name)] = spec


def _check_game(spec: GameSpec) -> None:
    """Files hold these names and nothing else, so each must have one meaning."""
    for other in get_game_specs():
        names = [{*game.envs, *game.policies, *(measure.name for measure in game.measures)} for game in (spec, other)]
        if other is not _custom_games.get(spec.name) and (shared := names[0] & names[1]):
            raise UserError(f"{min(shared)!r} already belongs to {other.name}. Choose another name in {spec.name}.")


def get_custom_specs() -> list[AlgorithmSpec | GameSpec]:
    return [*_custom_algorithms.values(), *_custom_games.values()]


def get_algorithm_names() -> list[str]:
    return [*_BUILTIN_ALGORITHMS, *(spec.name for spec in _custom_algorithms.values())]


def get_algorithm_spec(name: str) -> AlgorithmSpec | None:
    """The spec as it was registered. Letter case, ``-`` and ``_`` do not matter."""
    ours = (
        _import_builtin_spec(place)
        for known, place in _BUILTIN_ALGORITHMS.items()
        if _normalize_name(known) == _normalize_name(name)
    )
    return next(ours, _custom_algorithms.get(_normalize_name(name)))


def get_algorithm_specs() -> list[AlgorithmSpec]:
    return [*map(_import_builtin_spec, _BUILTIN_ALGORITHMS.values()), *_custom_algorithms.values()]


def get_game_specs() -> list[GameSpec]:
    return [*map(_import_builtin_spec, _BUILTIN_GAMES), *_custom_games.values()]


def get_game_spec(env_id: str) -> GameSpec:
    """The spec of the game that ``env_id`` belongs to; for any other environment, one with nothing special."""
    names = {env_id, env_id.rpartition(":")[2].removeprefix("sb3_lab/")}
    return next((game for game in get_game_specs() if names & set(game.envs)), GameSpec(env_id, (env_id,)))


def get_game_policies() -> dict[str, ClassRef]:
    """Every name for ``policy`` that a spec gives, with its class, which `import_reference` loads."""
    return {name: policy for spec in get_builtin_specs() + get_custom_specs() for name, policy in spec.policies.items()}


def get_trusted_classes(role: str, specs: Iterable[AlgorithmSpec | GameSpec]) -> Iterator[ClassRef]:
    """The classes that ``specs`` allow a file to name in ``role``."""
    for spec in specs:
        if role == "agent" and isinstance(spec, AlgorithmSpec):
            yield from filter(None, (spec.learner, spec.drop_in_for))
        yield from spec.policies.values() if role == "policy" else ()
        yield from spec.trusted.get(role, ())


def get_builtin_specs() -> list[AlgorithmSpec | GameSpec]:
    return [*map(_import_builtin_spec, (*_BUILTIN_ALGORITHMS.values(), *_BUILTIN_GAMES))]


@functools.cache
def _import_builtin_spec(place: str) -> Any:
    return import_reference(f"sb3_lab.{place}")


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace("-", "").replace("_", "")
