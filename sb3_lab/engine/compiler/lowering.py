"""Lowers each call of a trace to steps, by the rule for its operator and overload."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sb3_lab.engine.compiler.convolutions import lower_convolution, lower_convolution_backward
from sb3_lab.engine.compiler.expressions import (
    BOOL,
    COMPUTE_DTYPES,
    DOUBLE,
    FLOAT,
    INTEGER,
    Load,
    UnsupportedError,
    as_expression,
    require,
)
from sb3_lab.engine.compiler.indexing_rules import INDEXING_RULES
from sb3_lab.engine.compiler.machine_code import has_cpu_feature
from sb3_lab.engine.compiler.operators import EXPRESSION_RULES
from sb3_lab.engine.compiler.step_builder import StepBuilder
from sb3_lab.engine.compiler.steps import Loop, Step, TorchCall
from sb3_lab.engine.compiler.torch_dispatch import get_functional_name, get_output_names
from sb3_lab.engine.compiler.tracing import Call
from sb3_lab.engine.compiler.views import View, collect_views, map_leaves

STEP_RULES: dict[str, Callable[..., None]] = INDEXING_RULES | {
    "convolution": lower_convolution,
    "convolution_backward": lower_convolution_backward,
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty"), lambda *_: None),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "__lshift__")
OVERLOADS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "fill", "masked_fill"), ("Tensor", "Scalar")),
    **dict.fromkeys(("lerp", *_COMPARISONS, *_BITWISE), ("Tensor", "Scalar")),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("default", "Tensor")),
    **dict.fromkeys(("max", "min"), ("default", "dim")),
    **dict.fromkeys(("any", "all"), ("default", "dim", "dims")),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), ("correction",)),
    "arange": ("default", "start", "start_step"),
    "empty": ("memory_format",),
    "index": ("Tensor",),
    "mean": ("default", "dim"),
    "pow": ("Tensor_Scalar",),
    "remainder": ("Scalar",),
    "floor_divide": ("default", "Scalar"),
    "scatter": ("src", "value"),
    "sum": ("default", "dim_IntList"),
    "where": ("self",),
    "xlogy": ("Tensor", "Scalar_Self", "Scalar_Other"),
}
"""The overloads that a rule implements, if not just ``default``. In-place and ``out=`` variants are implied."""

_NARROW_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32}
_COPIES = ("_to_copy", "copy", "clone")
# The other integer operators give the same result whether an operand wraps around before or after them.
_WRAP_SENSITIVE = {*_COMPARISONS, "floor_divide", "remainder", "maximum", "minimum", "clamp", "clamp_min", "clamp_max"}
# The view of the result already reflects these.
_LAYOUT_KWARGS = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
# Filling a tensor draws the same numbers as creating one, at a third of the cost.
_RANDOM_FILLS = {
    **dict.fromkeys((("randn", "default"), ("randn_like", "default")), Tensor.normal_),
    **dict.fromkeys((("rand", "default"), ("rand_like", "default")), Tensor.uniform_),
}


def lower_calls(calls: list[Call]) -> list[Step]:
    """Only `UnsupportedError` selects the fallback. Any other exception in a rule is a bug, and propagates."""
    steps: list[Step] = []
    for call in calls:
        try:
            steps += _lower_call(call)
        except UnsupportedError as error:
            steps.append(TorchCall(call, str(error)))
    return steps


def _lower_call(call: Call) -> list[Step]:
    name, overload = get_functional_name(call.operator)
    if torch.Tag.nondeterministic_seeded in call.operator.tags:
        is_unit_exponential = name == "exponential" and len(call.args) == 1 and not call.kwargs
        fill = Tensor.exponential_ if is_unit_exponential else _RANDOM_FILLS.get((name, overload))
        return [TorchCall(Call(fill, (call.results,), {}, call.results) if fill else call, "it draws random numbers")]
    require(name in STEP_RULES or name in EXPRESSION_RULES, "it has no lowering rule")
    require(overload in OVERLOADS.get(name, ("default",)), f"the rule for {name} does not implement this overload")
    inputs = collect_views((call.args, call.kwargs))
    _require_supported_dtypes(name, call, inputs)
    ignored = _LAYOUT_KWARGS | get_output_names(call.operator)
    if not _has_dtype_parameter(name):
        ignored.add("dtype")
    kwargs = {key: value for key, value in call.kwargs.items() if key not in ignored}
    builder = StepBuilder(inputs)
    if name in STEP_RULES:
        STEP_RULES[name](builder, call.results, *call.args, **kwargs)
    else:
        args, kwargs = map_leaves(View, Load.from_view, (call.args, kwargs))
        targets, values = map(_as_tuple, (call.results, EXPRESSION_RULES[name](*args, **kwargs)))
        builder.assign(
            [(target, as_expression(value)) for target, value in zip(targets, values, strict=True) if target]
        )
    for step in builder.steps:
        if isinstance(step, Loop):
            step.operators.append(name)
    return builder.steps


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


@functools.cache
def _has_dtype_parameter(name: str) -> bool:
    return name in EXPRESSION_RULES and "dtype" in inspect.signature(EXPRESSION_RULES[name]).parameters


def _require_supported_dtypes(name: str, call: Call, inputs: list[View]) -> None:
    views = inputs + collect_views(call.results)
    require(all(view.size for view in views), "a tensor is empty")
    dtypes = {view.dtype for view in views}
    supported = {BOOL, INTEGER, FLOAT, *_NARROW_INTEGERS} | (
        {torch.bfloat16} if has_cpu_feature("avx512bf16") else set()
    )
    # Simulators give float64 observations, which are centered before they are rounded to float32.
    is_tensor_sum = name in ("add", "sub") and list(map(type, call.args)) == [View, View] and "alpha" not in call.kwargs
    if (is_tensor_sum and dtypes == {DOUBLE}) or (name in _COPIES and torch.bfloat16 not in dtypes):
        supported.add(DOUBLE)
    for dtype in dtypes - supported:
        raise UnsupportedError(f"it uses {dtype}")
    if get_output_names(call.operator) and any(view.dtype in _NARROW_INTEGERS for view in inputs):
        require(len({view.dtype for view in inputs}) == 1 or name in STEP_RULES, "out= converts a narrow integer dtype")
    if name in _WRAP_SENSITIVE:
        _require_exact_promotion([value for value in call.args if value is not None])


def _require_exact_promotion(operands: list[Any]) -> None:
    """Torch converts a scalar to the dtype of the other tensors: ``uint8_tensor < -1`` compares with 255."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, View) and operand.shape]
    dtypes = dtypes or [operand.dtype for operand in operands if isinstance(operand, View)]
    dtype = functools.reduce(torch.promote_types, dtypes, BOOL)
    if dtype in COMPUTE_DTYPES:
        return
    for operand in operands:
        if isinstance(operand, View):
            is_float32 = operand.dtype is FLOAT and not dtype.is_floating_point
            is_exact = is_float32 or torch.promote_types(dtype, operand.dtype) is dtype
        elif dtype.is_floating_point:
            is_exact = torch.tensor(operand, dtype=dtype).item() == operand
        else:
            is_exact = isinstance(operand, float) or torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max
        require(is_exact, f"a scalar operand may not fit in {dtype}")
