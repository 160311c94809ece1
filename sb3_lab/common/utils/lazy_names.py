"""Names that an algorithm's package offers as SB3's does, imported on first use because they need torch."""

import importlib
from collections.abc import Callable
from typing import Any

POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")


def make_lazy_getattr(package: str, learner: str) -> Callable[[str], Any]:
    """A ``__getattr__`` for ``package`` that gives ``learner``, and the three from its module ``policies``."""
    modules = {learner: f"{package}.{learner.lower()}", **dict.fromkeys(POLICIES, f"{package}.policies")}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    return find
