"""A record of Python state that is quick to compare with the present."""

# ruff: noqa: B912 - the lengths are equal by construction, and `strict` costs time at each step

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

from torch import Tensor

from sb3_lab.engine.guards.dict_watcher import cache_until_changed

_SCALAR_TYPES = (bool, int, float, str, bytes, type(None))
_requires_grad = operator.attrgetter("requires_grad")


class Guard:
    """Register what to watch, then call `record`. `is_valid` takes a few microseconds for a small network.

    It compares containers with their copies, which skips an identical item far more quickly than ``is`` could be
    applied to each. Only the few items for which equality is not enough, such as tensors, are compared by identity too.
    With ``uses_dict_watcher``, dicts are compared only after CPython has reported a change to one.
    """

    def __init__(self, uses_dict_watcher: bool = False) -> None:
        self._dict_guard = Guard() if uses_dict_watcher else None
        self._empty_containers: list[Collection[Any]] = []
        self._containers: list[Any] = []
        self._ignored: list[tuple[int, str]] = []  # an index into `_containers`, and a key
        self._tensors: list[Tensor] = []
        self._attribute_names: dict[int, list[str]] = {}
        self._readers: list[Callable[[], list[Any]]] = []

    def watch_items(self, *containers: Collection[Any], ignored_keys: Collection[str] = ()) -> None:
        """Watch which objects each dict, list or set holds."""
        for container in containers:
            if self._dict_guard and isinstance(container, dict):
                self._dict_guard.watch_items(container, ignored_keys=ignored_keys)
            elif container:
                self._ignored += ((len(self._containers), key) for key in ignored_keys if key in container)
                self._containers.append(container)
            else:
                self._empty_containers.append(container)

    def watch_sizes(self, *containers: Collection[Any]) -> None:
        self.watch_items(*(container for container in containers if not container))
        if filled := [container for container in containers if container]:
            self.watch_results(lambda: [*map(len, filled)])

    def watch_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Watch their addresses, strides and ``requires_grad``, but not their values."""
        self._tensors += tensors

    def watch_addresses(self, tensors: list[Tensor]) -> None:
        """Watch their addresses and the strides of the matrices, at a quarter of the cost of `watch_tensors`."""
        probes: list[Any] = [tensor.data_ptr for tensor in tensors]
        probes += [tensor.stride for tensor in tensors if tensor.ndim > 1]
        self.watch_results(lambda: [*map(operator.call, probes)])

    def watch_attributes(self, instance: Any, names: list[str]) -> None:
        """Watch them on the instance and on its class, since a bound method is a new object at each access."""
        if (watched := self._attribute_names.get(id(instance))) is None:  # one reader for each instance
            watched = self._attribute_names[id(instance)] = []
            attributes, classes, defaults = vars(instance), itertools.repeat(type(instance)), itertools.repeat(None)
            self.watch_results(lambda: [*map(attributes.get, watched), *map(getattr, classes, watched, defaults)])
        watched += [name for name in names if name not in watched]

    def watch_results(self, reader: Callable[[], list[Any]]) -> None:
        self._readers.append(reader)

    def record(self, allows_new_empty_containers: bool = True) -> Self:
        if guard := self._dict_guard:
            guard.record(allows_new_empty_containers=False)  # since a new one would not be watched
            dicts: Any = [*guard._containers, *guard._empty_containers]
            self.watch_results(cache_until_changed(lambda: [guard.is_valid()], dicts))
        self._tensors = list(dict.fromkeys(self._tensors))
        self._views, self._tensor_traits = [tensor.detach() for tensor in self._tensors], self._read_tensor_traits()
        self._copies = [*map(_copy_container, self._read_containers())]
        items = [(index, *item) for index, copy in enumerate(self._copies) for item in _get_items(copy)]
        by_identity = [
            item
            for item in items
            if not (_is_identified_by_equality(item[2], allows_new_empty_containers) or item[:2] in self._ignored)
        ]
        self._indices, self._keys, self._objects = ([item[column] for item in by_identity] for column in range(3))
        return self

    def is_valid(self) -> bool:
        if any(self._empty_containers) or (self._tensors and not self._are_tensors_unchanged()):
            return False
        containers, copies = self._read_containers(), self._copies
        for index, key in self._ignored:
            copies[index][key] = containers[index].get(key)
        try:
            items = map(operator.getitem, map(containers.__getitem__, self._indices), self._keys)
            return copies == containers and all(map(operator.is_, items, self._objects))
        except RuntimeError, ValueError:  # two arrays were compared
            return False

    def _are_tensors_unchanged(self) -> bool:
        has_same_traits = self._read_tensor_traits() == self._tensor_traits
        return has_same_traits and all(map(Tensor.is_set_to, self._tensors, self._views))

    def _read_tensor_traits(self) -> list[int]:
        """``share_memory_`` changes a storage's address but not its identity, which is all that ``is_set_to`` sees."""
        return [*map(_requires_grad, self._tensors), *map(Tensor.data_ptr, self._tensors)]

    def _read_containers(self) -> list[Any]:
        return [*self._containers, *map(operator.call, self._readers)]


def _copy_container(container: Any) -> Any:
    if isinstance(container, dict):
        return {**container}
    return set(container) if isinstance(container, set) else list(container)


def _get_items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container if type(container) is list else ())


def _is_identified_by_equality(value: Any, allows_new_empty_containers: bool) -> bool:
    """An empty container may be replaced by another, since the two differ as soon as either is filled."""
    if type(value) is tuple:
        return all(_is_identified_by_equality(item, allows_new_empty_containers) for item in value)
    is_empty = allows_new_empty_containers and isinstance(value, dict | list | set) and not value
    return is_empty or type(value) in _SCALAR_TYPES or type(value).__eq__ is object.__eq__
