"""Convolutions and their gradients, as matrix multiplications over overlapping views of images with channels last."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sb3_lab.engine.compiler.expressions import FLOAT, as_expression, reduce_sum, require
from sb3_lab.engine.compiler.matmul_rules import pack_bfloat16_pairs, require_native_matmul
from sb3_lab.engine.compiler.step_builder import StepBuilder
from sb3_lab.engine.compiler.steps import Matmul
from sb3_lab.engine.compiler.views import View

_CHANNELS_LAST = (0, 2, 3, 1)


class _Geometry(NamedTuple):
    """Each field has a height and a width."""

    kernel: Sequence[int]
    outputs: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]

    def get_windows(self, images: View) -> View:
        """Of padded ``images``: ``[n, output height, output width, kernel height, kernel width * channels]``."""
        count, height, width, channels = images.shape
        row = width * channels
        shape = count, *self.outputs, self.kernel[0], self.kernel[1] * channels
        return images.as_strided(shape, (height * row, row * self.stride[0], channels * self.stride[1], row, 1))


def _get_geometry(outputs: View, weight: View, stride: Any, padding: Any, dilation: Any, *others: Any) -> _Geometry:
    is_transposed, _, groups = others
    require(len(weight.shape) == 4 and len(stride) == len(padding) == 2, "it is not 2-D")
    require(weight.dtype.is_floating_point, f"it uses {weight.dtype}")
    require(set(dilation) == {groups} == {1} and not is_transposed, "it is dilated, grouped or transposed")
    require_native_matmul(weight.dtype)
    return _Geometry(weight.shape[2:], outputs.shape[2:], stride, padding)


def _allocate_padded(
    builder: StepBuilder, images: View, dtype: torch.dtype, padding: Sequence[int]
) -> tuple[View, View]:
    """A zeroed channels-last buffer for the padded ``images``, and its interior."""
    count, channels, height, width = images.shape
    padded = View.new((count, height + 2 * padding[0], width + 2 * padding[1], channels), dtype)
    builder.copy(padded, 0)
    return padded, padded.narrow(1, padding[0], height).narrow(2, padding[1], width)


def _to_channels_last(
    builder: StepBuilder, images: View, paired_axis: int | None, padding: Sequence[int] = (0, 0)
) -> View:
    """Contiguous with channels last, in float32 or else in pairs of bfloat16 along that axis."""
    dtype, source = FLOAT if paired_axis is None else torch.bfloat16, images.permute(_CHANNELS_LAST)
    result = View.new(source.shape, dtype)
    if any(padding):
        result, interior = _allocate_padded(builder, images, dtype, padding)
        builder.copy(interior, source)
    elif source.dtype is dtype and source.expand(source.shape).strides == result.expand(source.shape).strides:
        result = source.as_strided(source.shape, result.strides)
    else:
        builder.copy(result, source)
    return result if paired_axis is None else builder.get_view(pack_bfloat16_pairs(result, paired_axis))


def _can_pair(weight: View, size: int) -> bool:
    return weight.dtype is torch.bfloat16 and size % 2 == 0


def lower_convolution(
    builder: StepBuilder, result: View, images: View, weight: View, bias: View | None, *rest: Any
) -> None:
    geometry, is_paired = _get_geometry(result, weight, *rest), _can_pair(weight, images.shape[1])
    windows = geometry.get_windows(_to_channels_last(builder, images, 3 if is_paired else None, geometry.padding))
    filters = _to_channels_last(builder, weight, 3 if is_paired else None)
    depth, sums = math.prod(filters.shape[1:]), View.new(result.permute(_CHANNELS_LAST).shape, FLOAT)
    builder.steps.append(Matmul(is_paired, sums, windows, filters.as_strided((depth, weight.shape[0]), (1, depth))))
    builder.assign([(result.permute(_CHANNELS_LAST), as_expression(sums) + bias if bias else as_expression(sums))])


def lower_convolution_backward(
    builder: StepBuilder, results: tuple[View | None, ...], gradient: View, images: View, weight: View, *rest: Any
) -> None:
    (input_gradient, weight_gradient, bias_gradient), geometry = results, _get_geometry(gradient, weight, *rest[1:-1])
    if bias_gradient:
        builder.assign([(bias_gradient, reduce_sum(as_expression(gradient), (0, 2, 3)))])
    if weight_gradient:
        _lower_weight_gradient(builder, weight_gradient, gradient, images, geometry)
    if input_gradient:
        _lower_input_gradient(builder, input_gradient, gradient, weight, geometry)


def _lower_weight_gradient(
    builder: StepBuilder, result: View, gradient: View, images: View, geometry: _Geometry
) -> None:
    is_paired, (filters, channels, height, width) = _can_pair(result, images.shape[0]), result.shape
    windows = geometry.get_windows(_to_channels_last(builder, images, 0 if is_paired else None, geometry.padding))
    gradient = _to_channels_last(builder, gradient, 0 if is_paired else None)
    sums = View.new((height, width, channels, filters), FLOAT)
    target = sums.as_strided((height, width * channels, filters), (sums.strides[0], filters, 1))
    rows = gradient.as_strided((gradient.size // filters, filters), (filters, 1))
    builder.steps.append(Matmul(is_paired, target, windows.permute((3, 4, 0, 1, 2)), rows))
    builder.copy(result, sums.permute((3, 2, 0, 1)))


def _lower_input_gradient(
    builder: StepBuilder, result: View, gradient: View, weight: View, geometry: _Geometry
) -> None:
    """Accumulates over the kernel's rows. Windows overlap along the width, so a tile's rows run down the height."""
    is_paired = _can_pair(weight, weight.shape[0])
    gradient = _to_channels_last(builder, gradient, 3 if is_paired else None).permute((0, 2, 1, 3))
    filters = _to_channels_last(builder, weight, 0 if is_paired else None)
    sums, interior = _allocate_padded(builder, result, FLOAT, geometry.padding)
    windows = geometry.get_windows(sums).permute((0, 2, 1, 3, 4))
    (count, height, _, _), columns = filters.shape, windows.shape[-1]
    filters = filters.as_strided((count, height, columns), (height * columns, columns, 1))
    for row in range(height):
        target = windows.select(3, row)
        builder.steps.append(Matmul(is_paired, target, gradient, filters.select(1, row), target))
    builder.copy(result.permute(_CHANNELS_LAST), interior)
