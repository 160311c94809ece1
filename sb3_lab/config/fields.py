"""The kinds of value that settings take, each with its range and the spellings that RL Zoo accepts."""

import enum
import functools
import inspect
import math
import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    WrapValidator,
)

from sb3_lab.config.values import MAX_DEPTH, parse_if_string

LINEAR_PREFIX = "lin_"


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _parse_number(value: Any) -> Any:
    value = parse_if_string(value)
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def format_controller_name(controller: Any) -> str:
    """Return ``module:Name``, or ``module:<Name object>`` for a callable that no import would give back."""
    if (inspect.isclass(controller) or inspect.isfunction(controller)) and "<" not in controller.__qualname__:
        return f"{controller.__module__}:{controller.__qualname__}"
    named = controller.func if isinstance(controller, functools.partial) else controller
    named = named if hasattr(named, "__name__") else type(named)
    return f"{getattr(named, '__module__', None) or 'builtins'}:<{named.__name__.strip('<>')} object>"


def plain(value: Any, depth: int = 0) -> Any:
    """Return ``value`` as a file would hold it: classes and paths as text, numpy's values as Python's."""
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested more than {MAX_DEPTH} deep")
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict) and all(isinstance(key, str | type) for key in value):
        return {plain(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(item, depth + 1) for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value.value if isinstance(value, enum.Enum) else value
    raise ValueError("should hold only what a file can: numbers, text, lists, tuples and dicts whose keys are text")


def _parse_duration(value: Any) -> Any:
    """Seconds, from text such as ``90s``, ``10m`` or ``1h30m``."""
    pattern, seconds = r"(\d+(?:\.\d+)?)([smhd])", {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
    if isinstance(value, str) and re.fullmatch(f"({pattern})+", value):
        return sum(float(count) * seconds[unit] for count, unit in re.findall(pattern, value))
    return value


def one_of(description: str) -> WrapValidator:
    """Replace the list of errors that a union gives, one for each member, with one sentence."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


Real = Annotated[float, BeforeValidator(_parse_number)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Duration = Annotated[Positive, BeforeValidator(_parse_duration), one_of("a positive duration, such as 90s, 10m or 8h")]
Integer = Annotated[int, Field(le=10**15), BeforeValidator(_parse_number)]
Count = Annotated[Integer, Field(ge=1)]
CountOrZero = Annotated[Integer, Field(ge=0)]
SmallCount = Annotated[Integer, Field(ge=1, le=65_536)]
StepsOrAll = Annotated[Integer, Field(ge=-1)]
Share = Annotated[Fraction, Field(gt=0)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
_POSITIVE: TypeAdapter[float] = TypeAdapter(Positive)


def _parse_schedule(text: str) -> str:
    start = _POSITIVE.validate_python(text.removeprefix(LINEAR_PREFIX))
    if not (text.startswith(LINEAR_PREFIX) and math.isfinite(start)):
        raise ValueError(text)
    return f"{LINEAR_PREFIX}{start!r}"


Schedule = Annotated[
    Positive | Annotated[str, AfterValidator(_parse_schedule)],
    one_of("a positive number, or lin_0.001 for one that falls linearly to 0"),
]
Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Auto = Annotated[Literal["auto"], Lower]
Switch = Annotated[bool | Auto, one_of("true, false or auto")]
TrainFrequency = Annotated[
    Count | tuple[Count, Annotated[Literal["step", "episode"], Lower]],
    one_of("a number of steps, or [n, episode]"),
    BeforeValidator(parse_if_string),
]
_DOTTED_NAME = r"^[^\W\d]\w*([.:]([^\W\d]\w*|<locals>))*$"
ClassName = Annotated[str, Field(pattern=_DOTTED_NAME), one_of("a name"), BeforeValidator(plain)]
ControllerName = Annotated[str, Field(pattern=r"^[\w.]+:([\w.]+|<.+>)$"), one_of("module:Name of a function or class")]
Data = Annotated[Any, BeforeValidator(plain)]


def _parse_mapping(value: Any) -> Any:
    value = parse_if_string(value)
    return {} if value is None else plain(value)


_Mapping = Annotated[dict[str, Any], BeforeValidator(_parse_mapping)]
Keywords = Annotated[_Mapping, Field(default_factory=dict)]
_Layers = list[SmallCount]
_NET_ARCH: TypeAdapter[Any] = TypeAdapter(_Layers | dict[Literal["pi", "vf", "qf"], _Layers] | None)


def _validate_net_arch(keywords: dict[str, Any]) -> dict[str, Any]:
    if "net_arch" not in keywords:
        return keywords
    try:
        return keywords | {"net_arch": _NET_ARCH.validate_python(parse_if_string(keywords["net_arch"]))}
    except ValueError:
        raise ValueError("net_arch should be layer widths, such as [64, 64] or dict(pi=[64], qf=[64])") from None


PolicyKeywords = Annotated[Keywords, AfterValidator(_validate_net_arch)]


def _parse_list(value: Any) -> Any:
    value = plain(parse_if_string(value))
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


Names = Annotated[tuple[ClassName, ...], BeforeValidator(_parse_list)]
# As in RL Zoo: `package.Class`, or `{package.Class: {keyword: value}}`, or a list of either.
Components = Annotated[
    tuple[
        Annotated[
            ClassName | Annotated[dict[ClassName, _Mapping], Field(min_length=1, max_length=1)],
            one_of("a class name, or one class name with its keywords indented below it"),
        ],
        ...,
    ],
    BeforeValidator(_parse_list),
]


def split_component(component: str | dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return (component, {}) if isinstance(component, str) else next(iter(component.items()))


class Normalization(Frozen):
    """VecNormalize's keywords. Its gamma is the learner's unless given."""

    norm_obs: bool = True
    norm_reward: bool = True
    clip_obs: Positive = 10.0
    clip_reward: Positive = 10.0
    gamma: Fraction | None = None
    epsilon: Positive = 1e-8
    norm_obs_keys: list[str] | None = None


def _parse_normalization(value: Any) -> Any:
    value = parse_if_string(value)
    return {} if value is True else None if value is False else value


Normalize = Annotated[Normalization | None, BeforeValidator(_parse_normalization)]


class Monitoring(Frozen):
    """Monitor's keywords, less the one that names a file."""

    info_keywords: tuple[str, ...] = ()
    reset_keywords: tuple[str, ...] = ()
    allow_early_resets: bool = True


MonitorKeywords = Annotated[Monitoring | None, BeforeValidator(parse_if_string)]
