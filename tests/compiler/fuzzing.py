"""A seeded differential fuzzer over operators, shapes, strides and dtypes.

For a long run: ``python -m tests.compiler.fuzzing FIRST_SEED END_SEED``.
"""

import math
import random
import sys
import warnings

import torch
from torch.nn import functional

from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.tracing import UntraceableError, trace

DTYPES = [torch.float32] * 6 + [
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
    torch.float64,
]
SIZES = [1, 1, 2, 3, 4, 5, 8, 9, 17]
SCALARS = [0, 1, -1, 2, 3, 200, 300, -129, 0.5, -1.5, 2.0, True]
SPECIAL_VALUES = [0.0, math.inf, -math.inf, math.nan]
UNARY = """abs neg sign floor ceil relu sqrt rsqrt exp expm1 log log1p tanh sigmoid reciprocal square isnan isinf
isfinite logical_not bitwise_not nan_to_num clone zeros_like ones_like max min sum mean any all argmax
std var""".split()  # noqa: SIM905
ACTIVATIONS = ["softplus", "logsigmoid", "silu", "elu", "selu", "leaky_relu", "hardtanh", "relu6"]
BINARY = """add sub mul div eq ne lt le gt ge maximum minimum clamp_min clamp_max xlogy pow rsub logical_and logical_or
bitwise_and bitwise_or bitwise_xor floor_divide remainder""".split()  # noqa: SIM905
REDUCTIONS = "sum mean amax amin max min argmax argmin any all std var std_mean var_mean logsumexp".split()  # noqa: SIM905
LOSSES = ["mse_loss", "huber_loss", "smooth_l1_loss", "l1_loss", "binary_cross_entropy_with_logits"]


