"""Parses the type name and the ``str`` of each field, which SB3 writes beside each pickled object."""

import ast
import base64
import math
import pickletools
import re
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

Fields = dict[str, Any]
_CLASS = re.compile(r"<class '([\w.]+)'>")
_PART = re.compile(r"""['"]([^'"]*)['"][:,] (\w+)\(((?:[^()]|\([^()]*\))*+)\)""")
_BOX = re.compile(r"(?P<low>[^,]+), (?P<high>[^,]+), (?P<_shape>\([^)]*\)), (?P<dtype>\w+)")
_MAX_ELEMENTS, _MAX_LITERAL_LENGTH = 2**26, 10_000


class MetadataError(ValueError):
    """The value cannot be recovered from the metadata."""


def is_pickled(value: Any) -> bool:
    return isinstance(value, dict) and ":serialized:" in value


def get_type_name(fields: Fields) -> str:
    return fields[":type:"].removeprefix("<class '").removesuffix("'>")


def get_class_name(fields: Fields) -> str:
    """Return the name of a pickled class, from the qualified names of its methods."""
    methods = (re.fullmatch(r"<function (\w+)\.\w+ at \w+>", str(value)) for value in fields.values())
    if (method := next(filter(None, methods), None)) is None:
        raise MetadataError
    return f"{fields['__module__']}.{method[1]}"


def parse_kwargs(fields: Fields) -> dict[str, Any]:
    """A pickled dict, with its classes encoded by name, as in sb3_lab's files."""
    return {
        name: _parse_literal(value) if isinstance(value, str) else value
        for name, value in fields.items()
        if name[0] != ":"
    }


def _parse_literal(text: str) -> Any:
    if re.fullmatch(r"[A-Za-z_][\w-]*", text):
        return text
    try:
        return ast.literal_eval(_CLASS.sub(r"{'@': 'class', 'value': '\1'}", text[:_MAX_LITERAL_LENGTH]))
    except (ValueError, SyntaxError) as error:
        raise MetadataError from error


def parse_schedule(fields: Fields) -> float | LinearSchedule:
    kind = get_type_name(fields).rpartition(".")[2]
    if kind == "FloatSchedule":
        kind, _, arguments = fields["value_schedule"].partition("(")
        fields = dict(re.findall(r"(\w+)=([^,)]+)", arguments))
    match kind:
        case "ConstantSchedule":
            return float(fields["val"])
        case "LinearSchedule":
            return LinearSchedule(*(float(fields[name]) for name in ("start", "end", "end_fraction")))
        case "SimpleLinearSchedule":  # RL Zoo's
            return LinearSchedule(float(fields["initial_value"]), 0.0, 1.0)
    raise MetadataError


def parse_noise(fields: Fields) -> ActionNoise:
    kind = get_type_name(fields).removeprefix("stable_baselines3.common.noise.")
    if kind == NormalActionNoise.__name__:
        return NormalActionNoise(_parse_numbers(fields["_mu"]), _parse_numbers(fields["_sigma"]))
    if kind == OrnsteinUhlenbeckActionNoise.__name__ and fields["initial_noise"] is None:
        moments = _parse_numbers(fields["_mu"]), _parse_numbers(fields["_sigma"])
        return OrnsteinUhlenbeckActionNoise(*moments, float(fields["_theta"]), float(fields["_dt"]))
    raise MetadataError


def parse_train_freq(fields: Fields) -> TrainFreq:
    """It has no field metadata, so read its frequency and unit from the pickle's opcodes, without executing them."""
    listing = [(code.name, value) for code, value, _ in pickletools.genops(base64.b64decode(fields[":serialized:"]))]
    numbers = [value for name, value in listing if name.startswith("BININT")]
    units = [unit for unit in TrainFrequencyUnit if any(value in (unit.value, unit.name) for _, value in listing)]
    if len(numbers) != 1 or len(units) != 1:
        raise MetadataError
    return TrainFreq(int(numbers[0]), units[0])  # type: ignore[arg-type]


def parse_space(fields: Fields) -> spaces.Space:
    kind = get_type_name(fields).rpartition(".")[2]
    if kind != "Dict":
        return _parse_simple_space(kind, fields)
    parts = _PART.findall(fields["spaces"])
    if not parts or re.search(
        r"\b(Dict|Tuple|Text|Sequence|Graph|OneOf)\(", fields["spaces"].removeprefix("OrderedDict")
    ):
        raise MetadataError
    return spaces.Dict([(key, _parse_simple_space(kind, _parse_repr(kind, text))) for key, kind, text in parts])


def is_abridged(fields: Fields) -> bool:
    """Whether numpy's ``str`` has elided the middle of a long array."""
    return any("..." in str(value) for value in fields.values())


def _parse_repr(kind: str, text: str) -> Fields:
    """Parse the arguments in a space's ``repr``."""
    if kind == "Box" and (box := _BOX.fullmatch(text)):
        return box.groupdict()
    size, *named = re.split(r", (\w+)=", text)
    return {"n": size, "nvec": size, **dict(zip(named[::2], named[1::2], strict=True))}


def _parse_simple_space(kind: str, fields: Fields) -> spaces.Space:
    dtype: Any = np.dtype(fields.get("dtype", "int64"))
    start = fields.get("start", 0)
    match kind:
        case "Box":
            shape = _parse_shape(fields.get("_shape", fields.get("shape")))
            low, high = (_parse_array(fields[edge], shape).astype(dtype) for edge in ("low", "high"))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            return spaces.Discrete(int(fields["n"]), start=int(start), dtype=dtype)
        case "MultiDiscrete" if "[[" not in fields["nvec"] and "..." not in fields["nvec"]:
            sizes = _parse_numbers(fields["nvec"]).astype(dtype)
            return spaces.MultiDiscrete(sizes, dtype.type, start=_parse_array(start, sizes.shape).astype(dtype))
        case "MultiBinary":
            shape = _parse_shape(fields["n"])
            return spaces.MultiBinary(shape[0] if str(fields["n"]).isdigit() else shape)
    raise MetadataError


def _parse_shape(value: Any) -> tuple[int, ...]:
    shape = tuple(map(int, re.findall(r"\d+", str(value))))
    if math.prod(shape) > _MAX_ELEMENTS:
        raise MetadataError
    return shape


def _parse_array(text: Any, shape: tuple[int, ...]) -> np.ndarray:
    numbers = _parse_numbers(text)
    if (numbers == numbers[0]).all():
        return np.full(shape, numbers[0])
    if numbers.size != math.prod(shape):
        raise MetadataError
    return numbers.reshape(shape)


def _parse_numbers(text: Any) -> np.ndarray:
    words = re.sub(r"[][,]|\.\.\.", " ", str(text)).replace("True", "1").replace("False", "0").split()
    return np.array(words, np.float64)
