"""Free-form keywords, such as ``env_kwargs``, checked against the constructor that will get them."""

import re
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any

from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.config.values import parse_value
from sb3_lab.errors import UserError, format_suggestion

_SCALARS: dict[type, tuple[type, ...]] = {bool: (bool,), int: (int, float), float: (int, float)}


def validate_kwargs(
    make: Callable[..., Any], keywords: Mapping[str, Any], also: Collection[str] = ()
) -> dict[str, Any]:
    """Refuse a keyword that ``make`` does not take, bar those in ``also``, and give the rest the types it wants."""
    parameters, takes_any = get_parameters(make)
    for name in keywords:
        if name not in parameters and name not in also and not takes_any:
            constructor = getattr(make, "__name__", "The function")
            raise UserError(f"{constructor} takes no {name!r}.{format_suggestion(name, parameters)}")
    return {
        name: _convert_value(value, parameters[name]) if name in parameters else value
        for name, value in keywords.items()
    }


def get_parameters(make: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """A class that takes ``**kwargs`` may pass them up, so its bases' parameters count too."""
    constructors = [cls for cls in make.__mro__[:-1] if "__init__" in vars(cls)] if isinstance(make, type) else [make]
    named: dict[str, Parameter] = {}
    takes_any = False
    for constructor in constructors:
        declared = get_signature(constructor).parameters
        named = dict(declared) | named
        if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in declared.values()):
            break
        takes_any = True
    return named, takes_any


def _convert_value(value: Any, parameter: Parameter) -> Any:
    if parameter.name == "shape" and isinstance(value, list):
        return tuple(value)  # YAML has no tuples, and Gymnasium's wrappers insist on them
    if isinstance(value, str) and (_get_annotated_types(parameter) == {"Path"} or isinstance(parameter.default, Path)):
        return Path(value)  # settings hold paths as text
    scalar_type = get_scalar_type(parameter)
    if scalar_type is None or not isinstance(value, str | float):
        return value
    # A quoted 'false' would count as true, and 1e3 is a float where a count is wanted.
    parsed = parse_value(value) if isinstance(value, str) else value
    if type(parsed) not in _SCALARS[scalar_type]:
        return value
    return int(parsed) if scalar_type is int and parsed == int(parsed) else parsed


def get_scalar_type(parameter: Parameter) -> type | None:
    if parameter.annotation is Parameter.empty:
        return type(parameter.default) if type(parameter.default) in (bool, float) else None
    return next(
        (scalar_type for scalar_type in _SCALARS if _get_annotated_types(parameter) == {scalar_type.__name__}), None
    )


def _get_annotated_types(parameter: Parameter) -> set[str]:
    """The names in the annotation's source text, without modules, ``None``, ``Optional`` and ``Union``."""
    text = str(getattr(parameter.annotation, "__name__", parameter.annotation))
    return set(re.findall(r"\w+\b(?!\.)", text)) - {"None", "Optional", "Union"}
