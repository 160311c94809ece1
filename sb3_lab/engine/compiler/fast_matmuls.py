"""Selects faster CPU kernels for the large matrix multiplications and convolutions of a compilable network."""

from contextlib import ContextDecorator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sb3_lab.engine.compiler.machine_code import has_cpu_feature
from sb3_lab.engine.compiler.torch_dispatch import PYTHON_OPERATOR, call_onednn_linear, has_onednn

# Thresholds in multiplications. In eager mode, oneDNN amortizes its call overhead only above the first.
MIN_ONEDNN_PRODUCTS, MIN_BFLOAT16_PRODUCTS = 16_000_000, 1_500_000
_MIN_LAYER_WIDTH = 16


def has_fast_bfloat16() -> bool:
    return has_onednn() and has_cpu_feature("avx512bf16")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        inputs, weight = inputs.to(dtype), weight.to(dtype)
        ctx.save_for_backward(inputs, weight)
        return call_onednn_linear(inputs, weight).float()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        gradient = gradients[0].to(weight.dtype)
        input_gradient = call_onednn_linear(gradient, weight.t()).float() if ctx.needs_input_grad[0] else None
        weight_gradient = call_onednn_linear(gradient.t(), inputs.t()).float() if ctx.needs_input_grad[1] else None
        return input_gradient, weight_gradient, None


class FastMatmuls(TorchFunctionMode, ContextDecorator):
    """Inside this context, large linear layers and convolutions multiply in ``dtype``.

    Weights, biases, outputs and narrow layers, such as the one that gives the values, stay float32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and not kwargs and self._is_large(*args[:2]):
            return self._apply_linear(*args)
        if func is functional.conv2d and len(args) == 7 and args[0].dim() == 4 and args[0].dtype == torch.float32:
            return self._apply_convolution(*args)
        if func is Tensor.float and _is_byte_stack(args[0]):
            return _interleave_frames(args[0]).float()
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return Tensor.reshape(*args)  # user code may rely on the channels-first layout that is changed here
        if func is PYTHON_OPERATOR:  # its function runs inside this context too
            args = self(args[0]), *args[1:]
        return func(*args, **(kwargs or {}))

    def _is_large(self, inputs: Tensor, weight: Tensor) -> bool:
        matrices = inputs.dim() == weight.dim() == 2 and inputs.dtype == torch.float32
        threshold = MIN_BFLOAT16_PRODUCTS if self.dtype is torch.bfloat16 else MIN_ONEDNN_PRODUCTS
        return matrices and min(weight.shape) >= _MIN_LAYER_WIDTH and len(inputs) * weight.numel() >= threshold

    def _apply_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = _Linear.apply(inputs, weight, self.dtype)
        return outputs if bias is None else outputs + bias

    def _apply_convolution(self, images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        bias = None if bias is None else bias.to(self.dtype)
        images, weight = (tensor.to(self.dtype, memory_format=torch.channels_last) for tensor in (images, weight))
        return functional.conv2d(images, weight, bias, *geometry).float()


def _is_byte_stack(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 4 and tensor.shape[1] == 4


def _interleave_frames(frames: Tensor) -> Tensor:
    """Four frames ``[n, 4, height, width]`` in the channels-last order that the fast kernels need.

    Moving single bytes takes longer than the first convolution; shifting them into words uses vector instructions.
    """
    first, second, third, fourth = (frame.int() for frame in frames.unbind(1))
    words = first | second << 8 | third << 16 | fourth << 24
    return words.unsqueeze(3).view(torch.uint8).permute(0, 3, 1, 2)
