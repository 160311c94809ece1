"""Every use of torch's private API outside the compiler, so that a new torch release can break few files."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Torch changes these in place, so they can be held.
GLOBAL_HOOKS: tuple[dict[int, Any], ...] = (
    modules._global_forward_hooks,
    modules._global_forward_pre_hooks,
    modules._global_backward_hooks,
    modules._global_backward_pre_hooks,
)
GLOBAL_OPTIMIZER_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
get_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
get_module_hooks = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
get_module_members = operator.attrgetter("_parameters", "_buffers", "_modules")
# A module's own tables, which are several times quicker to read than its attributes.
get_parameter_table, get_buffer_table, get_submodules = map(
    operator.attrgetter, ("_parameters", "_buffers", "_modules")
)
get_optimizer_hooks = operator.attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_LEAN_ACTIVATIONS: dict[Any, Any] = {nn.ReLU: Tensor.relu, nn.Tanh: Tensor.tanh}


def has_default_context() -> bool:
    """Whether this thread has no autocast, default dtype or torch mode that changes what an operator computes."""
    has_modes = torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    return not (has_modes or torch._C._is_any_autocast_enabled()) and torch.get_default_dtype() is torch.float32


def is_bare(module: nn.Module) -> bool:
    """Whether calling ``module`` does nothing but run its class's ``forward``."""
    own = module.__dict__
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not (hooked or "forward" in own)


def get_device(layer: Any) -> torch.device:
    """Several times quicker than ``layer.weight.device``."""
    weight = layer._parameters.get("weight")
    return (layer.weight if weight is None else weight).device


def call_without_overhead(stack: Any, inputs: Tensor) -> Tensor:
    """``stack(inputs)``, applying plain layers directly: calling a small module costs more than its maths."""
    if any(GLOBAL_HOOKS):
        return stack(inputs)
    layer: Any
    for layer in stack._modules.values() if type(stack) is nn.Sequential and is_bare(stack) else (stack,):
        kind = type(layer) if is_bare(layer) else None
        if kind is nn.Linear and len(parameters := layer._parameters) == 2:
            inputs = nn.functional.linear(inputs, parameters["weight"], parameters["bias"])
        else:
            inputs = _LEAN_ACTIVATIONS.get(kind, layer)(inputs)
    return inputs
