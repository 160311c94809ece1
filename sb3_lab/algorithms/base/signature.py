"""Making ``help(DQN)`` show the arguments that a constructor passes up to its bases."""

import inspect
import re
from inspect import Parameter
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

_PARAMETER_DOC = re.compile(r"^:param (\w+):.*(?:\n +\S.*)*", re.MULTILINE)


def inherit_arguments[Class: type](cls: Class) -> Class:
    """Give ``cls`` the signature and ``:param`` lines of all its constructors, down to that of SB3's algorithm."""
    bases = cls.__mro__[: next(n for n, base in enumerate(cls.__mro__) if _is_sb3_algorithm(base)) + 1]
    constructors = [inspect.signature(vars(base)["__init__"]) for base in bases if "__init__" in vars(base)]
    parameters: dict[str, Parameter] = dict(constructors[-1].parameters)
    for constructor in constructors[:-1]:
        for name, parameter in constructor.parameters.items():
            if parameter.kind is Parameter.KEYWORD_ONLY:
                parameters.setdefault(name, parameter)
    constructor_function: Any = vars(cls)["__init__"]
    constructor_function.__signature__ = constructors[-1].replace(parameters=list(parameters.values()))
    summary = _PARAMETER_DOC.sub("", inspect.cleandoc(cls.__doc__ or "")).strip()
    lines: dict[str, str] = {}
    for base in reversed(bases):
        lines |= {match[1]: match[0] for match in _PARAMETER_DOC.finditer(inspect.cleandoc(base.__doc__ or ""))}
    cls.__doc__ = "\n".join([summary, "", *(lines[name] for name in parameters if name in lines)])
    return cls


def _is_sb3_algorithm(cls: type) -> bool:
    return cls.__module__.startswith(("stable_baselines3.", "sb3_contrib.")) and cls not in (
        OffPolicyAlgorithm,
        OnPolicyAlgorithm,
        BaseAlgorithm,
    )
