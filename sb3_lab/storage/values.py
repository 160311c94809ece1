"""An agent's attributes as trees. Anything that is not plain data is written ``{"@": tag, "value": content}``."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_lab.errors import UserError
from sb3_lab.storage.classes import Trust, get_class_path, get_role, is_listed, resolve
from sb3_lab.storage.tensors import is_storable
from sb3_lab.storage.tree import SCALARS, has_text_keys

_TAG = "@"
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


@dataclass(frozen=True)
class UnserializableValue:
    """A placeholder for code, such as a lambda, that a file cannot hold. It is callable so that networks can be built.

    It also replaces a stored ``record`` whose class cannot be imported. ``description`` is then the error message.
    """

    description: str
    record: Any = field(default=None, compare=False)

    def __call__(self, progress_remaining: float) -> float:
        return 0.0

    def make_error(self, setting: str) -> UserError:
        """The error for training with this as the model's ``setting``."""
        again = f"load(path, env, {setting}=...)"
        if self.record is not None and "missing" not in collect_tags(self.record):
            return UserError(f"Training needs this model's {setting}. {self.description} Or pass another: {again}.")
        return UserError(
            f"This model's {setting} was code, which model files do not hold. To train, pass it again: {again}."
        )


def _build_generator(state: dict[str, Any]) -> np.random.Generator:
    bits = _BIT_GENERATORS[state["bit_generator"]]()
    if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ValueError("a random generator points outside its state")  # numpy would read out of bounds
    bits.state = state
    return np.random.Generator(bits)


def _build_random_state(state: Any) -> np.random.RandomState:
    rng = np.random.RandomState()
    rng.set_state(validate_numpy_state(state))
    return rng


def validate_numpy_state(state: Any) -> Any:
    if not 0 <= state[2] <= len(state[1]):
        raise ValueError("numpy's random generator points outside its state")
    return state


def _build_python_rng(state: Any) -> random.Random:
    rng = random.Random()
    rng.setstate(state)
    return rng


def _build_moments(content: list[Any]) -> RunningMeanStd:
    moments = RunningMeanStd()
    moments.mean, moments.var, moments.count = content
    return moments


# Tag: the exact type, what to store of it, and how to rebuild it from that.
_RECORDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "missing": (UnserializableValue, lambda it: it.description, lambda text: UnserializableValue(str(text))),
    "deque": (deque, lambda it: [list(it), it.maxlen], lambda content: deque(*content)),
    "set": (set, lambda it: sorted(it, key=repr), set),
    "random_state": (np.random.RandomState, lambda it: it.get_state(), _build_random_state),
    "random": (random.Random, lambda it: it.getstate(), _build_python_rng),
    "generator": (np.random.Generator, lambda it: it.bit_generator.state, _build_generator),
    "moments": (RunningMeanStd, lambda it: [it.mean, it.var, it.count], _build_moments),
    "train_freq": (
        TrainFreq,
        lambda it: [it.frequency, it.unit.value],
        lambda content: TrainFreq(int(content[0]), TrainFrequencyUnit(content[1])),
    ),
    "constant": (ConstantSchedule, lambda it: it.val, lambda value: ConstantSchedule(float(value))),
    "linear": (
        LinearSchedule,
        lambda it: [it.start, it.end, it.end_fraction],
        lambda content: LinearSchedule(*map(float, content)),
    ),
    "schedule": (FloatSchedule, lambda it: it.value_schedule, FloatSchedule),
}
_TAG_OF = {cls: tag for tag, (cls, _, _) in _RECORDS.items()}


