"""The Python state that traced user code can read.

A trace holds every Python value as a constant. This finds those values conservatively, without running the code: from
the user's methods, through globals, closures, containers and every attribute whose name the reached code mentions.
"""

import contextlib
import dis
import enum
import functools
import inspect
import pathlib
import sys
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sb3_lab.engine.compiler.tracing import UntraceableError
from sb3_lab.engine.guards.guard import Guard
from sb3_lab.engine.guards.user_code import KNOWN_PACKAGES, get_custom_classes, get_custom_method_names, get_package

MAX_OBJECT_COUNT, MAX_ARRAY_BYTES = 10_000, 2**20  # beyond these, checking would cost more than compiling saves
_PURE_MODULES = frozenset(
    {"abc", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "functools", "itertools"}
    | {"math", "numbers", "operator", "statistics", "types", "typing", "_collections", "_functools", "_operator"}
    | {"argparse"}  # for its Namespace
)
_IMPURE_BUILTINS = frozenset({"print", "open", "input", "eval", "exec", "globals", "vars", "__import__"})
_IMMUTABLE_TYPES = (
    *(types.NoneType, types.EllipsisType, types.UnionType, types.GenericAlias, types.MemberDescriptorType),
    *(int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, pathlib.PurePath),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CONTAINER_TYPES = (dict, list, set, deque, tuple)
_IMPLICIT_NAMES = frozenset({"__call__", "__getattr__", "__getitem__", "__len__", "__iter__", "__float__", "__bool__"})
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {"optimizer"}


class PythonState:
    """Traverses that state and registers it with a guard. Raises `UntraceableError` for state that cannot be guarded.

    ``model`` and its ``modules`` have guards of their own, so only the attributes that user code names count here.
    ``roots`` are further objects that the trace has read.
    """

    def __init__(self, model: Any, modules: list[nn.Module], roots: Iterable[Any] = ()) -> None:
        self._model, self._modules, self._roots = model, modules, list(roots)
        self._owners = [owner for owner in (model, *modules) if get_custom_classes(owner)]
        self._user_packages = {get_package(cls) for owner in self._owners for cls in get_custom_classes(owner)}
        self._names = {*_IMPLICIT_NAMES, *model.traced_methods, *get_custom_method_names(modules)}
        name_count = 0
        while name_count != len(self._names):  # each function that is reached adds names
            name_count = len(self._names)
            self.register(Guard())

    def register(self, guard: Guard) -> None:
        self._guard = guard
        self._mutable_containers: list[Any] = [vars(owner) for owner in (self._model, *self._modules)]
        owners = [self._model, *self._modules]
        visited = {id(value): value for owner in owners for value in (owner, *type(owner).__mro__)}
        max_count, pending = len(visited) + MAX_OBJECT_COUNT, [*self._roots, *self._visit_model()]
        while pending:
            if not (isinstance(value := pending.pop(), _IMMUTABLE_TYPES) or id(value) in visited):
                visited[id(value)] = value
                pending += self._visit(value)
                if len(visited) + len(pending) > max_count:
                    raise UntraceableError(f"it reads more than {MAX_OBJECT_COUNT:,} Python objects")

    @contextlib.contextmanager
    def forbid_changes(self) -> Iterator[None]:
        """Raise if the code inside changes this state, which a graph would not repeat, and undo the change."""
        self.register(guard := Guard())
        for owner in (self._model, *self._modules):
            guard.watch_items(vars(owner), ignored_keys=["training"])
        guard.record()
        backups = [(container, container.copy()) for container in self._mutable_containers]
        try:
            yield
        finally:
            if is_changed := not guard.is_valid():
                for container, backup in backups:
                    container.clear()
                    (container.update if isinstance(container, dict | set) else container.extend)(backup)
        if is_changed:
            raise UntraceableError("it changes attributes or containers in Python")

    def _visit_model(self) -> list[Any]:
        # Floats are guarded where the trace reads them, since most become inputs of the graph.
        float_names = (
            name
            for name in self._names
            if isinstance(inspect.getattr_static(self._model, name, None), float | np.floating)
        )
        model_names = self._names.difference(float_names, ["_engine"])
        children = self._visit_namespace(vars(self._model), model_names)
        for cls in type(self._model).__mro__:
            is_custom = get_package(cls) not in KNOWN_PACKAGES
            children += self._visit_class(
                cls, model_names if is_custom else model_names - {*self._model.traced_methods}
            )
        for module in self._modules:
            attributes, custom_classes = vars(module), get_custom_classes(module)
            names = {name for name, value in attributes.items() if custom_classes and _is_data(value)}
            children += [attributes[name] for name in (names | self._names) & attributes.keys() - _MODULE_BOOKKEEPING]
            children += [child for cls in custom_classes for child in self._visit_class(cls, self._names)]
        return children

    def _visit(self, value: Any) -> list[Any]:
        """Watch ``value``, and return the objects that it refers to."""
        _validate_guardable(value)
        match value:
            case Tensor():
                self._guard.watch_tensors([value])
                return []
            case np.ndarray():
                self._guard.watch_results(lambda: [value.tobytes()])
                return []
            case types.ModuleType():
                return self._visit_namespace(vars(value), self._names)
            case types.FunctionType():
                return self._visit_function(value)
            case types.MethodType():
                return [value.__self__, value.__func__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case type():
                classes = [cls for cls in value.__mro__ if get_package(cls) not in ("builtins", "torch", "numpy")]
                return [child for cls in classes for child in self._visit_class(cls, self._names)]
            case types.BuiltinMethodType() | types.MethodWrapperType():
                return [] if isinstance(value.__self__, types.ModuleType) else [value.__self__]
        if inspect.ismethoddescriptor(value) or inspect.isdatadescriptor(value):
            return []
        return [type(value), *self._visit_items(value), *self._visit_attributes(value)]

    def _visit_namespace(self, namespace: Mapping[str, Any], names: Collection[str]) -> list[Any]:
        if present := [name for name in names if name in namespace]:
            self._guard.watch_results(lambda: [*map(namespace.get, present)])
        return [namespace[name] for name in present]

    def _visit_class(self, cls: type, names: Collection[str]) -> list[Any]:
        """A library's class is assumed constant, but its methods name the attributes that they read."""
        if get_package(cls) in KNOWN_PACKAGES:
            return [value for name, value in vars(cls).items() if name in names]
        return self._visit_namespace(vars(cls), names)

    def _visit_function(self, function: types.FunctionType) -> list[Any]:
        package, code_objects = get_package(function), list(_walk_code(function.__code__))
        if package in ("torch", "numpy") or package in sys.stdlib_module_names:
            return [vars(function).get("__wrapped__")]
        names = {name for code in code_objects for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
        self._names |= names
        is_installed = "site-packages" in function.__code__.co_filename and package not in self._user_packages
        if package in KNOWN_PACKAGES or is_installed:
            return []
        instructions = [instruction for code in code_objects for instruction in dis.get_instructions(code)]
        global_names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
        if impure_names := _IMPURE_BUILTINS & global_names - function.__globals__.keys():
            raise UntraceableError(f"{function.__qualname__} calls {min(impure_names)}")
        if "__dict__" in names:
            raise UntraceableError(f"{function.__qualname__} reads __dict__")
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]  # those that are filled
        self._guard.watch_results(lambda: [function.__code__, *(cell.cell_contents for cell in cells)])
        children = [cell.cell_contents for cell in cells] + self._visit_namespace(function.__globals__, global_names)
        children += [sys.modules.get(each.argval) for each in instructions if each.opname == "IMPORT_NAME"]
        # By this function's names alone, or `np` would lead to `np.random` by another's.
        visited_modules: list[types.ModuleType] = []
        for child in children:
            if isinstance(child, types.ModuleType) and child not in visited_modules:
                _validate_guardable(child)
                visited_modules.append(child)
                children += self._visit_namespace(vars(child), names)
        children = [child for child in children if not isinstance(child, types.ModuleType)]
        return [*children, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _visit_items(self, value: Any) -> list[Any]:
        if not isinstance(value, _CONTAINER_TYPES):
            return []
        if isinstance(value, deque):
            self._guard.watch_results(lambda: list(value))
        elif not isinstance(value, tuple):
            self._guard.watch_items(value)
        self._mutable_containers += [] if isinstance(value, tuple) else [value]
        return list(value.values() if isinstance(value, dict) else value)

    def _visit_attributes(self, value: Any) -> list[Any]:
        members = (item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        if slots:
            self._guard.watch_results(lambda: [getattr(value, name, None) for name in slots])
        children = [getattr(value, name, None) for name in slots]
        if (attributes := getattr(value, "__dict__", None)) is None:
            if not (isinstance(value, _CONTAINER_TYPES) or "__slots__" in vars(type(value)) or type(value) is object):
                raise UntraceableError(f"it uses a {type(value).__name__}, whose state cannot be guarded")
            return children
        self._mutable_containers.append(attributes)
        if not (get_custom_classes(value) or isinstance(value, nn.Module)):
            return self._visit_namespace(attributes, self._names)
        self._guard.watch_items(attributes)  # its code may read attributes by computed names
        is_ours = get_package(type(value)) in self._user_packages or isinstance(value, nn.Module)
        return children + [
            child for name, child in attributes.items() if not is_ours or name in self._names or _is_data(child)
        ]


def _is_data(value: Any) -> bool:
    return isinstance(value, (*_CONTAINER_TYPES, np.ndarray, Tensor))


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)


def _validate_guardable(value: Any) -> None:
    """Raise for clocks, RNGs, files, iterators and other objects whose state is not in Python attributes."""
    if isinstance(value, types.ModuleType):
        name, modules = value.__name__, [value.__name__]
    elif inspect.isroutine(value):
        name, modules = getattr(value, "__qualname__", "a function"), [getattr(value, "__module__", None) or ""]
    else:
        cls = value if isinstance(value, type) else type(value)
        name, modules = cls.__name__, [base.__module__ for base in cls.__mro__]
    packages = {module.partition(".")[0] for module in modules}
    is_impure = packages & sys.stdlib_module_names - _PURE_MODULES or any("numpy.random" in each for each in modules)
    if is_impure or isinstance(value, Iterator):
        raise UntraceableError(f"it uses {name}, whose state cannot be guarded")
    if isinstance(value, np.ndarray) and (value.nbytes > MAX_ARRAY_BYTES or value.dtype.hasobject):
        raise UntraceableError(f"it reads an array of objects or of over {MAX_ARRAY_BYTES:,} bytes. Use a tensor")
