"""The update seam: the steps of an algorithm's update, and what runs them on a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_lab.engine.batch import Batch, copy_to_device
from sb3_lab.engine.flat import FlatTargetNetwork, TargetNetwork
from sb3_lab.engine.optimizers import FusedOptimizer, get_parameters
from sb3_lab.engine.program import Program


class UpdateStep(NamedTuple):
    """One part of an update, such as the critic's or the actor's.

    :ivar function: Called with the batch's tensors and the `Updater`. It returns a tensor for each of ``metrics``.
    :ivar optimizers: Those whose gradients it applies.
    :ivar period: It runs at every ``period``-th update of the run, or with ``per_call`` of each call of ``train``.
    :ivar condition: It runs only if this is true of the metrics of the earlier steps of the same update.
    """

    function: Callable[[Any, Updater], Sequence[Tensor]]
    optimizers: Sequence[Optimizer] = ()
    metrics: tuple[str, ...] = ()
    period: int = 1
    per_call: bool = False
    condition: Callable[[dict[str, float]], bool] | None = None


class TrainedState:
    """The optimisers and target networks, which the updaters of all batch sizes share."""

    def __init__(
        self, steps: Sequence[UpdateStep], targets: Sequence[tuple[nn.Module, nn.Module]], is_fused: bool
    ) -> None:
        self.is_fused, self.has_new_gradients = is_fused, False
        self.optimizers: dict[Optimizer, FusedOptimizer] = {}
        # A features extractor that two optimisers hold learns from the later one, the actor's, alone, as in SB3.
        for optimizer in reversed([optimizer for step in steps for optimizer in step.optimizers if is_fused]):
            excluded = {parameter for other in self.optimizers for parameter in get_parameters(other)}
            self.optimizers[optimizer] = FusedOptimizer(optimizer, excluded)
        vectors = [segment.flat for optimizer in self.optimizers.values() for segment in optimizer.segments]
        self._targets = {
            target: FlatTargetNetwork(online, target, vectors) if is_fused else TargetNetwork(online, target)
            for online, target in targets
        }

    def update_target(self, target: nn.Module, tau: float) -> None:
        """Move ``target`` towards its online network by the fraction ``tau``."""
        self._targets[target].update(tau)

    def publish_gradients(self) -> None:
        """Put the latest gradients in the parameters' ``grad``, where a callback looks for them."""
        for optimizer in self.optimizers.values() if self.has_new_gradients else ():
            optimizer.publish_gradients()
        self.has_new_gradients = False


class _Stage(NamedTuple):
    """Consecutive steps that run at the same updates, and so share a program."""

    program: Program
    optimizers: list[FusedOptimizer]
    period: int
    per_call: bool
    condition: Callable[[dict[str, float]], bool] | None
    metrics: list[str]
    values: np.ndarray  # the metrics' latest values, and their sums


class Updater:
    """Runs ``steps`` on ``batch``. Fused, its operations can be traced; otherwise they are those that SB3 would do."""

    def __init__(
        self,
        steps: Sequence[UpdateStep],
        state: TrainedState,
        batch: Batch,
        device: torch.device,
        make_program: Callable[[Callable[[], None]], Program],
    ) -> None:
        self.batch: Any = batch
        self._state, self._device, self.update_target = state, device, state.update_target
        self.stages = [self._make_stage(group, make_program) for group in _group_steps(steps)]
        self._run_counts = [0] * len(self.stages)

    def minimize(
        self, optimizer: Optimizer, loss: Tensor, max_norm: float | None = None, network: nn.Module | None = None
    ) -> None:
        """Take one step of ``optimizer`` on ``loss``, first clipping the gradient of ``network`` to ``max_norm``."""
        self.compute_gradients(optimizer, loss)
        self.apply_gradients(optimizer, max_norm, network)

    def compute_gradients(self, optimizer: Optimizer, loss: Tensor) -> None:
        if self._state.is_fused:
            self._state.optimizers[optimizer].compute_gradients(loss)
        else:
            optimizer.zero_grad()
            loss.backward()

    def apply_gradients(
        self, optimizer: Optimizer, max_norm: float | None = None, network: nn.Module | None = None
    ) -> None:
        if self._state.is_fused:
            self._state.optimizers[optimizer].apply_gradients(max_norm)
            return
        if max_norm is not None:
            nn.utils.clip_grad_norm_(get_parameters(optimizer) if network is None else network.parameters(), max_norm)
        optimizer.step()

    def begin(self) -> None:
        """Start a series of updates: reset the metrics, and read the model's floats."""
        self._run_counts, self._state.has_new_gradients = [0] * len(self.stages), True
        for stage in self.stages:
            stage.values.fill(0)
            stage.program.refresh_inputs()

    def run(self, index_in_call: int = 0, index_in_run: int = 0) -> bool:
        """Take one update on the batch's present contents. Return ``False`` if a step's condition stopped it."""
        for index, (program, optimizers, period, per_call, condition, _, _) in enumerate(self.stages):
            if period == 1 or (index_in_call if per_call else index_in_run + 1) % period == 0:
                if condition is not None and not condition(self.get_latest_metrics()):
                    return False
                for optimizer in optimizers:
                    optimizer.advance()
                program.run()
                self._run_counts[index] += 1
        return True

    def get_latest_metrics(self) -> dict[str, float]:
        return {
            name: value
            for stage in self.stages
            for name, value in zip(stage.metrics, stage.values[0].tolist(), strict=True)
        }

    def get_mean_metrics(self) -> dict[str, float]:
        """Return the mean of each metric since `begin`."""
        return {
            name: total / run_count
            for stage, run_count in zip(self.stages, self._run_counts, strict=True)
            if run_count
            for name, total in zip(stage.metrics, stage.values[1].tolist(), strict=True)
        }

    def _make_stage(self, steps: list[UpdateStep], make_program: Callable[[Callable[[], None]], Program]) -> _Stage:
        metrics, first, fused = [name for step in steps for name in step.metrics], steps[0], self._state.optimizers
        values = np.zeros((2, len(metrics)), dtype=np.float32)
        program = make_program(functools.partial(self._run_steps, steps, *torch.from_numpy(values)))
        optimizers = [fused[optimizer] for step in steps for optimizer in step.optimizers if fused]
        return _Stage(program, optimizers, first.period, first.per_call, first.condition, metrics, values)

    def _run_steps(self, steps: list[UpdateStep], latest: Tensor, sums: Tensor) -> None:
        tensors = self.batch.tensors
        if not self._state.is_fused or self._device.type != "cpu":  # user code may keep its inputs
            tensors = copy_to_device(tensors, self._device)
        if values := [value for step in steps for value in step.function(tensors, self)]:
            sums.add_(latest.copy_((torch.stack(values) if len(values) > 1 else values[0]).detach()))


def _group_steps(steps: Sequence[UpdateStep]) -> list[list[UpdateStep]]:
    groups: list[list[UpdateStep]] = []
    for step in steps:
        if groups and _get_timing(groups[-1][0]) == _get_timing(step):
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def _get_timing(step: UpdateStep) -> tuple[int, bool, object]:
    return step.period, step.per_call and step.period > 1, step.condition
