"""Compares a compiled graph with an eager replay of its trace, on copies of the memory that it writes.

No fixed tolerance suits all graphs: an argmax tie, a ReLU kink or Adam's first step turns a rounding error into a large
difference. A difference is therefore accepted if replays with simulated rounding errors differ about as much.
"""

from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from sb3_lab.engine.compiler.runtime import collect_tensors
from sb3_lab.engine.compiler.torch_dispatch import call_with_generator, get_functional_name, get_written_arguments
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.views import Storage, View, collect_views, map_leaves

type Memories = dict[Storage, UntypedStorage]

_BASE_TOLERANCE = 2e-5
_FLOAT32_NOISE = 2**-19  # relative; 16 ulp, which exceeds the error of any one rule
_NOISE_MARGIN = 8
_MAX_NOISY_REPLAYS = 32  # each flips a given tie with a probability near 1/2
_MAX_FILLED_BYTES = 2**24
# These round nothing. Noise in them would change values that are exact, such as indices stored as floats.
_EXACT_OPERATORS = frozenset(
    """_to_copy abs amax amin any argmax argmin cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy embedding
    eq fill flip floor full full_like gather ge gt index index_select le lt masked_fill max maximum min minimum
    nan_to_num ne neg new_full new_ones ones ones_like relu scalar_tensor scatter select_backward sgn sign
    slice_backward stack threshold_backward where""".split()  # noqa: SIM905
)


class VerificationError(Exception):
    """The compiled graph does not compute what eager torch does."""


@torch.no_grad()
def verify_graph(calls: list[Call], run_compiled: Callable[[Memories, torch.Generator], None]) -> None:
    """Raise `VerificationError` on a mismatch. Neither the traced tensors nor any shared generator is changed."""
    reference = _Reference(calls)
    try:
        inputs = reference.get_inputs(fill_zeros=True)
        expected = reference.replay(inputs)
    except RuntimeError, IndexError:  # the filled values are invalid for this graph, for example as indices
        inputs = reference.get_inputs(fill_zeros=False)
        expected = reference.replay(inputs)
    memories = reference.copy_written(inputs)
    try:
        run_compiled(memories, _create_generator(0))
    except RuntimeError as cause:
        raise VerificationError(
            f"compiled code raised an error and eager torch did not: {cause}".splitlines()[0]
        ) from cause
    errors = {view: _measure_error(view, memories, expected) for view in reference.outputs}
    errors = {view: error for view, error in errors.items() if error > _BASE_TOLERANCE}
    for seed in range(1, _MAX_NOISY_REPLAYS + 1):
        if not errors:
            return
        try:
            noisy = reference.replay(inputs, _create_generator(seed))
        except RuntimeError, IndexError:  # the noise left an operator's domain, for example with a probability above 1
            continue
        errors = {v: error for v, error in errors.items() if error > _NOISE_MARGIN * _measure_error(v, noisy, expected)}
    for view, error in errors.items():
        raise VerificationError(
            f"compiled code differs from eager torch: relative error {error:.2g} in a {view.dtype} tensor of shape"
            f" {list(view.shape)}, written by {reference.outputs[view]}"
        )


class _Reference:
    """Replays a trace with torch's operators. ``outputs`` maps each written external view to its last operator."""

    def __init__(self, calls: list[Call]) -> None:
        self._calls = calls
        self.outputs: dict[View, str] = {}
        self._last_uses: dict[Storage, int] = {}
        self._dtypes: dict[Storage, set[torch.dtype]] = {}
        for index, call in enumerate(calls):
            for view in collect_views((call.args, call.kwargs, call.results)):
                self._last_uses[view.storage] = index
                self._dtypes.setdefault(view.storage, set()).add(view.dtype)
            for view in collect_views(get_written_arguments(call.operator, call.args, call.kwargs)):
                if view.storage.memory is not None and view.size:
                    self.outputs[view] = str(call.operator)
        self._written = {view.storage for view in self.outputs}

    def get_inputs(self, fill_zeros: bool) -> Memories:
        """Input buffers often hold only zeros at build time, which would hide most errors."""
        inputs: Memories = {}
        generator = _create_generator(0)
        for storage, dtypes in self._dtypes.items():
            if (memory := storage.memory) is None:
                continue
            is_input = dtypes == {torch.float32} and storage not in self._written
            if fill_zeros and is_input and 4 < storage.nbytes <= _MAX_FILLED_BYTES:
                values = torch.empty(0, dtype=torch.float32).set_(memory)
                if not values.any():
                    memory = torch.empty_like(values).uniform_(generator=generator).untyped_storage()
            inputs[storage] = memory
        return inputs

    def copy_written(self, inputs: Memories) -> Memories:
        return inputs | {storage: inputs[storage].clone() for storage in self._written}

    def replay(self, inputs: Memories, noise_generator: torch.Generator | None = None) -> Memories:
        memories, generator = self.copy_written(inputs), _create_generator(0)

        def get_tensor(view: View) -> Tensor:
            if view.storage not in memories:
                memories[view.storage] = UntypedStorage(view.storage.nbytes)
            return view.make_tensor(memories[view.storage])

        for index, call in enumerate(self._calls):
            args, kwargs = map_leaves(View, get_tensor, (call.args, call.kwargs))
            noise = None if get_functional_name(call.operator)[0] in _EXACT_OPERATORS else noise_generator
            if noise:  # in the arguments too, since cancellation in a sum amplifies their errors
                written = set(map(id, collect_tensors(get_written_arguments(call.operator, args, kwargs))))
                args = map_leaves(Tensor, lambda x: x if id(x) in written else _add_noise(x, noise), args)  # noqa: B023
            results = collect_tensors(call_with_generator(call.operator, args, kwargs, generator))
            for view, result in zip(collect_views(call.results), results, strict=True):
                if noise:
                    get_tensor(view).copy_(_add_noise(result, noise))
                elif view.storage not in memories and _has_layout(result, view):
                    memories[view.storage] = result.untyped_storage()
                else:
                    get_tensor(view).copy_(result)
            for view in collect_views((call.args, call.kwargs, call.results)):
                if view.storage.memory is None and self._last_uses[view.storage] == index:
                    memories.pop(view.storage, None)
        return memories


def _create_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _has_layout(tensor: Tensor, view: View) -> bool:
    layout = tensor.untyped_storage().nbytes(), tensor.storage_offset(), tensor.stride()
    return layout == (view.storage.nbytes, view.offset, view.strides)


def _add_noise(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    scale = max(_FLOAT32_NOISE, torch.finfo(tensor.dtype).eps)
    return tensor * torch.empty_like(tensor).normal_(1, scale, generator=generator)


def _measure_error(view: View, actual_memories: Memories, expected_memories: Memories) -> float:
    """The largest difference, relative to the element's magnitude plus the tensor's mean magnitude.

    It saturates at 1, so that any result is accepted where noise alone changes the leading digit.
    Elements that are not finite in eager torch are skipped: overflow depends on the order of operations.
    """
    actual, expected = (view.make_tensor(memories[view.storage]) for memories in (actual_memories, expected_memories))
    if torch.equal(actual, expected):
        return 0.0
    if not (view.dtype.is_floating_point or view.dtype.is_complex):
        return 1.0
    is_finite = expected.isfinite()
    magnitudes = expected.abs().where(is_finite, 0).double()
    errors = (actual - expected).abs().where(is_finite, 0) / (magnitudes + magnitudes.mean() + 1e-30)
    return errors.nan_to_num(1).clamp(max=1).max().item()
