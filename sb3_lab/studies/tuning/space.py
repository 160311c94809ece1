"""Search spaces: which settings vary, and over what, in the settings' own units."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_lab.config.document import Document, read_document
from sb3_lab.config.entries import Entry, find_entry
from sb3_lab.config.environments import is_atari
from sb3_lab.config.fields import LINEAR_PREFIX, plain
from sb3_lab.config.settings import Config, overlay
from sb3_lab.errors import UserError, format_suggestion

SIGNIFICANT_DIGITS = 4
SpaceSource = Mapping[str, Any] | str | Path | None
_KEYS = ("low", "high", "log", "step", "choices", "when", "unless")
_NOT_SEARCHABLE = ("algo", "env", "seed", "num_threads", "gym_packages")


@dataclass(frozen=True)
class Dimension:
    """One setting that varies. It applies only if the setting ``when`` is on and ``unless`` is off."""

    name: str
    distribution: BaseDistribution
    choices: tuple[Any, ...] = ()
    linear: bool = False  # the range is of the starting values of linear schedules
    when: str | None = None
    unless: str | None = None

    def applies(self, settings: Mapping[str, Any]) -> bool:
        return bool(not self.when or settings[self.when]) and not (self.unless and settings[self.unless])

    def value(self, param: Any) -> Any:
        """Return the setting that one of Optuna's parameters stands for."""
        if self.choices:
            return next(choice for choice in self.choices if _encode_choice(choice) == param)
        number = float(f"{param:.{SIGNIFICANT_DIGITS}g}") if isinstance(param, float) else param
        return f"{LINEAR_PREFIX}{number}" if self.linear else number

    def param(self, value: Any) -> list[Any]:
        """Return a list of the parameter that stands for ``value``; it is empty if that lies outside."""
        if self.choices:
            return [_encode_choice(choice) for choice in self.choices if choice == value]
        number = _get_initial_value(value)
        span: Any = self.distribution
        inside = _is_linear(value) == self.linear and type(number) in (int, float) and span.low <= number <= span.high
        return [number] if inside and (not span.step or (number - span.low) % span.step == 0) else []

    def get_extremes(self) -> list[Any]:
        span: Any = self.distribution
        return list(self.choices) or [self.value(span.low), self.value(span.high)]

    def to_dict(self) -> dict[str, Any]:
        """Return it in the form of a space file."""
        if self.choices:
            span = {"choices": list(self.choices)}
        else:
            span = dict(zip(("low", "high", "log", "step"), (*self.get_extremes(), *_get_scale(self)), strict=True))
        return {
            key: value
            for key, value in (span | {"when": self.when, "unless": self.unless}).items()
            if value is not None
        }


