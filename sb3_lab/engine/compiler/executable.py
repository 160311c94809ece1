"""Compiles a trace into segments of machine code, with the fallbacks to torch between them."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable

import torch

from sb3_lab.engine.compiler.dump import format_schedule
from sb3_lab.engine.compiler.forks import find_forks
from sb3_lab.engine.compiler.indexing_code import emit_indexed_copy
from sb3_lab.engine.compiler.llvm_ir import Function, Module
from sb3_lab.engine.compiler.loop_code import emit_loop
from sb3_lab.engine.compiler.lowering import lower_calls
from sb3_lab.engine.compiler.machine_code import Library, get_host_vectors
from sb3_lab.engine.compiler.matmul_code import count_multiplications, emit_matmul, emit_pack, get_panel_size
from sb3_lab.engine.compiler.rewrites import merge_product_sums, pack_shared_matrices
from sb3_lab.engine.compiler.runtime import STALE, NativeSegment, Runtime
from sb3_lab.engine.compiler.scheduling import plan_memory, schedule_steps
from sb3_lab.engine.compiler.steps import Check, IndexedCopy, Loop, Matmul, Pack, Step, TorchCall
from sb3_lab.engine.compiler.thread_code import MAX_THREADS, emit_fork_join
from sb3_lab.engine.compiler.threads import ThreadSelector
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.verification import verify_graph
from sb3_lab.engine.compiler.views import Storage, View

# A smaller graph ends before a sleeping thread has woken.
MIN_THREADED_MULTIPLICATIONS = 6_000_000


class Executable:
    """``run()`` does what the traced function did, on the storages that it used.

    The constructor raises `VerificationError` if the machine code disagrees with eager torch.
    """

    @torch.inference_mode(False)
    def __init__(self, calls: list[Call]) -> None:
        steps = pack_shared_matrices(schedule_steps(lower_calls(merge_product_sums(calls))))
        products = [step for step in steps if isinstance(step, Matmul)]
        self.allows_threads = sum(map(count_multiplications, products)) >= MIN_THREADED_MULTIPLICATIONS
        self.steps, self.forks = find_forks(steps) if self.allows_threads else (steps, [])
        self._offsets, temporaries_size = plan_memory(self.steps, self.forks)
        panel_size = max(map(get_panel_size, products), default=0) * (MAX_THREADS if self.allows_threads else 1)
        self._panel = View.new((panel_size,), torch.uint8)
        self._offsets[self._panel.storage] = temporaries_size
        self._arena = torch.zeros(temporaries_size + panel_size, dtype=torch.uint8, device="cpu").untyped_storage()
        if os.environ.get("SB3_LAB_DEBUG") == "1":
            print(self.format_schedule(), file=sys.stderr)
        self._messages: list[str] = []
        create_runtime = functools.partial(
            Runtime, self._compile_segments(), self._messages, self._arena, self._offsets
        )
        verify_graph(calls, lambda memories, generator: create_runtime(memories, generator).run())
        storages = (view.storage for step in self.steps for view in step.reads + step.writes)
        self._runtime = create_runtime({storage: storage.memory for storage in storages if storage.memory is not None})
        self.prefetch_noise = self._runtime.prefetch_noise
        self.run = ThreadSelector(self._runtime.run).run if self.allows_threads else self._runtime.run

    def format_schedule(self) -> str:
        """One line for each step, then the fallbacks to torch with their reasons."""
        return format_schedule(self.steps, self.forks, self._arena.nbytes())

    def _compile_segments(self) -> list[NativeSegment | Call]:
        module = Module(get_host_vectors(), self.allows_threads)
        if self.allows_threads:
            module.declarations[emit_fork_join()] = None
        segments: list[tuple[str, list[View]] | Call] = []
        groups = itertools.groupby(range(len(self.steps)), lambda index: isinstance(self.steps[index], TorchCall))
        for is_fallback, indices in groups:
            if is_fallback:
                segments += [step.call for index in indices if isinstance(step := self.steps[index], TorchCall)]
            else:
                segments.append(self._emit_segment(module, indices))
        library = Library(str(module))
        return [
            segment if isinstance(segment, Call) else NativeSegment(library.get_function(segment[0]), segment[1])
            for segment in segments
        ]

    def _emit_segment(self, module: Module, indices: Iterable[int]) -> tuple[str, list[View]]:
        """The name of a `NativeSegment` function, and the views of its address table. The code holds no address."""
        function, table_views = Function(module, returns_status=True), list[View]()
        table, is_current, pool = map(function.add_parameter, ("ptr", "i32", "ptr"))
        function.return_if(function.emit(f"icmp eq i32 {is_current}, 0"), STALE)
        threads = f"ptr {pool}", f"i64 {function.emit(f'load i64, ptr {pool}')}"
        forks = {index: fork for fork in self.forks for index in (*fork.first, *fork.second)}
        for index in indices:
            if isinstance(step := self.steps[index], Check):
                self._messages.append(step.message)
                flag = function.emit(f"load ptr, {_add_entries(function, table_views, [step.has_failed])}")
                byte = function.emit(f"load i8, ptr {flag}")
                function.return_if(function.emit(f"icmp ne i8 {byte}, 0"), len(self._messages))
            elif index not in forks:
                _emit_calls(function, self._emit_kernels(module, step, self._panel), table_views, threads)
            elif index == forks[index].first.start:
                # A branch has at most half of the threads, so each gets half of the panels.
                panels = self._panel, self._panel.narrow(0, self._panel.size // 2, self._panel.size // 2)
                names = [
                    self._emit_branch(module, *pair, table_views) for pair in zip(forks[index], panels, strict=True)
                ]
                function.call("run_branches", *threads, *(f"ptr @{name}" for name in names), f"ptr {table}")
        return module.define(function), table_views

    def _emit_branch(self, module: Module, indices: range, panel: View, table_views: list[View]) -> str:
        function = Function(module)
        _, _, thread_count, pool = map(function.add_parameter, ("ptr", "i64", "i64", "ptr"))
        kernels = [kernel for index in indices for kernel in self._emit_kernels(module, self.steps[index], panel)]
        _emit_calls(function, kernels, table_views, (f"ptr {pool}", f"i64 {thread_count}"))
        return module.define(function)

    def _emit_kernels(self, module: Module, step: Step, panel: View) -> list[tuple[str, list[View]]]:
        match step:
            case Loop():
                return emit_loop(module, step, self._is_in_memory)
            case Matmul():
                return [(emit_matmul(module, step), [*step.writes, *step.reads, panel])]
            case Pack():
                return [(emit_pack(module, step), [step.target, step.source])]
            case IndexedCopy():
                return [(emit_indexed_copy(module, step), [step.target, step.source, step.indices])]
        raise TypeError(f"{type(step).__name__} has no kernel")

    def _is_in_memory(self, storage: Storage) -> bool:
        return storage.memory is not None or storage in self._offsets


def _add_entries(function: Function, table_views: list[View], views: list[View]) -> str:
    """Append ``views`` to the table, which is the first parameter. Return the first new entry as an argument."""
    table_views += views
    return f"ptr {function.emit_address('ptr', '%p0', (len(table_views) - len(views), 1))}"


def _emit_calls(
    function: Function, kernels: list[tuple[str, list[View]]], table_views: list[View], threads: tuple[str, str]
) -> None:
    for name, views in kernels:
        entries = _add_entries(function, table_views, views)
        if max_count := function.module.max_part_counts.get(name):
            function.call("run_parts", *threads, f"ptr @{name}", entries, f"i64 {max_count}")
        else:
            function.call(name, entries)
