"""A digest of objects that live in a notebook or script, with everything that they refer to.

It is of the bytecode, so a cell that is run again, or an edit elsewhere in the script, leaves it the same. A pickle
would not do: its bytes differ with line numbers, file names and the order of sets.
"""

import dis
import functools
import hashlib
import itertools
import random
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from sb3_lab.common.multiagent.registry import unwrap_game_creator

_ATOMS = (type(None), type(...), bool, int, float, complex, str)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_HEAP_TYPE_FLAG = 1 << 9  # the flag of a heap type
# Legacy digests of a script's objects contain the module of each of our classes that they refer to.
LEGACY_MODULES = {
    name: f"sb3_lab.{module}"
    for module, names in {
        **{f"{name.lower()}.{name.lower()}": name for name in ("DQN", "DDPG", "SAC", "TD3")},
        "baselines.random_agent": "RandomAgent",
        "baselines.tabular": "TabularQ",
        "baselines.value_iteration": "ValueIteration",
        "evaluation": "EvalCallback evaluate_policy",
        "learning.learner": "Learner",
        "replay.buffer": "ReplayBuffer",
        "runs.folder.loading": "load pretrained",
        "selfplay.self_play": "SelfPlayDQN",
        "selfplay.turn_based": "TurnBasedEnv",
        "vec_env": "make_vec_env",
    }.items()
    for name in names.split()
}


class ObjectDigest:
    """Whatever can be imported stands for itself by name, and adds its module to ``modules``.

    :param is_legacy: Compute the digest that earlier releases stored, which depends on line numbers and on our layout.
    """

    def __init__(self, root: object, is_legacy: bool = False) -> None:
        self._is_legacy = is_legacy
        self.modules: set[str] = set()
        self.registrations: list[EnvSpec] = []  # of the ids that the code mentions
        self.holds_code = False  # which no file has
        digest, pending = hashlib.sha256(), [root]
        visited: dict[int, tuple[int, object]] = {}  # holding each object keeps its id its own
        while pending:
            value = pending.pop()
            if isinstance(value, _GENERATORS):  # their state is chance, and a space has None until its first draw
                value = None
            if type(value) is bytes:  # an array's can be large
                digest.update(hashlib.sha256(value).digest())
            elif type(value) in _ATOMS:
                digest.update(ascii(value).encode() + b"\0")
            elif id(value) in visited and type(value) is not tuple:
                digest.update(b"@%d\0" % visited[id(value)][0])
            else:
                visited[id(value)] = len(visited), value
                parts = self._get_parts(value)
                digest.update(b"[%d\0" % len(parts))
                pending += parts
        self.text = digest.hexdigest()[:16]

    def _get_parts(self, value: Any) -> list[Any]:
        value_type = type(value)
        if value_type in (list, tuple, set, frozenset):
            return [value_type.__name__, *(value if value_type in (list, tuple) else sorted(value, key=repr))]
        if value_type in (dict, MappingProxyType):
            return ["dict", *value.items()]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if is_importable(value):
            self.modules.add(value.__module__)
            if not value.__module__.startswith("sb3_lab."):
                return [value.__module__, value.__qualname__]
            module = LEGACY_MODULES.get(value.__qualname__, value.__module__) if self._is_legacy else "sb3_lab"
            return [module, value.__qualname__]
        if isinstance(value, type):
            self.holds_code |= not _is_file_module(value.__module__) or value.__module__ == "builtins"
            self.modules.add(value.__module__)
            return [value_type, *value.__bases__, *(item for item in vars(value).items() if self._is_behavior(*item))]
        if isinstance(value, FunctionType):
            closure = [_get_cell_contents(cell) for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *closure, *self._list_globals(value)]
        if isinstance(value, CodeType) and "__firstlineno__" in value.co_names and not self._is_legacy:
            # The body of a class that is defined inside a function loads its own line number.
            pairs = itertools.pairwise(step for step in dis.get_instructions(value) if step.opname != "EXTENDED_ARG")
            return [(step.opname, step.argval) for step, following in pairs if following.argval != "__firstlineno__"]
        if isinstance(value, CodeType):
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_varnames, value.co_exceptiontable
            return [value.co_code, value.co_consts, value.co_names, shape]
        return [value_type, *_get_state(value)]

    def _is_behavior(self, name: str, attribute: Any) -> bool:
        """Python and its libraries keep metadata in a class under dunder names, some only from its first use."""
        if name in ("__annotate__", "__annotate_func__") and not self._is_legacy:  # it holds the class's namespace
            return False
        return not name.startswith("__") or isinstance(attribute, FunctionType | classmethod | staticmethod)

    def _list_globals(self, function: FunctionType) -> Iterator[Any]:
        module_name = function.__globals__.get("__name__", "")
        if _is_file_module(module_name) and vars(sys.modules[module_name]) is function.__globals__:
            self.modules.add(module_name)
            return
        self.holds_code = True
        imported = ""
        for step in _walk_instructions(function.__code__):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
                yield (value := function.__globals__[step.argval])
                imported = value.__name__ if isinstance(value, ModuleType) else ""
            elif step.opname == "IMPORT_NAME":
                self.modules.add(imported := step.argval)
            elif step.opname in ("IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD") and imported:  # perhaps a submodule
                self.modules.add(inner := f"{imported}.{step.argval}")
                imported = imported if step.opname == "IMPORT_FROM" else inner
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, str) and step.argval in gym.registry:
                self.registrations.append(spec := gym.registry[step.argval])
                yield None if spec.namespace == "sb3_lab" else get_env_definition(spec)


def get_env_definition(spec: EnvSpec) -> list[Any]:
    """What an environment's registration adds to its id. The first item is its creator, or that one's module."""
    creator = unwrap_game_creator(spec.entry_point)
    name = ""
    if isinstance(creator, str):
        module, _, name = creator.partition(":")
        # An empty module stands for the real one, which need not have been imported.
        creator = getattr(sys.modules[module], name, None) if module == "__main__" else ModuleType(module)
    return [creator, name, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers]


def _is_file_module(name: str) -> bool:
    return name != "__main__" and getattr(sys.modules.get(name), "__spec__", None) is not None


def is_importable(value: Any) -> bool:
    if not isinstance(value, type | FunctionType):
        return isinstance(value, ModuleType)
    if isinstance(value, type) and not value.__flags__ & _HEAP_TYPE_FLAG:
        return True
    module = sys.modules.get(value.__module__)
    found = functools.reduce(lambda outer, name: getattr(outer, name, None), value.__qualname__.split("."), module)
    return _is_file_module(value.__module__) and found is value


def _get_cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)


def _get_state(value: Any) -> list[Any]:
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    try:
        if any(base.__name__ == "TensorBase" for base in type(value).__mro__):  # torch's pickle holds an address
            return [(value.float() if "bfloat" in str(value.dtype) else value).numpy(force=True)]
        if hasattr(value, "__wrapped__"):  # static and class methods, cached and compiled functions
            return [value.__wrapped__]
        reduction = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file has no value to compare
        return []
    return (
        [reduction]
        if isinstance(reduction, str)
        else [*reduction[:3], *(list(items or ()) for items in reduction[3:5])]
    )