def encode(value: Any) -> Any:
    """Return ``value`` as a tree, with an ``UnserializableValue`` in place of whatever cannot be stored."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, UnserializableValue) and value.record is not None:
        return value.record
    if isinstance(value, Enum) and is_listed(get_class_path(type(value)), "enum"):
        return _make_record("enum", [get_class_path(type(value)), value.name])
    if tag := "deque" if isinstance(value, deque) else _TAG_OF.get(type(value)):
        return _make_record(tag, encode(_RECORDS[tag][1](value)))
    if isinstance(value, dict):
        if _TAG in value or not has_text_keys(value):
            return _make_record("pairs", encode(list(value.items())))
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(encode, value))
    return value if _is_plain(value) else _encode_object(value)


def decode(node: Any, setting: str = "", trust: Trust = ()) -> Any:
    """The inverse of ``encode``. ``setting`` is the key of ``node``, which determines the classes that it may name."""
    if type(node) in SCALARS:
        return node
    if isinstance(node, (list, tuple)):
        return type(node)(decode(item, setting, trust) for item in node)
    if not isinstance(node, dict):
        return node
    if _TAG in node:
        return _decode_record(node[_TAG], node["value"], setting, trust)
    return {key: decode(item, key, trust) for key, item in node.items()}


def collect_tags(node: Any) -> set[str]:
    """The tags of all the records in an encoded value."""
    tags, nodes = set(), [node]
    for node in nodes:  # breadth-first: the loop appends to `nodes`
        if type(node) in SCALARS:
            continue
        if isinstance(node, dict):
            if _TAG in node:
                tags.add(node[_TAG])
            nodes += node.values()
        elif isinstance(node, (list, tuple)):
            nodes += node
    return tags


def _make_record(tag: str, content: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": content}


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
        return is_storable(value.dtype)
    return value is None or isinstance(value, bool | int | float | str | th.Tensor)


def _encode_object(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _make_record("objects", encode([value.shape, value.ravel().tolist()]))
    if isinstance(value, np.ndarray) and value.dtype.kind == "S":
        return _make_record("bytes", np.frombuffer(value.tobytes(), np.uint8).reshape(*value.shape, value.itemsize))
    if isinstance(value, spaces.Space):
        return _make_record("space", describe_space(value))
    if isinstance(value, ActionNoise):
        return _make_record("noise", [get_class_path(type(value)), encode(vars(value))])
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number)):
        return _make_record("dtype", np.dtype(value).name)
    if isinstance(value, type):
        return _make_record("class", get_class_path(value))
    return encode(UnserializableValue(getattr(value, "__qualname__", type(value).__qualname__)))


def _decode_record(tag: str, content: Any, setting: str, trust: Trust) -> Any:
    match tag:
        case "space":
            return build_space(content)
        case "noise":
            return _build_noise(resolve(content[0], "noise", trust), decode(content[1], trust=trust))
        case "dtype" if is_storable(dtype := np.dtype(str(content))):
            return dtype.type
        case "class":
            return resolve(content, get_role(setting), trust)
        case "enum":
            return resolve(content[0], "enum")[content[1]]
        case "objects":
            shape, items = decode(content, trust=trust)
            return np.fromiter(items, object, len(items)).reshape(shape)
        case "bytes":
            return np.frombuffer(content.tobytes(), f"S{content.shape[-1]}").reshape(content.shape[:-1]).copy()
        case "pairs":
            return dict(decode(content, trust=trust))
    return _RECORDS[tag][2](decode(content, trust=trust))


def _build_noise(cls: type[ActionNoise], fields: dict[str, Any]) -> ActionNoise:
    if any(hasattr(cls, name) for name in fields):
        raise ValueError(f"the fields of a {cls.__name__} would replace its methods")
    noise = cls.__new__(cls)
    vars(noise).update(fields)
    return noise


def get_noise_classes(noise: ActionNoise | None) -> list[type]:
    """Return the classes of ``noise`` and of the noise that it wraps."""
    inner = get_noise_classes(noise.base_noise) if isinstance(noise, VectorizedActionNoise) else []
    return [] if noise is None else [type(noise), *inner]


def describe_space(space: spaces.Space) -> dict[str, Any]:
    match space:
        case spaces.Box():
            return {"type": "Box", "low": space.low, "high": space.high}
        case spaces.Discrete():
            return {"type": "Discrete", "n": space.n, "start": space.start}
        case spaces.MultiDiscrete():
            return {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": space.n}
        case spaces.Dict():
            return {"type": "Dict", "parts": {key: describe_space(part) for key, part in space.spaces.items()}}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"type": kind, "parts": [describe_space(part) for part in space.spaces]}
        case spaces.Sequence():
            return {"type": "Sequence", "part": describe_space(space.feature_space), "stack": space.stack}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": "".join(space.character_list), **lengths}
    raise TypeError(f"a {type(space).__name__} space cannot be stored")


def build_space(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Box":
            return spaces.Box(data["low"], data["high"], data["low"].shape, data["low"].dtype)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=np.asarray(data["n"]).dtype.type)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["nvec"].dtype, start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Dict":  # pairs keep their order, where a dict would be sorted
            return spaces.Dict([(key, build_space(part)) for key, part in data["parts"].items()])
        case "Tuple":
            return spaces.Tuple([build_space(part) for part in data["parts"]])
        case "OneOf":
            return spaces.OneOf([build_space(part) for part in data["parts"]])
        case "Sequence":
            return spaces.Sequence(build_space(data["part"]), stack=data["stack"])
        case "Text":
            return spaces.Text(data["max_length"], min_length=data["min_length"], charset=data["charset"])
    raise ValueError(f"unknown space {data['type']!r}")
