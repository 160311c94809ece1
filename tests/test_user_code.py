import sys
import types

import pytest

from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.errors import is_library_module


@pytest.mark.parametrize("name", ["sb3_lab.dqn.dqn", "torch.nn", "builtins", "abc", "math", "collections.abc"])
def test_dependencies_and_the_standard_library_are_library_modules(name):
    assert is_library_module(name)


@pytest.mark.parametrize("name", ["__main__", "my_project.envs", "torch_extras", ""])
def test_other_modules_are_user_code(name):
    assert not is_library_module(name)


def test_a_file_that_shadows_a_standard_module_is_user_code(monkeypatch, tmp_path):
    module = types.ModuleType("sched")
    module.__file__ = str(tmp_path / "sched.py")
    monkeypatch.setitem(sys.modules, "sched", module)
    assert not is_library_module("sched")


def test_a_signature_leaves_annotations_unevaluated():
    class Task:
        def __init__(self, goal: Undefined | None = None, size: sys.undefined = 3): ...  # noqa: F821

    parameters = get_signature(Task).parameters.values()
    assert [(p.name, p.annotation, p.default) for p in parameters] == [
        ("goal", "Undefined | None", None),
        ("size", "sys.undefined", 3),
    ]
