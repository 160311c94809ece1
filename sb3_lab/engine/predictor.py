"""``predict``'s path through the network: compiled for each input layout where all its code is known, else eager."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_lab.common.utils.torch_private import get_submodules, has_default_context
from sb3_lab.engine.batch import map_leaves
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.tracing import UntraceableError
from sb3_lab.engine.guards import model_guard, user_code
from sb3_lab.engine.inference import InferenceProgram, InferenceSpec
from sb3_lab.engine.interface import Algorithm
from sb3_lab.engine.program import Program
from sb3_lab.engine.programs import has_large_layer
from sb3_lab.errors import reject_reset_tuple

# A build costs a few thousand eager calls, so builds are rate-limited for a model that keeps changing.
FREE_BUILDS, CALLS_PER_BUILD = 8, 5_000
# Above this, torch's dispatch overhead is negligible, and a graph would retain large temporaries.
MAX_COMPILED_MULTIPLICATIONS = 32_000_000


def batch_observation(policy: BasePolicy, observation: Any) -> tuple[Any, int, bool]:
    """Return an array or tensors, their number of rows, and whether the observation was a batch already."""
    space = policy.observation_space
    # The usual case, in a fraction of the time that SB3's general conversion takes.
    is_plain = type(observation) is np.ndarray and type(space) is spaces.Box
    if is_plain and not user_code.is_overridden(policy, "obs_to_tensor"):
        if observation.shape == (shape := space.shape):
            return observation[None], 1, False
        if observation.shape[1:] == shape:
            return observation, len(observation), True
    reject_reset_tuple(observation)
    tensors, is_batch = policy.obs_to_tensor(observation)
    return tensors, _count_rows(tensors), is_batch


def describe_invalid_action(observations: Any) -> str:
    parts = observations.items() if isinstance(observations, dict) else [(None, observations)]
    for key, part in parts:
        if not torch.as_tensor(part).isfinite().all():
            return f"the action is NaN, because the observation{f'[{key!r}]' if key else ''} is not finite."
    return "the action is NaN, because the policy's weights have diverged. Lower learning_rate."


class Predictor:
    """Calls a model's ``_predict_actions`` with arrays, and rebuilds its graphs if the model has changed."""

    def __init__(self, try_build: Callable[[Callable[[], Any]], Any]) -> None:
        """``try_build`` runs a build, and returns ``None`` if that fails."""
        self._try_build = try_build
        self._lock = threading.Lock()  # threads that share an agent share its arrays
        self._graphs: dict[Any, InferenceProgram | None] = {}
        self._is_valid: Callable[[], bool] = bool
        self._call_credit = FREE_BUILDS * CALLS_PER_BUILD

    def __call__(self, model: Any, network: nn.Module, inputs: tuple[Any, ...], deterministic: bool) -> Any:
        """``inputs`` begins with the observations, and ``network`` holds every module that the call uses."""
        if model.compile and not getattr(type(network), "works_outside_torch", False):
            key = *map(_get_layout, inputs), deterministic, network
            with self._lock:
                self._call_credit += 1
                if (graph := self._graphs.get(key)) and self._is_valid():
                    return graph(*inputs)
                if graph := self._renew_graph(model, network, inputs, deterministic, key):
                    return graph(*inputs)
        _use_evaluation_mode(model.policy)
        device = model.device  # a tensor is from the policy, and on its device
        tensors = map_leaves(lambda part: part if isinstance(part, Tensor) else _to_tensor(part).to(device), inputs)
        with torch.set_grad_enabled(False):  # half the cost of no_grad
            return map_leaves(_to_array, model._predict_actions(*tensors, deterministic=deterministic))

    def _renew_graph(
        self, model: Algorithm, network: nn.Module, inputs: tuple[Any, ...], deterministic: bool, key: Any
    ) -> InferenceProgram | None:
        is_known_eager = self._graphs.get(key, True) is None and self._call_credit % CALLS_PER_BUILD
        if is_known_eager or not has_default_context():
            return None  # eager is always correct, so compiling is retried only every CALLS_PER_BUILD calls
        _use_evaluation_mode(model.policy)
        if not self._is_valid():
            self._graphs.clear()
        if key not in self._graphs and self._call_credit >= CALLS_PER_BUILD:
            self._call_credit = min(self._call_credit, FREE_BUILDS * CALLS_PER_BUILD) - CALLS_PER_BUILD
            if len(self._graphs) == FREE_BUILDS:
                del self._graphs[next(iter(self._graphs))]
            modules = list(dict.fromkeys([model.policy, *network.modules()]))
            self._graphs[key] = self._try_build(lambda: _compile_graph(model, modules, inputs, deterministic))
            reads = [graph.program.reads for graph in self._graphs.values() if graph and graph.program.reads]
            self._is_valid = model_guard.make_prediction_guard(model, modules, reads).is_valid
        return self._graphs.get(key)


def _count_rows(observations: Any) -> int:
    return (next(iter(observations.values())) if isinstance(observations, dict) else observations).shape[0]


def _get_layout(values: Any) -> Any:
    if isinstance(values, dict):
        return tuple((key, _get_layout(part)) for key, part in values.items())
    return None if values is None else (values.shape, values.dtype)


def _to_tensor(values: np.ndarray | Tensor) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(values.copy())


def _to_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()


def _use_evaluation_mode(policy: BasePolicy) -> None:
    """Reading every module's mode is several times quicker than setting it."""
    modules: list[Any] = [policy]
    for module in modules:
        if module is not None:
            if module.training:
                policy.set_training_mode(False)
                return
            modules += get_submodules(module).values()


def _compile_graph(
    model: Any, modules: list[nn.Module], inputs: tuple[Any, ...], deterministic: bool
) -> InferenceProgram | None:
    row_count = _count_rows(inputs[0])
    is_large = row_count > 1 and has_large_layer(modules, row_count, MAX_COMPILED_MULTIPLICATIONS)
    if is_large or not (row_count and _is_known(model, modules)):
        return None
    arrays = map_leaves(lambda part: _to_tensor(part).numpy().copy(), inputs)
    function = functools.partial(model._predict_actions, deterministic=deterministic)
    graph = InferenceProgram(InferenceSpec(function, arrays), None, Program)
    try:
        traced, reads = model_guard.trace_guarded(model, graph.program.trace, is_custom=False)
    except UntraceableError:
        return None
    graph.program.use_graph(Executable(traced).run, reads)
    return graph


def _is_known(model: Any, modules: list[nn.Module]) -> bool:
    space = model.policy.observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return (
        model.device.type == "cpu"
        and all(isinstance(part, spaces.Box | spaces.MultiBinary) for part in parts)  # torch checks the others' range
        and not (model.use_sde or user_code.is_overridden(model, *model.inference_methods))
        and not any(user_code.find_hooks_and_patches(modules))
        and not any(user_code.has_custom_code(module) or hasattr(module, "works_outside_torch") for module in modules)
        and not any(user_code.get_custom_classes(vars(module).get("action_dist")) for module in modules)
    )
