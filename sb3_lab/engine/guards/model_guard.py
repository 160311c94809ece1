"""Whether a model may be fused and traced, and the guard that checks that its programs still fit it."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext

from torch import Tensor, nn

from sb3_lab.common.utils.torch_private import (
    GLOBAL_HOOKS,
    get_gradient_hooks,
    get_module_hooks,
    get_module_members,
    has_default_context,
)
from sb3_lab.engine.compiler.tracing import UntraceableError
from sb3_lab.engine.flat import is_in_shared_memory
from sb3_lab.engine.guards import user_code
from sb3_lab.engine.guards.guard import Guard
from sb3_lab.engine.guards.model_reads import ModelReads
from sb3_lab.engine.guards.python_state import PythonState
from sb3_lab.engine.interface import Algorithm
from sb3_lab.engine.optimizers import FusedOptimizer, find_optimizer_obstacles, get_parameters
from sb3_lab.engine.program import Program

_MODAL_LAYERS = ("BatchNorm", "InstanceNorm", "Dropout", "RReLU")
_ALWAYS_WATCHED = ["policy", "n_envs", "compile", "bfloat16"]
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
_get_forward = operator.attrgetter("__class__.forward")


def get_modules(model: Algorithm) -> list[nn.Module]:
    networks = [value for value in vars(model).values() if isinstance(value, nn.Module)]
    return list(dict.fromkeys(module for network in networks for module in network.modules()))


def get_tensors(modules: list[nn.Module]) -> list[Tensor]:
    tables = (table for module in modules for table in get_module_members(module)[:2])
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def depends_on_mode(module: nn.Module) -> bool:
    """Switching modes takes as long as a small update, so it is done only where it can matter."""
    class_names = [cls.__name__ for cls in type(module).__mro__]
    is_modal = any(word in name for name in class_names for word in _MODAL_LAYERS)
    if isinstance(module, nn.RNNBase):  # cuDNN has a backward pass only in training mode
        is_modal = module.dropout > 0 or not next(module.parameters()).is_cpu
    return is_modal or user_code.has_custom_code(module)


def has_custom_code(model: Algorithm) -> bool:
    is_custom_update = user_code.is_overridden(model, *model.traced_methods)
    return is_custom_update or any(map(user_code.has_custom_code, get_modules(model)))


def find_obstacles(model: Algorithm) -> Iterator[str]:
    """Describe each reason why fused programs might not compute what SB3 does."""
    modules = get_modules(model)
    yield from user_code.find_hooks_and_patches(modules)
    if not has_default_context():
        yield "autocast, another default dtype or a torch mode is active"
    if model.compile is not True:
        yield from user_code.find_uncompilable_methods(modules)
        yield from user_code.find_uncompilable_overrides(model, model.traced_methods)
    optimizers = [optimizer for step in model.get_update_steps() for optimizer in step.optimizers]
    for optimizer in optimizers:
        yield from find_optimizer_obstacles(optimizer)
    trained = {parameter for optimizer in optimizers for parameter in get_parameters(optimizer)}
    has_shared_extractor = any(vars(module).get("share_features_extractor") for module in modules)
    if len(trained) < sum(len(get_parameters(optimizer)) for optimizer in optimizers) and not has_shared_extractor:
        yield "some parameters are in two optimisers"
    pairs = model.get_target_networks()
    online_networks = [network for network, _ in pairs] or [model.policy]
    online = {parameter for network in online_networks for parameter in network.parameters()}
    targets = {parameter for _, network in pairs for parameter in network.parameters()}
    # SB3 never clears their gradients, and those count when it clips.
    if any(parameter.requires_grad or parameter.grad is not None for parameter in online - trained):
        yield "some parameters are in no optimiser"
    if len({parameter.data_ptr() for parameter in trained | online | targets}) < len(trained | online) + len(targets):
        yield "some parameters share their memory"
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    if any(isinstance(value, Tensor) and is_in_shared_memory(value) for state in states for value in state.values()):
        yield "the optimiser's state is in shared memory"


def trace_guarded[Trace](model: Algorithm, trace: Callable[[], Trace], is_custom: bool) -> tuple[Trace, ModelReads]:
    """Call ``trace``, and record what it read from ``model``. Raises `UntraceableError` if that cannot be guarded."""
    modules = get_modules(model)
    state = PythonState(model, modules) if is_custom else None

    def record(floats_are_inputs: bool) -> tuple[Trace, ModelReads]:
        reads = ModelReads(model, floats_are_inputs)
        with state.forbid_changes() if state else nullcontext(), reads.record():
            result = trace()
        reads.constants.pop("_engine", None)
        if state:
            reads.python_state = PythonState(model, modules, reads.constants.values())
        return result, reads

    try:
        return record(floats_are_inputs=True)
    except UntraceableError:  # a function such as `huber_loss` requires a Python float
        return record(floats_are_inputs=False)


def make_training_guard(
    model: Algorithm, modules: list[nn.Module], optimizers: Collection[FusedOptimizer] | None, programs: list[Program]
) -> Guard:
    """Watch all state that ``programs`` treat as constant. ``optimizers`` is ``None`` if they are not fused."""
    guard = Guard()
    _watch_model(guard, model, modules, programs, is_fused=optimizers is not None)
    if optimizers is not None:
        guard.watch_tensors(tensors := get_tensors(modules))
        guard.watch_results(lambda: [*map(any, map(get_gradient_hooks, tensors))])
    if optimizers:
        guard.watch_results(lambda: [optimizer for step in model.get_update_steps() for optimizer in step.optimizers])
        for optimizer in optimizers:
            optimizer.register(guard)
    return guard.record()


def make_inference_guard(model: Algorithm, modules: list[nn.Module], is_fused: bool, programs: list[Program]) -> Guard:
    """It is checked at each environment step, so it omits what only gradients depend on."""
    guard = Guard(uses_dict_watcher=any(program.is_compiled for program in programs))
    _watch_model(guard, model, modules, programs, is_fused)
    guard.watch_addresses(get_tensors(modules) if is_fused else [])
    return guard.record()


def make_prediction_guard(model: Algorithm, modules: list[nn.Module], compiled: Iterable[ModelReads]) -> Guard:
    guard = Guard()
    guard.watch_attributes(model, ["policy", *model.inference_methods])
    guard.watch_sizes(*GLOBAL_HOOKS)
    for module in modules:
        guard.watch_items(vars(module), *get_module_members(module), *get_module_hooks(module))
    guard.watch_tensors(get_tensors(modules))
    guard.watch_results(lambda: [has_default_context(), *map(_get_forward, modules)])
    for reads in compiled:
        reads.register(guard)
    return guard.record()


def _watch_model(
    guard: Guard, model: Algorithm, modules: list[nn.Module], programs: list[Program], is_fused: bool
) -> None:
    guard.watch_attributes(model, [*_ALWAYS_WATCHED, *model.traced_methods, *model.structural_attributes])
    guard.watch_results(lambda: [has_default_context(), *model.get_batch_traits(), *map(type, modules)])
    guard.watch_sizes(*GLOBAL_HOOKS, *itertools.chain(*map(get_module_hooks, modules)))
    if is_fused:
        guard.watch_items(*itertools.chain(*map(get_module_members, modules)))
    if compiled := [program.reads for program in programs if program.reads]:
        targets = {module for _, target in model.get_target_networks() for module in target.modules()}
        for module in modules:  # a program sets the online networks' mode
            _watch_module_attributes(guard, module, module in targets and depends_on_mode(module))
        for reads in compiled:
            reads.register(guard)
    elif is_fused:
        guard.watch_sizes(*map(vars, modules))


def _watch_module_attributes(guard: Guard, module: nn.Module, includes_mode: bool) -> None:
    guard.watch_items(vars(module), ignored_keys=() if includes_mode else ["training"])
    for name, value in vars(module).items():
        if isinstance(value, dict | list | set) and name not in _MODULE_BOOKKEEPING:
            guard.watch_items(value)
        elif isinstance(value, Tensor):
            guard.watch_tensors([value])