class CaseGenerator:
    """Each ``make_*_case`` method returns a function and its arguments."""

    def __init__(self, seed):
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.choose = self.rng.choice

    def make_shape(self, min_rank=0):
        shape = [self.choose(SIZES) for _ in range(self.rng.randint(min_rank, 3))]
        if shape and self.rng.random() < 0.25:
            shape[self.make_axis(shape)] = self.choose([33, 64, 70])
        return shape

    def make_axis(self, shape):
        return self.rng.randrange(-len(shape), len(shape)) if shape else 0

    def make_tensor(self, shape, dtype=None, bounds=None, writable=False):
        """A view with permuted axes, gaps, an offset and, unless ``writable``, possibly a stride of 0."""
        dtype, order = dtype or self.choose(DTYPES), self.rng.sample(range(len(shape)), len(shape))
        strides, size = [0] * len(shape), 1
        for axis in order if self.rng.random() < 0.5 else reversed(range(len(shape))):
            strides[axis] = size * self.choose([1] * 6 + [2] + [0] * (not writable))
            size = strides[axis] * shape[axis] or size
        offset = self.choose([0, 0, 3])
        if dtype.is_floating_point:
            # Multiples of 1/4 give ties and exact sums.
            memory = (torch.randn(size + offset, generator=self.generator) * 8).round() / 4
            if self.rng.random() < 0.15:
                memory[self.rng.randrange(len(memory))] = self.choose(SPECIAL_VALUES)
        else:
            low, high = bounds or ((0, 2) if dtype is torch.bool else self.choose([(-3, 4), (-300, 300)]))
            memory = torch.randint(low, high, (size + offset,), generator=self.generator)
        return memory.to(dtype).as_strided(shape, strides, offset)

    def make_operand(self, shape, dtype=None):
        """A tensor that broadcasts to ``shape``."""
        shape = [self.choose([size] * 4 + [1]) for size in shape][self.choose([0, 0, 0, 1, 3]) :]
        return self.make_tensor(shape, dtype)

    def make_index(self, shape, size, allow_negative=False):
        return self.make_tensor(shape, self.choose([torch.int64] * 3 + [torch.int32]), (-size * allow_negative, size))

    def make_unary_case(self):
        functions = [getattr(torch, name) for name in UNARY] + [getattr(functional, name) for name in ACTIVATIONS]
        return self.choose(functions), self.make_tensor(self.make_shape())

    def make_binary_case(self):
        shape, function = self.make_shape(), getattr(torch, self.choose(BINARY))
        return function, self.make_operand(shape), self.choose([self.make_operand(shape), self.choose(SCALARS)])

    def make_in_place_case(self):
        shape, name = self.make_shape(), self.choose([*BINARY, "copy", "fill"])
        target, left = self.make_tensor(shape, writable=True), self.make_tensor(shape)
        other = self.choose([self.make_operand(shape), self.choose(SCALARS)])
        if hasattr(target, f"{name}_") and self.rng.random() < 0.6:
            return getattr(torch.Tensor, f"{name}_"), target, other
        if name in BINARY:
            return lambda out, *args: getattr(torch, name)(*args, out=out), target, left, other
        return torch.Tensor.copy_, target, left

    def make_ternary_case(self):
        shape, dtype, scalar = self.make_shape(), self.choose([None, torch.float32]), self.choose(SCALARS)
        x, y, z = (self.make_operand(shape, dtype) for _ in range(3))
        mask = self.make_operand(shape, torch.bool)
        return self.choose(
            [
                (torch.where, mask, x, self.choose([y, scalar])),
                (torch.masked_fill, self.make_tensor(shape), mask, scalar),
                (torch.clamp, x, *self.choose([(y, z), (None, z), (scalar, self.choose(SCALARS))])),
                (self.choose([torch.addcmul, torch.addcdiv, torch.lerp]), x, y, z),
                (lambda x, y: x.add(y, alpha=scalar), x, y),
                (lambda x, y: x.div(y, rounding_mode="floor"), x, y),
                (torch.Tensor.to, self.make_index(shape, 100).to(self.choose(DTYPES)), self.choose(DTYPES)),
                (torch.full_like, x, scalar),
            ]
        )

    def make_reduction_case(self):
        shape, name, keepdim = self.make_shape(), self.choose(REDUCTIONS), self.choose([False, True])
        axes = self.choose([self.make_axis(shape)] * 2 + [[self.make_axis(shape), self.make_axis(shape)]])
        kwargs = {"correction": self.choose([0, 1, 2])} if name[:3] in ("std", "var") else {}
        kwargs |= {"dtype": self.choose(DTYPES)} if name == "sum" and self.rng.random() < 0.2 else {}
        x = self.make_tensor(shape)
        x = x.nan_to_num(0, 0, 0) if name.endswith("_mean") else x  # torch's running mean turns infinity into NaN
        return lambda x: getattr(torch, name)(x, dim=axes, keepdim=keepdim, **kwargs), x

    def make_axis_case(self):
        shape = self.make_shape()
        x, axis, length = self.make_tensor(shape), self.make_axis(shape), self.rng.randint(1, 3)
        other = self.make_tensor(shape, self.choose([x.dtype, None]))
        return self.choose(
            [
                (self.choose([torch.softmax, torch.log_softmax, torch.cumsum, torch.unbind]), x, axis),
                (self.choose([torch.split, torch.chunk]), x, length, axis),
                (torch.flip, x, [axis]),
                (torch.Tensor.repeat, x, [self.rng.randint(1, 3) for _ in range(len(shape) + length % 2)]),
                (torch.select, x, axis, self.choose([0, -1])),
                (lambda x: x[..., -3 * length :: length], x),
                (lambda *parts: torch.cat(parts, axis), x, other),
                (lambda *parts: torch.stack(parts, axis), x, other, x),
                (functional.pad, x, [self.rng.randint(-1, 3) for _ in range(2 * length)], "constant", length - 1),
                (torch.linalg.vector_norm, x, 2, axis),
                (functional.layer_norm, x, shape[-1:], self.make_tensor(shape[-1:], torch.float32), None, 0.1),
            ]
        )

    def make_indexing_case(self):
        shape = self.make_shape(1)
        x, axis = self.make_tensor(shape), self.make_axis(shape)
        index_shape = [self.choose([size] * 4 + [self.rng.randint(1, size)]) for size in shape]
        index_shape[axis] = self.choose(SIZES)
        index, values = self.make_index(index_shape, shape[axis]), self.make_tensor(index_shape, x.dtype)
        vector, rows = self.make_index([index_shape[axis]], shape[axis]), self.make_shape()[:2]
        first, last = self.make_index(rows, shape[0], True), self.make_index(rows[1:], shape[-1], True)
        table = self.make_tensor([shape[0], self.choose(SIZES)], torch.float32)
        return self.choose(
            [
                (torch.gather, x, axis, index),
                (torch.scatter_add, x, axis, index, values),
                (torch.scatter, x, axis, index, self.choose(SCALARS)),
                (torch.scatter, x, axis, index.narrow(axis, 0, 1), values),
                (torch.index_select, x, axis, vector),
                (torch.index_add, x, axis, vector, values),
                (lambda x, index: x[index], x, first),
                (lambda x, index: x[..., index], x, last),
                (lambda x, first, last: x[first, ..., last], x, first, last),
                (torch.index_put, x, [first], self.make_tensor([], x.dtype), self.choose([False, True])),
                (functional.embedding, self.make_index(rows, shape[0]), table, self.choose([None, 0])),
                (functional.one_hot, index.long(), shape[axis]),
            ]
        )

    def make_product_case(self):
        rows, depth, columns = (self.choose([*SIZES, 33, 70]) for _ in range(3))
        shapes = [rows, depth], [depth, columns], [rows, columns]
        left, right, target = (self.make_tensor(shape, torch.float32, writable=True) for shape in shapes)
        bias = self.make_operand([rows, columns], torch.float32)
        images = self.make_tensor([self.choose([1, 3]), 3, 7, self.choose([4, 9])], torch.float32)
        filters = self.make_tensor([self.choose(SIZES), 3, self.choose([1, 3]), 2], torch.float32)
        filters = filters.nan_to_num(0, 0, 0)  # whether padding times infinity is NaN varies among torch's own kernels
        return self.choose(
            [
                (torch.addmm, bias, left, right),
                (torch.Tensor.addmm_, target, left, right),
                (lambda out, *args: torch.mm(*args, out=out), target, left, right),
                (lambda left, right: sum(((left + step) @ right).relu() for step in range(5)), left, right),
                (functional.conv2d, images, filters, None, self.choose([1, 2]), self.choose([0, 1])),
            ]
        )

    def make_loss_case(self):
        shape, loss = self.make_shape(), getattr(functional, self.choose(LOSSES))
        kwargs = {"reduction": self.choose(["none", "mean", "sum"])}
        if loss is functional.binary_cross_entropy_with_logits and self.rng.random() < 0.5:
            kwargs |= {key: self.make_operand(shape, torch.float32) for key in ("weight", "pos_weight")}
        return lambda x, y: loss(x, y, **kwargs), *(self.make_tensor(shape, torch.float32) for _ in range(2))

    def make_case(self):
        return getattr(
            self, self.choose([name for name in dir(self) if name.endswith("_case") and name != "make_case"])
        )()


