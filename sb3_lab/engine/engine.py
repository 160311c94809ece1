"""Keeping an algorithm's programs in step with the model, and compiling them where that is safe and pays."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from sb3_lab.common.utils.cores import get_thread_budget
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.threads import POOL
from sb3_lab.engine.compiler.tracing import UntraceableError
from sb3_lab.engine.guards import model_guard, user_code
from sb3_lab.engine.guards.model_reads import ModelReads
from sb3_lab.engine.interface import Algorithm
from sb3_lab.engine.predictor import Predictor
from sb3_lab.engine.program import Program
from sb3_lab.engine.programs import MAX_BATCH_SIZES, Programs, has_large_layer
from sb3_lab.engine.updater import Updater
from sb3_lab.errors import UserError

# A first build takes some 0.3 s. It saves at least 0.3 ms an update, and a tenth of that a step.
MIN_UPDATES_TO_COMPILE = 1_000
MIN_MIXED_UPDATES = 200  # between calls of numba kernels, eager torch runs with cold caches, and the saving is larger
# Each change that needs a new graph costs a build, so a model that keeps changing is better off eager.
FREE_REBUILDS, UPDATES_PER_REBUILD = 4, 5_000
# Below this many multiplications in its largest layer, an update is no faster on several of torch's threads.
MIN_MULTIPLICATIONS_FOR_THREADS = 4_000_000


class Engine:
    """Checks the programs against the model before each use, except in a ``learn`` that runs no user code."""

    def __init__(self) -> None:
        self.programs: Programs | None = None
        self.predictor = Predictor(self._try_build)
        self._is_in_learn = self._skips_guards = self._wants_compiling = self._has_failed = False
        self._has_read_only_callback = False
        self._cached_results: dict[object, bool] = {}  # kept only while guards are skipped
        self._total_timesteps: float = 0
        self._rebuild_count = self._first_build_update = 0
        self._reported_reasons: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Engine, ()  # a copied model has other tensors than those that the programs hold

    def get_updater(self, model: Algorithm, batch_size: int) -> Updater:
        programs = self._get_programs(model)
        if batch_size not in programs.updaters and len(programs.updaters) == MAX_BATCH_SIZES:
            programs = self._rebuild(model)
        return programs.updaters.get(batch_size) or programs.add_updater(batch_size)

    def infer(self, model: Algorithm, name: str, *inputs: Any) -> Any:
        """Call one of the model's inference functions in evaluation mode, with arrays for tensors."""
        return self._get_inference_programs(model).inference[name](*inputs)

    def prefetch_noise(self, model: Algorithm, name: str, call_count: int) -> None:
        """Draw now the random numbers that the next ``call_count`` calls of an inference function would."""
        program = self._get_inference_programs(model).inference[name].program
        program.prepare()
        program.prefetch_noise(call_count)

    def _get_inference_programs(self, model: Algorithm) -> Programs:
        programs = self.programs
        if not (self._skips_guards and programs):
            model.apply_settings()
            programs = programs if programs and programs.is_valid_for_inference() else self._rebuild(model)
            if programs.is_in_training_mode():
                model.policy.set_training_mode(False)
        return programs

    def update_target(self, model: Algorithm, target: nn.Module, tau: float) -> None:
        self._get_programs(model).state.update_target(target, tau)

    def is_overridden(self, instance: object, *methods: str) -> bool:
        """Whether user code replaces one of ``methods`` of the model or of a part of it."""
        if not self._skips_guards:
            return user_code.is_overridden(instance, *methods)
        if (result := self._cached_results.get(key := (id(instance), methods))) is None:
            result = self._cached_results[key] = user_code.is_overridden(instance, *methods)
        return result

    def call_cached(self, predicate: Callable[[], bool]) -> bool:
        """Call a method whose result only user code can change: once in a ``learn`` that runs none."""
        if not self._skips_guards:
            return predicate()
        if (result := self._cached_results.get(predicate)) is None:
            result = self._cached_results[predicate] = predicate()
        return result

    def is_observed(self) -> bool:
        """Whether a user's callback may read the local variables of the collection loop."""
        return not (self._is_in_learn and self._has_read_only_callback)

    def use_evaluation_mode(self, model: Algorithm) -> None:
        programs = self.programs
        if not self._skips_guards and (programs is None or not programs.is_fused or programs.is_in_training_mode()):
            model.policy.set_training_mode(False)

    def publish_gradients(self) -> None:
        if self.programs is not None and not self._skips_guards:
            self.programs.state.publish_gradients()

    @contextlib.contextmanager
    def enter_learn(self, model: Algorithm) -> Iterator[None]:
        thread_count = torch.get_num_threads()
        is_large = has_large_layer(model_guard.get_modules(model), model.batch_size, MIN_MULTIPLICATIONS_FOR_THREADS)
        torch.set_num_threads(thread_count if is_large else 1)
        self._is_in_learn, budget = True, get_thread_budget(thread_count)
        try:
            with POOL.use_limit(lambda: budget):
                yield
        finally:
            self._is_in_learn = self._skips_guards = False
            torch.set_num_threads(thread_count)
            self.publish_gradients()

    def reserve_cores(self, get_count: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        """Inside this block, updates leave ``get_count()`` cores to other processes."""
        get_limit = POOL.get_limit
        return POOL.use_limit(lambda: get_limit() - get_count())

    def begin_training(self, model: Algorithm, total_timesteps: float, callback: BaseCallback) -> None:
        """This call of ``learn`` may be long enough to compile where the last one was not."""
        self._total_timesteps, self._skips_guards, self._cached_results = total_timesteps, False, {}
        if self.programs and not (self.programs.is_fused and self._wants_compiling == self._is_worth_compiling(model)):
            self.programs = None
        programs = self._get_programs(model)
        model.policy.set_training_mode(False)
        self._has_read_only_callback = user_code.is_read_only(callback)
        # Outside `learn`, the caller goes on with a loop of their own.
        self._skips_guards = (
            self._is_in_learn and programs.is_fused and not user_code.can_run_user_code(model, callback)
        )

    def prepare(self, model: Algorithm) -> None:
        """Compile now what would be compiled at its first use."""
        if not user_code.is_overridden(model, "train"):
            self.get_updater(model, model.batch_size)
        for program in self._get_programs(model).get_programs():
            program.prepare()

    def will_compile(self, model: Algorithm, total_timesteps: float) -> bool:
        self.programs, self._total_timesteps = None, total_timesteps
        self._wants_compiling = self._is_worth_compiling(model)
        if not (self._wants_compiling and self._allows_fusing(model) and _allows_tracing(model)):
            return False
        if not model_guard.has_custom_code(model):
            return True
        programs = Programs(model, is_fused=True, compiler=functools.partial(self._compile, model))
        programs.add_updater(model.batch_size)
        tracers = (functools.partial(self._trace, model, program) for program in programs.get_programs())
        return all(map(self._try_build, tracers))

    def _get_programs(self, model: Algorithm) -> Programs:
        if self._skips_guards and self.programs:
            return self.programs
        model.apply_settings()
        return self.programs if self.programs and self.programs.is_valid() else self._rebuild(model)

    def _rebuild(self, model: Algorithm) -> Programs:
        self.programs, self._wants_compiling = None, self._is_worth_compiling(model)
        is_fused = self._allows_fusing(model) and self._allows_rebuilding(model)
        is_compiled = is_fused and self._wants_compiling and _allows_tracing(model)
        self.programs = Programs(model, is_fused, functools.partial(self._compile, model) if is_compiled else None)
        return self.programs

    def _is_worth_compiling(self, model: Algorithm) -> bool:
        """It follows from the settings and the machine, never the cache, so a seed gives the same weights twice."""
        if not model.compile or model.device.type != "cpu":
            return False
        total_timesteps = min(self._total_timesteps, sys.maxsize)
        update_count = model.estimate_update_count(total_timesteps) + total_timesteps / model.n_envs / 10
        is_mixed = any(getattr(module, "works_outside_torch", False) for module in model_guard.get_modules(model))
        return model.compile is True or update_count >= (MIN_MIXED_UPDATES if is_mixed else MIN_UPDATES_TO_COMPILE)

    def _allows_fusing(self, model: Algorithm) -> bool:
        if (obstacle := next(model_guard.find_obstacles(model), None)) and self._wants_compiling:
            self._report_eager(obstacle)
        return not obstacle

    def _allows_rebuilding(self, model: Algorithm) -> bool:
        if not self._rebuild_count:
            self._first_build_update = model._n_updates
        if self._rebuild_count > FREE_REBUILDS + (model._n_updates - self._first_build_update) // UPDATES_PER_REBUILD:
            if self._wants_compiling:
                self._report_eager("the model keeps changing in ways that need a new graph")
            return False
        self._rebuild_count += 1
        return True

    def _compile(self, model: Algorithm, programs: Programs, program: Program) -> None:
        def build() -> None:
            if traced := self._trace(model, program):
                program.use_graph((executable := Executable(traced[0])).run, traced[1])
                program.prefetch_noise = executable.prefetch_noise

        self._try_build(build)
        programs.renew_guard()

    def _try_build[Result](self, build: Callable[[], Result]) -> Result | None:
        """Under ``compile=True`` as well: a saved run pins it, and must go on wherever it is resumed."""
        try:
            return None if self._has_failed else build()
        except UserError:
            raise
        except Exception as error:  # one of the model's own is raised again when it runs eagerly
            self._has_failed = True
            cause = " ".join(str(error).split())[:200]
            print(f"Compiling failed, so the model runs eagerly: {type(error).__name__}: {cause}", file=sys.stderr)
            return None

    def _trace(self, model: Algorithm, program: Program) -> tuple[Any, ModelReads] | None:
        try:
            return model_guard.trace_guarded(model, program.trace, model_guard.has_custom_code(model))
        except UntraceableError as error:
            _raise_if_required(model, str(error))
            self._report_eager(str(error))
            return None

    def _report_eager(self, reason: str) -> None:
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            print(f"Training runs eagerly, because {reason}.", file=sys.stderr)


def _allows_tracing(model: Algorithm) -> bool:
    """Built-in networks that cannot be traced are not reported, since nothing is to be done about them."""
    for module in model_guard.get_modules(model):
        if obstacle := getattr(module, "tracing_obstacle", None):
            _raise_if_required(model, f"{type(module).__name__} {obstacle}")
            return False
    return not model.use_sde  # its noise is an object in Python


def _raise_if_required(model: Algorithm, obstacle: str) -> None:
    """Never once training is under way, since an error would then lose work."""
    if model.compile is True and not model._n_updates:
        raise UserError(f"With compile=True, this model cannot be compiled: {obstacle}. Use 'auto' or False.")
