"""Recording a `DeterministicPolicy` with ``torch.export``."""

import inspect
import keyword
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from sb3_lab.errors import UserError
from sb3_lab.masks import join_factors
from sb3_lab.runs.exporters.graph import DeterministicPolicy, get_graph_inputs
from sb3_lab.runs.exporters.observations import Examples


def capture_graph(agent: Any, examples: Examples) -> ExportedProgram:
    """The graph for batches of any size, without the weights that only learning needs."""
    inputs = get_graph_inputs(examples.rows([0, -1]))
    module, tensors = DeterministicPolicy(agent, examples), tuple(map(torch.from_numpy, inputs.values()))
    module.forward = _name_arguments(module.forward, list(inputs))  # type: ignore[method-assign]
    shapes = tuple({0: torch.export.Dim.DYNAMIC} for _ in tensors)
    try:
        with torch.no_grad(), _disable_distribution_checks(), _patch_len(module):
            _drop_unused_weights(module, torch.export.export(module, tensors, dynamic_shapes=shapes))
            program = torch.export.export(module, tensors, dynamic_shapes=shapes)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:200]}"
        raise UserError(
            f"{type(agent.policy).__name__} cannot be exported, since torch cannot record it as one graph ({cause}). "
            "It must compute with torch alone, and take no branch that depends on an observation."
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # paths of this machine
    return program


def _name_arguments(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """Torch names a graph's inputs after the arguments."""

    def named(*inputs: Tensor) -> Any:
        return function(*inputs)

    usable = all(name.isidentifier() and not keyword.iskeyword(name) and name != "self" for name in names)
    names = names if usable else [f"input_{number}" for number in range(len(names))]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])  # type: ignore[attr-defined]
    return named


def _drop_unused_weights(module: nn.Module, program: ExportedProgram) -> None:
    names = program.graph_signature.inputs_to_parameters
    used = {
        id(module.get_parameter(names[node.name])) for node in program.graph.nodes if node.name in names and node.users
    }
    for weight in module.parameters():
        weight.data = weight.data.clone() if id(weight) in used else torch.zeros(1)  # a view would bring its whole base


@contextmanager
def _disable_distribution_checks() -> Iterator[None]:
    """Their checks branch on values."""
    before = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


@contextmanager
def _patch_len(module: nn.Module) -> Iterator[None]:
    """``len(batch)`` must give a plain number, which would fix the batch's size. So the networks' code gets another."""
    classes = {cls for part in module.modules() for cls in type(part).__mro__}
    methods = [member for cls in classes for member in vars(cls).values() if inspect.isfunction(member)]
    scopes = {id(scope): scope for scope in (join_factors.__globals__, *(member.__globals__ for member in methods))}
    shadowed = [
        scope for scope in scopes.values() if "len" not in scope and not scope.get("__name__", "").startswith("torch.")
    ]
    for scope in shadowed:
        scope["len"] = _get_symbolic_length
    try:
        yield
    finally:
        for scope in shadowed:
            del scope["len"]


def _get_symbolic_length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) else value.__len__()