def clone_with_strides(value):
    if not isinstance(value, torch.Tensor):
        return value
    memory = value.untyped_storage().clone()
    return value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride())


def evaluate_case(function, args, with_gradients):
    """The results, the arguments afterwards and, if requested, the gradients."""
    if with_gradients:
        args = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    tensors, results = [x for x in args if torch.is_tensor(x)], function(*args)
    results = [results] if torch.is_tensor(results) else list(results)
    if with_gradients:
        outputs = [result for result in results if result.requires_grad]
        weights = [(torch.arange(y.numel()) * 0.25).clamp(max=3).view(y.shape).to(y.dtype) for y in outputs]
        results += torch.autograd.grad(outputs, [x for x in tensors if x.requires_grad], weights)
    return [tensor.detach() for tensor in (*results, *tensors)]


def check_seed(seed, case_count=8):
    """Compile ``case_count`` cases that torch accepts into one graph, and compare. Return the `Executable`."""
    generator, cases = CaseGenerator(seed), []
    while len(cases) < case_count:
        (function, *args), with_gradients = generator.make_case(), generator.rng.random() < 0.4
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = evaluate_case(function, list(map(clone_with_strides, args)), with_gradients)
                trace(lambda: evaluate_case(function, args, with_gradients))  # noqa: B023
        except RuntimeError, TypeError, IndexError, ValueError, AssertionError, OverflowError, UntraceableError:
            continue
        cases.append((function, args, with_gradients, expected, [torch.zeros_like(x) for x in expected]))

    def run_cases():
        for function, args, with_gradients, _, outputs in cases:
            for output, result in zip(outputs, evaluate_case(function, args, with_gradients), strict=True):
                output.copy_(result)

    with warnings.catch_warnings(action="ignore"):
        executable = Executable(trace(run_cases))
        executable.run()
    for function, args, with_gradients, expected, outputs in cases:
        arguments = [(x.dtype, list(x.shape), x.stride()) if torch.is_tensor(x) else x for x in args]
        closure = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        label = f"{seed=} {function.__name__} {closure} {arguments} {with_gradients=}"
        for index, (output, reference) in enumerate(zip(outputs, expected, strict=True)):
            scale = (
                reference.nan_to_num(0, 0, 0).abs().max().item()
                if reference.is_floating_point() and reference.numel()
                else 0
            )
            tolerances = {"rtol": 1e-4, "atol": 1e-5 * (1 + scale)} if reference.is_floating_point() else {}
            try:
                torch.testing.assert_close(output, reference, equal_nan=True, **tolerances)
            except AssertionError as error:
                raise AssertionError(f"{label}, output {index}: {error}") from None
    return executable


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, end="\r", file=sys.stderr)
        try:
            check_seed(seed)
        except Exception as error:
            print(seed, type(error).__name__, " ".join(str(error).split())[:500], flush=True)