@dataclass(frozen=True)
class Space:
    dimensions: tuple[Dimension, ...]  # those that depend on a switch come last
    trial_budget: dict[str, Any]  # settings that shorten a preset's run into a trial
    ours: frozenset[str] = frozenset()  # the dimensions that the user did not write, which yield to the start

    def changes(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {
            dimension.name: dimension.value(params[dimension.name])
            for dimension in self.dimensions
            if dimension.name in params
        }

    def get_params(self, config: Config) -> dict[str, Any]:
        """Return a config's settings as Optuna's parameters, leaving out those that lie outside the space."""
        applying = [dimension for dimension in self.dimensions if dimension.applies(config.as_dict())]
        return {
            dimension.name: param
            for dimension in applying
            for param in dimension.param(get_setting(config, dimension.name))
        }

    def describe(self) -> dict[str, str]:
        return {dimension.name: f"{dimension.get_extremes()} {_get_scale(dimension)}" for dimension in self.dimensions}


def get_setting(config: Config, name: str) -> Any:
    """Return a setting by a name such as ``policy_kwargs.net_arch``; None where it is left to a default."""
    value: Any = config.as_dict()
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_space(start: Config, source: SpaceSource = None, fixed: Collection[str] = ()) -> Space:
    """Return the user's space, else ours, checked against ``start`` and less the ``fixed`` settings."""
    entries = _read_entries(start, source)
    written = {name: entry for entry in entries for name in entry.settings}
    budget = written.pop("trial_budget", None)
    written.pop("inherit", None)
    free = [name for name in written if not any(f"{name}.".startswith(f"{key}.") for key in fixed)]
    ours = frozenset(name for name in free if source is None or written[name] is not entries[-1])
    dimensions = []
    for name in (name for name in free if written[name].settings[name] is not None):
        with contextlib.suppress(UserError) if name in ours else contextlib.nullcontext():
            dimensions.append(_parse_valid_dimension(name, written[name], start))
    if not dimensions:
        raise UserError(f"The search space of {start.algo} on {start.env} is empty. Give one with --space FILE.")
    dimensions.sort(key=lambda each: bool(each.when or each.unless))
    kept = ours & {dimension.name for dimension in dimensions}
    return Space(tuple(dimensions), _parse_budget(budget, start, fixed) if budget else {}, kept)


class _InlineDocument(Document):
    def place(self, *keys: str | int) -> str:
        return "space"


def _read_entries(start: Config, source: SpaceSource) -> list[Entry]:
    """Return the entries that make up the space, the weakest first."""
    if isinstance(source, Mapping):
        try:
            document: Document = _InlineDocument(Path("space"), {"default": _convert_tuples(plain(dict(source)))})
        except ValueError as error:
            raise UserError(f"space {error}.") from None
    else:
        document = read_document(source or _get_builtin_path(start))
    entry = find_entry(document, start.env, atari=is_atari(start.env_spec))
    if entry is None:
        raise UserError(f"{document.path} has no entry for {start.env} and no 'default' entry.")
    inherit = entry.settings.get("inherit", False)
    if not isinstance(inherit, bool):
        raise UserError(f"{entry.place('inherit')}: inherit should be true or false, not {inherit!r}.")
    return [*_read_entries(start, None), entry] if source and inherit else [entry]


def _convert_tuples(data: Any) -> Any:
    """As a file gives it, so that ``searched.yml`` describes the same space."""
    return json.loads(json.dumps(data))


def _get_builtin_path(start: Config) -> Path:
    if not (path := start.algorithm.search_space):
        raise UserError(f"{start.algo} has no settings to tune. Choose another --algo, or give a --space FILE.")
    return Path(path)


def _parse_budget(entry: Entry, start: Config, fixed: Collection[str]) -> dict[str, Any]:
    budget = entry.settings["trial_budget"] or {}
    if not isinstance(budget, dict) or budget.keys() & set(_NOT_SEARCHABLE):
        raise UserError(f"{entry.place('trial_budget')}: trial_budget should hold settings such as n_timesteps.")
    start.checked(overlay(start.as_dict(), budget), lambda *keys: entry.place("trial_budget", *keys))
    return {name: value for name, value in budget.items() if name not in fixed}


def _parse_valid_dimension(name: str, entry: Entry, start: Config) -> Dimension:
    try:
        dimension = _parse_dimension(name, entry.settings[name], start)
        for value in dimension.get_extremes():
            start.changed({name: value})
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{entry.place(name)}: {error}") from None
    return dimension


def _parse_dimension(name: str, written: Any, start: Config) -> Dimension:
    if name in _NOT_SEARCHABLE:
        raise UserError(f"{name} cannot be searched.")
    spec = written if isinstance(written, dict) else {"choices": written}
    for key in spec.keys() - set(_KEYS):
        raise UserError(f"{name} has the unknown key {key!r}.{format_suggestion(key, _KEYS)}")
    condition = {key: _parse_switch(spec[key], start) for key in ("when", "unless") if key in spec}
    if "choices" not in spec:
        linear = any(map(_is_linear, (spec.get("low"), spec.get("high"), get_setting(start, name))))
        return Dimension(name, _parse_range(name, spec, start), linear=linear, **condition)
    choices = spec["choices"]
    if not isinstance(choices, list) or not choices or spec.keys() & {"low", "high", "log", "step"}:
        raise UserError(
            f"{name} should be a list of choices, or a range such as {{low: 0.1, high: 0.5}}, not {written}."
        )
    return Dimension(
        name, CategoricalDistribution([_encode_choice(choice) for choice in choices]), tuple(choices), **condition
    )


def _parse_switch(name: Any, start: Config) -> Any:
    known = type(start).model_fields
    if not isinstance(name, str) or name not in known:
        raise UserError(f"{start.algo} has no setting {name!r} to depend on.{format_suggestion(str(name), known)}")
    return name


def _parse_range(name: str, spec: Mapping[str, Any], start: Config) -> BaseDistribution:
    low, high = _get_initial_value(spec.get("low")), _get_initial_value(spec.get("high"))
    log, step = spec.get("log", False), spec.get("step")
    numbers: list[Any] = [low, high, *([] if step is None else [step])]
    if not all(type(number) in (int, float) and math.isfinite(number) for number in numbers) or type(log) is not bool:
        raise UserError(
            f"{name} needs finite numbers for low, high and any step, and true or false for log, not {spec}."
        )
    if _is_integer_range(name, numbers, start):
        return IntDistribution(int(numbers[0]), int(numbers[1]), log=log, step=int(step or 1))
    return FloatDistribution(numbers[0], numbers[1], log=log, step=step)


def _is_integer_range(name: str, numbers: list[Any], start: Config) -> bool:
    """The setting decides whether a range is of integers: `gamma` from 0 to 1 is not, `buffer_size` to 1e6 is."""
    if "." in name:
        return all(isinstance(number, int) for number in numbers)
    return isinstance(get_setting(start.changed({name: numbers[0]}), name), int)


def _encode_choice(choice: Any) -> Any:
    """Optuna stores only scalars, so a list such as ``[64, 64]`` is known to it as text."""
    return json.dumps(choice) if isinstance(choice, list | dict) else choice


def _is_linear(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(LINEAR_PREFIX)


def _get_initial_value(value: Any) -> Any:
    return float(value.removeprefix(LINEAR_PREFIX)) if _is_linear(value) else value


def _get_scale(dimension: Dimension) -> list[Any]:
    span = dimension.distribution
    return [getattr(span, "log", None), getattr(span, "step", None)]
