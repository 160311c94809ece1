"""Runs a compiled graph on given memory, and follows that memory when it moves."""

import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from sb3_lab.engine.compiler.threads import POOL
from sb3_lab.engine.compiler.torch_dispatch import RANDOM_FILLS, call_with_generator, get_storage_header
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.views import Storage, View, collect_views, map_leaves

STALE = -1
"""The status of a segment that did not run, because its address table is out of date."""


class NativeSegment(NamedTuple):
    """Consecutive steps in machine code. ``function(table, is_current, pool)`` takes the addresses of ``views``.

    It returns 0, `STALE`, or the number of the check that failed, counted from 1.
    """

    function: Callable[[Any, bool, ctypes.c_void_p], int]
    views: list[View]


class Runtime:
    """``memories`` holds each external storage. Temporaries are at their ``offsets`` in ``arena``.

    With a ``generator``, random operators draw from it instead of torch's global one.
    """

    def __init__(
        self,
        segments: Sequence[NativeSegment | Call],
        messages: Sequence[str],
        arena: UntypedStorage,
        offsets: Mapping[Storage, int],
        memories: Mapping[Storage, UntypedStorage],
        generator: torch.Generator | None = None,
    ) -> None:
        self._messages, self._arena, self._offsets = messages, arena, offsets
        self._memories, self._generator = memories, generator
        self._tables: list[tuple[ctypes.Array[ctypes.c_void_p], list[View]]] = []
        self._headers = {storage: get_storage_header(memory) for storage, memory in memories.items()}
        self._guard_states: list[tuple[bytearray, list[Storage]]] = []
        self._fills: list[tuple[Callable[[], object], ctypes.Array[ctypes.c_char]]] = []
        self._noise: deque[bytes] = deque()
        self._segments = [
            self._bind_torch_call(segment) if isinstance(segment, Call) else self._bind_native(segment)
            for segment in segments
        ]
        self._update_tables()

    def run(self) -> None:
        for segment in self._segments:
            while status := segment():
                if status != STALE:
                    raise RuntimeError(self._messages[status - 1])
                self._update_tables()

    def prefetch_noise(self, run_count: int) -> None:
        """Draw the random fills of the next ``run_count`` runs, in their order, and discard any drawn earlier.

        A call into torch costs several times less in a loop of its own, where its code stays in the CPU's caches.
        """
        self._noise.clear()
        for fill, memory in self._fills * run_count:
            fill()
            self._noise.append(memory.raw)

    def _create_guard(self, views: list[View]) -> Iterator[bool]:
        """Each item tells whether the external storages of ``views`` still have their bound addresses and sizes.

        It consists of C iterators alone, so no other thread runs between it and the machine code, which holds the GIL.
        The feeder thread of a multiprocessing queue can move a storage at any other time.
        """
        storages = [storage for storage in dict.fromkeys(view.storage for view in views) if storage in self._memories]
        bound_state = bytearray()
        self._guard_states.append((bound_state, storages))
        return map(bound_state.__eq__, map(b"".join, itertools.repeat([self._headers[s] for s in storages])))

    def _update_tables(self) -> None:
        for memory in self._memories.values():
            memory.data_ptr()  # gives a copy-on-write storage its own memory
        states = {storage: memoryview(header.tobytes()).cast("P") for storage, header in self._headers.items()}
        addresses = {storage: self._arena.data_ptr() + offset for storage, offset in self._offsets.items()}
        for storage, (address, *_, size) in states.items():
            if size < storage.nbytes:
                raise RuntimeError(
                    f"A storage of a compiled graph was resized: {size} bytes, expected {storage.nbytes}"
                )
            addresses[storage] = address
        for table, views in self._tables:
            table[:] = [addresses[view.storage] + view.start for view in views]
        for bound_state, storages in self._guard_states:
            bound_state[:] = b"".join(states[storage] for storage in storages)

    def _bind_native(self, segment: NativeSegment) -> Callable[[], int]:
        table = (ctypes.c_void_p * len(segment.views))()
        self._tables.append((table, segment.views))
        guard, pool = self._create_guard(segment.views), ctypes.c_void_p(POOL.address)
        return map(segment.function, itertools.repeat(table), guard, itertools.repeat(pool)).__next__

    def _get_tensor(self, view: View) -> Tensor:
        if view.storage in self._memories:
            return view.make_tensor(self._memories[view.storage])
        return view.make_tensor(self._arena, self._offsets[view.storage])

    def _bind_torch_call(self, call: Call) -> Callable[[], int]:
        args, kwargs = map_leaves(View, self._get_tensor, (call.args, call.kwargs))
        function = functools.partial(call.operator, *args, **kwargs)
        if self._generator and call.operator in RANDOM_FILLS:
            function = functools.partial(function, generator=self._generator)
        elif self._generator:
            function = functools.partial(call_with_generator, call.operator, args, kwargs, self._generator)
        inputs = {view.storage for view in collect_views((call.args, call.kwargs))}
        outputs = collect_views(call.results)
        targets = [(index, self._get_tensor(view)) for index, view in enumerate(outputs) if view.storage not in inputs]
        # Tensors follow their storage when it moves, but would run past its end if it shrank.
        is_guarded = any(storage in self._memories for storage in inputs)
        if call.operator in RANDOM_FILLS and not is_guarded and args[0].nbytes == outputs[0].storage.nbytes:
            return self._bind_random_fill(function, args[0])
        guard = self._create_guard(collect_views((call.args, call.kwargs))) if is_guarded else itertools.repeat(True)

        def run() -> int:
            if not next(guard):
                return STALE
            results = function()
            if targets:
                tensors = (results,) if isinstance(results, Tensor) else collect_tensors(results)
                for index, target in targets:
                    target.copy_(tensors[index])
            return 0

        return run

    def _bind_random_fill(self, fill: Callable[[], object], target: Tensor) -> Callable[[], int]:
        memory, noise = (ctypes.c_char * target.nbytes).from_address(target.data_ptr()), self._noise
        self._fills.append((fill, memory))

        def run() -> int:
            if noise:
                memory.raw = noise.popleft()
            else:
                fill()
            return 0

        return run


def collect_tensors(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_leaves(Tensor, tensors.append, value)
    return tensors
