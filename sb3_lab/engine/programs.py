"""An algorithm's update and inference programs, as built for one state of the model.

They are *fused* where all the code in them is known: flat optimisers, faster kernels, and graphs that can be compiled.
Otherwise they do what SB3 does, through torch's own calls, and depend on almost nothing that a user could change.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from sb3_lab.engine.compiler.fast_matmuls import (
    MIN_BFLOAT16_PRODUCTS,
    MIN_ONEDNN_PRODUCTS,
    FastMatmuls,
    has_fast_bfloat16,
    has_onednn,
)
from sb3_lab.engine.guards import model_guard
from sb3_lab.engine.inference import InferenceProgram
from sb3_lab.engine.interface import Algorithm
from sb3_lab.engine.program import Context, Program
from sb3_lab.engine.updater import TrainedState, Updater
from sb3_lab.errors import UserError

MAX_BATCH_SIZES = 4  # an epoch's last minibatch may be smaller than the others


def has_large_layer(modules: list[nn.Module], row_count: int, multiplication_count: int) -> bool:
    """Whether some layer takes that many multiplications for ``row_count`` inputs, or an unknown number."""
    return any(
        isinstance(module, nn.Conv2d)
        or getattr(module, "works_outside_torch", False)
        or (
            isinstance(module, nn.Linear)
            and row_count * int(module.in_features) * int(module.out_features) >= multiplication_count
        )
        for module in modules
    )


class Programs:
    """``compiler`` compiles each program at its first use, and is ``None`` if they stay eager."""

    def __init__(self, model: Algorithm, is_fused: bool, compiler: Callable[[Programs, Program], None] | None) -> None:
        self._model, self.is_fused = model, is_fused
        self._compiler = compiler and functools.partial(compiler, self)
        self.modules = model_guard.get_modules(model)
        self._module_attributes = [vars(module) for module in self.modules]
        self._depends_on_mode = not is_fused or any(map(model_guard.depends_on_mode, self.modules))
        self.state = TrainedState(model.get_update_steps(), model.get_target_networks(), is_fused)
        self.updaters: dict[int, Updater] = {}
        copy_to = None if is_fused and model.device.type == "cpu" else model.device
        self.inference = {
            name: InferenceProgram(spec, copy_to, self._get_program_factory(model.n_envs))
            for name, spec in model.get_inference_specs().items()
        }
        self.renew_guard()

    def add_updater(self, batch_size: int) -> Updater:
        model = self._model
        make_program = self._get_program_factory(batch_size, *[self._use_training_mode] * self._depends_on_mode)
        updater = Updater(
            model.get_update_steps(), self.state, model.make_batch(batch_size), model.device, make_program
        )
        self.updaters[batch_size] = updater
        return updater

    def get_programs(self) -> list[Program]:
        updates = [stage.program for updater in self.updaters.values() for stage in updater.stages]
        return [*updates, *(inference.program for inference in self.inference.values())]

    def is_in_training_mode(self) -> bool:
        return any(map(dict.get, self._module_attributes, itertools.repeat("training")))

    def renew_guard(self) -> None:
        """``is_valid()`` is then the check that the programs still fit the model. Acting, at each step, needs less."""
        model, modules = self._model, self.modules
        optimizers = self.state.optimizers.values() if self.is_fused else None
        inference_programs = [inference.program for inference in self.inference.values()]
        self.is_valid = model_guard.make_training_guard(model, modules, optimizers, self.get_programs()).is_valid
        inference_guard = model_guard.make_inference_guard(model, modules, self.is_fused, inference_programs)
        self.is_valid_for_inference = inference_guard.is_valid

    def _get_program_factory(self, row_count: int, *contexts: Context) -> Callable[[Callable[[], None]], Program]:
        return functools.partial(
            Program, contexts=[*contexts, *self._select_kernels(row_count)], compiler=self._compiler
        )

    def _select_kernels(self, row_count: int) -> list[Context]:
        bfloat16, is_on_cpu = self._model.bfloat16, self._model.device.type == "cpu"
        if bfloat16 is True and not (has_fast_bfloat16() and is_on_cpu):
            raise UserError("bfloat16=True needs a CPU with AVX512-BF16 or AMX. Use 'auto', which falls back.")
        is_allowed = (self.is_fused or bfloat16 is True) and is_on_cpu and has_onednn()
        is_large = is_allowed and has_large_layer(self.modules, row_count, MIN_ONEDNN_PRODUCTS)
        may_round = is_allowed and bfloat16 and (self._compiler or bfloat16 is True or is_large)
        if may_round and has_fast_bfloat16() and has_large_layer(self.modules, row_count, MIN_BFLOAT16_PRODUCTS):
            return [functools.partial(FastMatmuls, torch.bfloat16)]
        return [functools.partial(FastMatmuls, torch.float32)] if is_large else []

    @contextlib.contextmanager
    def _use_training_mode(self) -> Iterator[None]:
        self._model.policy.set_training_mode(True)
        try:
            yield
        finally:
            self._model.policy.set_training_mode(False)
