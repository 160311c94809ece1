"""`Config`: everything that defines a run. Each algorithm's subclass adds its constructor's arguments."""

import copy
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from gymnasium.envs.registration import EnvSpec
from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, ValidationError

from sb3_lab import registry
from sb3_lab.common.multiagent.registry import configure_game_spec
from sb3_lab.config import environments, fields
from sb3_lab.config.fields import ClassName, Components, Count, Keywords, SmallCount
from sb3_lab.config.values import MAX_DEPTH, parse_if_string
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.registry import AlgorithmSpec, GameSpec

EVALUATIONS_PER_RUN = 10
COSTLY_STEP_SECONDS = 0.002  # about five times a step of MuJoCo's Humanoid
_DEVICES = fields.one_of("auto, cpu, mps, xpu, cuda or cuda:N")

# Says where the value under some keys was written, such as "dqn.yml, line 7"; empty if nowhere.
Place = Callable[..., str]


class Origin(Protocol):
    """A preset whose settings follow from others, so that it must be worked out again when those change."""

    @property
    def fits_task(self) -> bool: ...

    def changed(self, changes: Mapping[str, Any]) -> Any: ...

    def replace_default_algorithm(self, name: str, spent_steps: int) -> Any: ...


class Config(fields.Frozen):
    """Validated, immutable settings, with the names of RL Zoo's YAML. Classes are stored by name."""

    # Settings of a subclass that are not arguments of its learner.
    not_arguments: ClassVar[frozenset[str]] = frozenset()
    # Arguments whose default no file could hold. While they are None the constructor keeps that default.
    optional_arguments: ClassVar[frozenset[str]] = frozenset()
    # Makes this class again in another process, if it was made at run time and so cannot be imported.
    remake_class: ClassVar[Callable[[], Any] | None] = None

    algo: str
    env: str
    n_timesteps: Count = 100_000
    seed: fields.Seed | None = None
    num_threads: Annotated[Count, Field(le=1024)] | None = None
    # CPU cores; None: all that are available. It describes the machine, so `as_dict` and all files leave it out.
    workers: Annotated[Annotated[Count, Field(le=1024)] | None, Field(exclude=True)] = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|xpu|cuda)(:\d+)?$"), _DEVICES, fields.Lower] = "auto"
    policy: ClassName | None = None  # None: chosen from the observation space

    n_envs: SmallCount = 1
    vec_env: Annotated[Literal["dummy", "pool", "subproc"], fields.Lower] = "dummy"  # unless given, a new run chooses
    gym_packages: fields.Names = ()
    env_kwargs: Keywords
    env_wrapper: Components = ()
    vec_env_wrapper: Components = ()
    monitor_kwargs: fields.MonitorKeywords = None
    normalize: fields.Normalize = None
    frame_stack: Annotated[Count, Field(le=256)] | None = None
    normalize_actions: bool = False
    ignore_masks: bool = False  # lets an algorithm that cannot obey masks train all the same
    shared_policy: fields.Switch | None = None  # one policy in all seats of a PettingZoo game; None: of a ParallelEnv
    seat_index: fields.Switch = "auto"  # adds a one-hot of the seat to a team's observations
    callback: Components = ()

    eval_freq: fields.Integer | None = None  # transitions; None: ten times a run; 0 or less: never
    eval_episodes: Count = 10
    final_episodes: Count = 100
    n_eval_envs: SmallCount | None = None  # the most that play at once; None: as suits the game
    eval_env_kwargs: Keywords  # laid over env_kwargs
    target_score: fields.Real | None = None  # the mean return of an evaluation that ends the run
    reference: fields.ControllerName | None = None  # the user's controller, which plays the evaluation episodes too

    dataset: Annotated[
        str | None, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
    ] = None
    dataset_digest: str | None = None  # pinned by a run, which so notices a changed dataset
    columns: Keywords  # the names of a table's columns, by role
    demonstrations: fields.CountOrZero = 0  # episodes of `reference`, in place of `dataset`
    offline: bool = False  # `n_timesteps` then counts updates
    pretrain_updates: fields.CountOrZero | None = None  # None: by the size of the dataset
    conservatism: fields.Fraction = 0.6

    max_env_instances: SmallCount | None = None  # the most that are open at once, for training and evaluation together
    step_seconds: fields.NonNegative | None = None  # None: a run measures it, and pins 0 for a cheap step
    max_overhead: fields.Positive | None = None  # other steps, as a fraction of n_timesteps; None: 0.2 if costly
    min_batch_rows: fields.Count = 1  # the timesteps that one step of an evaluation takes; a run with a budget pins it
    max_time: fields.Duration | None = None  # seconds; a run pins the n_timesteps that fit, and None here

    _explicit_names: frozenset[str] = PrivateAttr(frozenset())
    _algorithm: AlgorithmSpec | None = PrivateAttr(None)
    _supplied: dict[str, Any] = PrivateAttr(default_factory=dict)
    _origin: Origin | None = PrivateAttr(None)

    @classmethod
    def checked(cls, settings: Mapping[str, Any], place: Place = lambda *keys: "") -> Self:
        """Return the settings as a config, or raise a `UserError` for the first that is wrong."""
        supplied = {fields.class_name(found): found for found in _find_classes(dict(settings))}
        if not isinstance(env := settings.get("env", ""), str):
            supplied[environments.name_of(env)] = env
            settings = {**settings, "env": environments.name_of(env)}
        if callable(controller := settings.get("reference")):
            supplied[fields.format_controller_name(controller)] = controller
            settings = {**settings, "reference": fields.format_controller_name(controller)}
        try:
            config = cls.model_validate(settings)
        except ValidationError as error:
            keys, problem = cls._format_error(error.errors()[0], settings.get("algo"))
            raise UserError(f"{place(*keys)}: {problem}".removeprefix(": ")) from None
        config._supplied = supplied
        return config

    def changed(self, changes: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Return a validated copy with ``changes``. A key such as ``policy_kwargs.net_arch`` sets a nested value."""
        changes = {**(changes or {}), **more}
        if isinstance(changes.get("algo"), type):
            raise UserError("Another algorithm has other settings. Start from sb3_lab.preset(algo, env) instead.")
        if self._origin and not changes.keys() & {"algo", "env"}:
            return self._origin.changed(changes)
        settings = overlay(self.as_dict() | {"workers": self.workers}, changes)
        config = self.checked(settings).mark_explicit([*self._explicit_names, *changes])
        return config.bound(self._algorithm if config.algo == self.algo else None, self._supplied)

    def mark_explicit(self, paths: Iterable[str]) -> Self:
        """Return a copy whose `explicit_names` are the settings that ``paths`` lead into."""
        config = self.model_copy()
        config._explicit_names = frozenset(path.partition(".")[0] for path in paths)
        return config

    @property
    def explicit_names(self) -> frozenset[str]:
        """The settings that were given, in a call, a flag or the user's file, and so do not come from a preset."""
        return self._explicit_names

    @property
    def follows_task(self) -> bool:
        """Whether this is a default preset, which fits its other settings to a changed ``n_timesteps``."""
        return self._origin is not None and self._origin.fits_task

    @property
    def core_budget(self) -> int | None:
        """``workers``, unless the user's algorithm has a keyword of that name."""
        return self.workers if type(self).model_fields["workers"].exclude else None

    @property
    def has_costly_steps(self) -> bool:
        return (self.step_seconds or 0.0) >= COSTLY_STEP_SECONDS

    def without_measuring(self) -> Self:
        """Return a copy whose length and evaluations depend on no timing, so that runs of it are comparable."""
        return self.changed(step_seconds=self.step_seconds or 0.0)

    def replace_default_algorithm(self, name: str, spent_steps: int) -> Config | None:
        """Return the preset of the algorithm ``name``, or None if the user chose this one or any of its settings."""
        return self._origin.replace_default_algorithm(name, spent_steps) if self._origin else None

    def pinned(self) -> Self:
        """Return a copy in which no setting follows from another any longer, as in a saved config."""
        return self.bound(self._algorithm, {})

    def bound(self, algorithm: AlgorithmSpec | None, supplied: Mapping[str, Any], origin: Origin | None = None) -> Self:
        """Return a copy that also holds what its names stand for."""
        config = self.model_copy()
        config._algorithm, config._supplied, config._origin = algorithm, {**supplied, **self._supplied}, origin
        return config

    @property
    def algorithm(self) -> AlgorithmSpec:
        if spec := self._algorithm or registry.get_algorithm_spec(self.algo):
            return spec
        raise UserError(f"These settings were read without importing {self.algo}, so nothing can be built from them.")

    @property
    def game(self) -> GameSpec:
        return registry.get_game_spec(self.env)

    @property
    def env_spec(self) -> EnvSpec:
        """How Gymnasium makes the environment. This imports the modules that the config names for it."""
        spec = environments.find_spec(self.env, self.gym_packages, self._supplied.get(self.env))
        return configure_game_spec(spec, shared_policy=self.shared_policy, seat_index=self.seat_index)

    @property
    def supplied(self) -> Mapping[str, Any]:
        """The classes and functions that the user handed over, by the names that stand for them in the settings."""
        return self._supplied

    def as_dict(self) -> dict[str, Any]:
        """Return every setting as plain data. Tuples stay tuples where they are passed on to the user's code."""
        return {
            name: (copy.deepcopy if field.annotation is Any else _convert_to_data)(getattr(self, name))
            for name, field in type(self).model_fields.items()
            if not field.exclude
        } | copy.deepcopy(self.model_extra or {})

    def get_learner_arguments(self) -> dict[str, Any]:
        """Return a copy of the settings that the algorithm's constructor takes, classes and schedules still as text."""
        unset = {name for name in self.optional_arguments if getattr(self, name) is None}
        excluded = {*Config.model_fields, *self.not_arguments, *unset}
        if type(self).model_fields["columns"].default_factory is None:  # a tabular agent's own setting of that name
            excluded.remove("columns")
        if not type(self).model_fields["workers"].exclude:
            excluded.remove("workers")
        return {name: copy.deepcopy(value) for name, value in self if name not in excluded}

    @property
    def eval_interval(self) -> int:
        """Transitions between evaluations; 0 for none."""
        if self.eval_freq is None:
            return max(self.n_timesteps // EVALUATIONS_PER_RUN, 1)
        return max(self.eval_freq, 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.as_dict() == other.as_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker process, which has run none of the user's registrations."""
        supplied = environments.get_registration(self.env) | self._supplied
        settings = self.as_dict() | {"workers": self.workers}
        state = settings, self._algorithm, supplied, self._origin, registry.get_custom_specs()
        return _unpickle_config, (type(self).remake_class or type(self), self._explicit_names, *state)

    @classmethod
    def _format_error(cls, error: Any, algo: Any) -> tuple[tuple[Any, ...], str]:
        keys = error["loc"] or getattr(error.get("ctx", {}).get("error"), "keys", ())
        name = ".".join(str(key)[:60] for key in keys[:2])
        if error["type"] == "extra_forbidden":
            nested: dict[str, Any] = {"normalize": fields.Normalization, "monitor_kwargs": fields.Monitoring}
            known = (nested[keys[0]] if len(keys) > 1 else cls).model_fields
            if name == "max_cost":
                return keys, f"{algo} cannot hold max_cost={error['input']}. Use sac, td3, ddpg, dqn or a PPO class."
            return keys, f"{algo} has no setting {name!r}.{format_suggestion(name.split('.')[-1], known)}"
        problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
        if not error["loc"]:
            return keys, f"{problem}."
        if problem.startswith("should"):
            return keys, f"{name} {problem}, not {reprlib.repr(error['input'])}."
        return keys, f"{name}: {problem}."


class Conflict(ValueError):
    """Settings that are each valid but do not fit together. ``keys`` names the one to point at."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.keys = (key,)


def overlay(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of ``settings`` with ``changes`` made; the dots in a key lead into nested settings."""
    result = dict(settings)
    for path, value in changes.items():
        key, dot, inner_path = path.partition(".")
        if dot:
            inner = parse_if_string(result.get(key))
            value = overlay(inner if isinstance(inner, dict) else {}, {inner_path: value})
        result[key] = value
    return result


def _convert_to_data(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    return [_convert_to_data(item) for item in value] if isinstance(value, list | tuple) else copy.deepcopy(value)


def _find_classes(value: Any, depth: int = 0) -> Iterator[type]:
    if isinstance(value, type):
        yield value
    elif isinstance(value, dict | list | tuple) and depth <= MAX_DEPTH:
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _find_classes(item, depth + 1)


def _unpickle_config(
    cls: Any,
    explicit_names: frozenset[str],
    settings: dict[str, Any],
    algorithm: AlgorithmSpec,
    supplied: dict[str, Any],
    origin: Origin,
    specs: Any,
) -> Config:
    for spec in specs:
        registry.register(spec)
    config_class: Any = cls if isinstance(cls, type) else cls()
    return config_class.checked(settings).mark_explicit(explicit_names).bound(algorithm, supplied, origin)
