"""Gradient steps that can be traced, on the state of the policy's own torch optimiser.

The learning rate and the step count reach a graph as tensors, so that one compiled update serves a whole study.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from sb3_lab.common.utils.torch_private import GLOBAL_OPTIMIZER_HOOKS, get_optimizer_hooks
from sb3_lab.engine.batch import make_scalar
from sb3_lab.engine.compiler.aliases import make_alias
from sb3_lab.engine.flat import FlatParameters, is_in_shared_memory
from sb3_lab.engine.guards.guard import Guard
from sb3_lab.engine.guards.user_code import is_overridden

# The moments of a dead unit decay to subnormal numbers, on which CPU arithmetic is slow.
_FLUSH_INTERVAL, _FLUSH_THRESHOLD = 200, 1e-24
_NORM_EPSILON = torch.tensor(1e-6)  # torch's own; it would make a tensor of a float at each call
_UNFUSED_OPTIONS = ("amsgrad", "maximize", "momentum", "centered", "fused", "capturable", "differentiable")


class _Segment:
    """The trained parameters of one group that have taken equally many steps, as one vector."""

    moment_names: tuple[str, ...]

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], parameters: Sequence[nn.Parameter]) -> None:
        self.group, self.flat = group, FlatParameters(parameters)
        self.gradient = torch.zeros_like(self.flat.vector)
        self.moments = [torch.zeros_like(self.flat.vector) for _ in self.moment_names]
        self.counts = np.zeros(len(parameters))
        self._rate, self._rate_tensor = make_scalar()
        self._epsilon, self._epsilon_tensor = make_scalar(group["eps"])
        self._decay = make_scalar(group["weight_decay"])[1] if group["weight_decay"] else None
        self._share_state(optimizer)

    def _share_state(self, optimizer: Optimizer) -> None:
        """Make the optimiser's state alias the flat moments, so that its ``state_dict`` is always current."""
        views = {name: self.flat.split(moment) for name, moment in zip(self.moment_names, self.moments, strict=True)}
        views["step"] = [*map(make_alias, torch.from_numpy(self.counts).unbind())]
        for name, tensors in views.items():
            for parameter, view in zip(self.flat.parameters, tensors, strict=True):
                state = optimizer.state[parameter]
                state[name] = view.copy_(state[name]) if name in state else view

    def advance(self) -> None:
        self.counts.fill(count := self.counts.item(0) + 1)
        self._set_scalars(count)
        if count % _FLUSH_INTERVAL == 0:
            for moment in self.moments:
                moment.masked_fill_(moment.abs() < _FLUSH_THRESHOLD, 0.0)

    def _set_scalars(self, count: float) -> None:
        self._rate[()] = self.group["lr"]

    def step(self) -> None:
        gradient = self.gradient if self._decay is None else self._apply_weight_decay(self._decay)
        direction, mean_square = self._update_moments(gradient)
        root = mean_square.sqrt().add_(self._epsilon_tensor)
        self.flat.vector.addcdiv_(direction * self._rate_tensor, root, value=-1)

    def _apply_weight_decay(self, decay: Tensor) -> Tensor:
        return self.gradient + self.flat.vector * decay

    def _update_moments(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class _RMSpropSegment(_Segment):
    moment_names = ("square_avg",)

    def _update_moments(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        alpha = self.group["alpha"]
        return gradient, self.moments[0].mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)


class _AdamSegment(_Segment):
    moment_names = ("exp_avg", "exp_avg_sq")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._decay_factor, self._decay_factor_tensor = make_scalar(1.0)

    def _set_scalars(self, count: float) -> None:
        # Both bias corrections fold into the learning rate and epsilon (Kingma and Ba 2015, section 2).
        group = self.group
        beta1, beta2 = group["betas"]
        root = math.sqrt(1 - beta2**count)
        self._rate[()] = group["lr"] * root / (1 - beta1**count)
        self._epsilon[()] = group["eps"] * root
        self._decay_factor[()] = 1 - group["lr"] * group["weight_decay"]

    def _apply_weight_decay(self, decay: Tensor) -> Tensor:
        if not self.group["decoupled_weight_decay"]:
            return super()._apply_weight_decay(decay)
        self.flat.vector.mul_(self._decay_factor_tensor)
        return self.gradient

    def _update_moments(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (mean, mean_square), (beta1, beta2) = self.moments, self.group["betas"]
        mean_square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        return mean.lerp_(gradient, 1 - beta1), mean_square


_SEGMENTS: dict[type, type[_Segment]] = {Adam: _AdamSegment, AdamW: _AdamSegment, RMSprop: _RMSpropSegment}


def get_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def find_optimizer_obstacles(optimizer: Optimizer) -> Iterator[str]:
    name = type(optimizer).__name__
    if type(optimizer) not in _SEGMENTS:
        yield f"only Adam, AdamW and RMSprop are compiled, and the optimiser is {name}"
    elif is_overridden(optimizer, "step", "zero_grad") or any(
        (*get_optimizer_hooks(optimizer), *GLOBAL_OPTIMIZER_HOOKS)
    ):
        yield f"the step of {name} has been wrapped or hooked"
    yield from (
        f"{name} has {key} set" for group in optimizer.param_groups for key in _UNFUSED_OPTIONS if group.get(key)
    )
    if any(parameter.dtype != torch.float32 for parameter in get_parameters(optimizer)):
        yield "some parameters are not float32"


class FusedOptimizer:
    """Takes the steps of ``optimizer`` in a few operations. Parameters in ``excluded`` are trained by another one."""

    def __init__(self, optimizer: Optimizer, excluded: Collection[Tensor]) -> None:
        self._optimizer, self._excluded = optimizer, excluded
        self.segments = [
            _SEGMENTS[type(optimizer)](optimizer, group, parameters)
            for group in optimizer.param_groups
            for parameters in self._partition(group)
        ]
        self._parameters = [parameter for segment in self.segments for parameter in segment.flat.parameters]
        self._unused: list[nn.Parameter] = []
        self._gradients = [view for segment in self.segments for view in segment.flat.split(segment.gradient)]
        for parameter in get_parameters(optimizer):
            if not parameter.requires_grad:
                parameter.grad = None  # as the next `zero_grad` would leave it

    def _partition(self, group: dict[str, Any]) -> list[list[nn.Parameter]]:
        """Split by step count: Adam's bias correction depends on it, and a temporarily frozen layer has a lower one."""
        segments: dict[tuple[float, int], list[nn.Parameter]] = {}
        for parameter in group["params"]:
            if parameter.requires_grad and parameter not in self._excluded:
                count = float(self._optimizer.state.get(parameter, {}).get("step", 0))
                segments.setdefault((count, id(parameter) * is_in_shared_memory(parameter)), []).append(parameter)
        return list(segments.values())

    def register(self, guard: Guard) -> None:
        optimizer = self._optimizer
        guard.watch_sizes(*get_optimizer_hooks(optimizer), *GLOBAL_OPTIMIZER_HOOKS)
        guard.watch_items(vars(optimizer), optimizer.param_groups, optimizer.state, *optimizer.state.values())
        for group in optimizer.param_groups:
            guard.watch_items(group, ignored_keys=["lr"])
            guard.watch_items(group["params"])
        guard.watch_tensors(get_parameters(optimizer))
        # One parameter per segment suffices: sending a `state_dict` to a process moves all of its tensors.
        for segment in self.segments:
            guard.watch_tensors(optimizer.state[segment.flat.parameters[0]].values())
        # A user's own `optimizer.step()` moves only the parameters that have a gradient.
        guard.watch_results(lambda: [len(set(segment.counts.tolist())) for segment in self.segments])

    def publish_gradients(self) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def advance(self) -> None:
        """The part of the next step that is done in Python, outside the traced update."""
        for segment in self.segments:
            segment.advance()

    def compute_gradients(self, loss: Tensor) -> None:
        if not self._parameters:
            return
        results = list(
            zip(self._parameters, torch.autograd.grad(loss, self._parameters, allow_unused=True), strict=True)
        )
        self._unused = [parameter for parameter, gradient in results if gradient is None]
        gradients = [
            (torch.zeros_like(parameter) if gradient is None else gradient).flatten() for parameter, gradient in results
        ]
        for segment in self.segments:
            count = len(segment.counts)
            torch.cat(gradients[:count], out=segment.gradient)
            del gradients[:count]

    def apply_gradients(self, max_norm: float | Tensor | None) -> None:
        # torch does not update a parameter without a gradient, regardless of weight decay and momentum.
        backups = [parameter.detach().clone() for parameter in self._unused]
        if max_norm is not None and self.segments:
            self._clip_gradients(max_norm)
        for segment in self.segments:
            segment.step()
        for parameter, backup in zip(self._unused, backups, strict=True):
            parameter.detach().copy_(backup)

    def _clip_gradients(self, max_norm: float | Tensor) -> None:
        norms = [torch.linalg.vector_norm(segment.gradient) for segment in self.segments]
        norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
        scale = torch.div(max_norm, norm.add_(_NORM_EPSILON)).clamp_(max=1.0)
        for segment in self.segments:
            segment.gradient.mul_(scale)
