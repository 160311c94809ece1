"""Compiled code against torch, operator by operator and for random programs."""

import itertools
import math
import random

import pytest
import torch
from torch.nn import functional

from sb3_lab.engine.compiler import executable, matmul_rules
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.fast_matmuls import FastMatmuls, has_fast_bfloat16
from sb3_lab.engine.compiler.llvm_ir import VectorUnit
from sb3_lab.engine.compiler.lowering import OVERLOADS, STEP_RULES
from sb3_lab.engine.compiler.operators import EXPRESSION_RULES
from sb3_lab.engine.compiler.steps import Loop, Matmul, Pack, TorchCall
from sb3_lab.engine.compiler.tracing import trace
from tests.compiler.fuzzing import check_seed
from tests.systems import needs_cpp_exceptions

SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-40, 1e-30, 88.0, 100.0, -110.0, 3e38, math.inf, -math.inf, math.nan]
VECTOR_UNITS = {"AVX-512": VectorUnit(16, 32), "AVX2": VectorUnit(8, 16), "NEON": VectorUnit(4, 32)}


@pytest.fixture(params=VECTOR_UNITS)
def vector_unit(request, monkeypatch):
    monkeypatch.setattr(executable, "get_host_vectors", lambda: VECTOR_UNITS[request.param])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def assert_matches_torch(function, *inputs, fallbacks=(), **tolerances):
    """It is traced on zeros, so that no input value can become a constant of the code."""
    results = [torch.zeros_like(tensor) for tensor in function(*inputs)]
    static_inputs = [
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_() for tensor in inputs
    ]
    compiled = Executable(
        trace(lambda: [*map(torch.Tensor.copy_, results, map(torch.detach, function(*static_inputs)), strict=False)])
    )
    for target, source in zip(static_inputs, inputs, strict=True):
        target.copy_(source)
    for _ in range(2):
        torch.manual_seed(1)
        compiled.run()
    torch.manual_seed(1)
    torch.testing.assert_close(results, [tensor.detach() for tensor in function(*inputs)], equal_nan=True, **tolerances)
    assert {step.call.operator.__name__ for step in compiled.steps if isinstance(step, TorchCall)} == set(fallbacks)
    return compiled


def apply_elementwise(x, y):
    positive, small = x > 0, y.clamp(-3, 3).nan_to_num().long()
    return [
        *(x + y, torch.add(x, y, alpha=-1), x - 2, 2 - x, x * y, x / y, 1 / x, -x, x.abs(), x**2, x**3, x.sign()),
        *(x.sqrt(), x.rsqrt(), x.floor(), x.exp(), x.log(), x.tanh(), x.sigmoid(), x.relu(), x.xlogy(y)),
        *(x.maximum(y), x.minimum(y), x.clamp(-1, 2), x.clamp(min=y), x.clamp_max(0), functional.leaky_relu(x, 0.2)),
        *(x.nan_to_num(), x.where(positive, 2), x.masked_fill(positive, -math.inf), x.isnan(), x.bool(), x * positive),
        *(
            x == y,
            x != y,
            x < y,
            x <= 1,
            x >= y,
            ~positive,
            positive & (y > 0),
            positive | (y > 0),
            positive + positive,
        ),
        *(x.logical_and(y), x.logical_or(y), x.logical_not(), small / 2, small * 0.5, small.abs(), ~small, small << 3),
        *(small.to(torch.uint8) + 200, small.to(torch.int8) * 100, small.int().float(), torch.full_like(small, 2.7)),
    ]


def test_elementwise_operators_agree_on_zeros_infinities_and_nan():
    x, y = torch.tensor([*itertools.product(SPECIAL_VALUES, repeat=2)]).T
    assert_matches_torch(apply_elementwise, x.clone(), y.clone(), atol=1e-37, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("exp", torch.linspace(-87, 88, 9001)),
        ("log", torch.logspace(-44, 38, 9001)),
        ("log", torch.linspace(0.5, 2, 9001)),
        ("tanh", torch.logspace(-20, 1.5, 9001)),
    ],
)
def test_exp_log_and_tanh_are_within_three_ulp(name, points):
    result = torch.zeros_like(points)
    Executable(trace(lambda: result.copy_(getattr(points, name)()))).run()
    torch.testing.assert_close(result.double(), getattr(points.double(), name)(), atol=0, rtol=3 * 2**-23)


def apply_reductions(x):
    per_axis = [(x.sum(n), x.mean(n, True), x.amax(n), *x.min(n), x.argmax(n), (x > 1).any(n)) for n in range(3)]
    return [*itertools.chain(*per_axis), x.sum(), x.sum((0, 2)), (x > 0).sum(1), torch.linalg.vector_norm(x)]


@pytest.mark.usefixtures("vector_unit")
def test_reductions_agree_on_every_axis_with_ties_and_nan():
    x = torch.randn(19, 3, 21).round().permute(1, 2, 0)
    x[1, 2, 3], x[0, :, 0] = math.nan, -math.inf
    assert_matches_torch(apply_reductions, x)


def add_gradients(function):
    def differentiate(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = function(*inputs)
        loss = sum((tensor * tensor).sum() for tensor in outputs)
        return [*outputs, *torch.autograd.grad(loss, inputs)]

    return differentiate


def apply_losses(x, y):
    loss_functions = (functional.mse_loss, functional.smooth_l1_loss, functional.huber_loss)
    return [loss(x, y, reduction=reduction) for loss in loss_functions for reduction in ("none", "mean", "sum")]


def apply_layers(x, y):
    normalized = functional.layer_norm(x, [21], y[0], y[1]), functional.layer_norm(x[None], [5, 21])
    activations = x.tanh(), x.sigmoid(), x.relu(), functional.leaky_relu(x), x.softmax(1), y.log_softmax(0)
    return [*normalized, *activations, x.lerp(y.detach(), 0.9), x.addcmul(x, y, value=2), x.amin(1), x.clamp(-1, 1)]


def apply_indexing(x, y):
    best = y.argmax(1, keepdim=True)
    pieces = torch.cat([x[:, 2:5], y[:, -3:]], 1), torch.stack([x[1], y[-1]], -1)
    scattered = x.scatter_add(1, (y.detach() > 0).long() + torch.arange(21) * 0, y)
    selected = x * functional.one_hot(best, 21)
    return [x.gather(1, best), x.gather(0, y.argmax(0, keepdim=True)), scattered, selected, *pieces]


@pytest.mark.parametrize("function", [apply_losses, apply_layers, apply_indexing])
def test_values_and_gradients_agree(function):
    assert_matches_torch(add_gradients(function), torch.randn(5, 21), torch.randn(5, 21), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("invalid_index", [-1, 4, 2**32])
@pytest.mark.parametrize(
    "select",
    [
        lambda x, index: x.gather(1, index),
        lambda x, index: x.gather(-1, index.expand(-1, 4)),
        lambda x, index: x[-1:].gather(1, index[-1:]),
        lambda x, index: x.scatter_add(1, index, x[:, :1]),
        lambda x, index: functional.one_hot(index[:, 0], 4),
        lambda x, index: x.index_select(1, index[:, 0]),
    ],
)
def test_an_index_out_of_range_is_an_error_before_anything_later_is_written(select, invalid_index):
    x, index, before = torch.ones(19, 4), torch.zeros(19, 1, dtype=torch.long), torch.zeros(19, 4)
    compiled = Executable(trace(lambda: (before.add_(x), select(x, index), x.mul_(2))))
    index[-1] = invalid_index
    with pytest.raises(RuntimeError, match=r"out of bounds for dimension -?1 with size 4"):
        compiled.run()
    assert x.eq(1).all() and before.eq(1).all()
    index[-1] = 3
    compiled.run()
    assert x.eq(2).all()


@pytest.mark.usefixtures("vector_unit")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(13, 531, 83), (2, 3, 2), (1, 20, 7), (9, 1, 18), (9, 20, 1)])
def test_matrices_of_any_size_and_order_are_multiplied(rows, depth, columns):
    def products(left, right, bias):
        lefts, rights = ((tensor, tensor.T.contiguous().T) for tensor in (left, right))
        strided = torch.stack([right, right], 2)[..., 0]
        biased = [torch.addmm(tensor, left, right) for tensor in (bias, bias[0], bias[:, :1])]
        return [*itertools.starmap(torch.mm, itertools.product(lefts, rights)), left @ strided, *biased]

    shapes = (rows, depth), (depth, columns), (rows, columns)
    assert_matches_torch(products, *map(torch.randn, shapes), atol=1e-4, rtol=1e-5)


@pytest.mark.skipif(not has_fast_bfloat16(), reason="this CPU has no bfloat16 products")
def test_bfloat16_products_of_small_integers_are_exact():
    def layer(x, weight):
        with FastMatmuls(torch.bfloat16):
            return [functional.linear(x, weight)]

    x, weight = (torch.randint(-1, 2, shape).float() for shape in ((70, 522), (42, 522)))
    on_amx = ["_linear_pointwise.default"] if torch.cpu.get_capabilities().get("amx_bf16") else []
    assert_matches_torch(add_gradients(layer), x, weight, fallbacks=on_amx, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + has_fast_bfloat16()])
@pytest.mark.parametrize(
    ("images", "weight", "stride", "padding"),
    [
        ((6, 4, 17, 20), (18, 4, 4, 5), (2, 3), 0),
        ((3, 3, 5, 4), (5, 3, 3, 3), 1, (1, 2)),
        ((2, 70, 3, 3), (2, 70, 3, 3), 1, 0),
    ],
)
def test_convolutions_and_their_gradients_agree(images, weight, stride, padding, dtype, monkeypatch):
    def layer(images, weight, bias):
        inputs = [tensor.detach().requires_grad_() for tensor in (images, weight, bias)]
        outputs = functional.conv2d(*inputs, stride, padding)
        return [outputs, *torch.autograd.grad(outputs, inputs, outputs.detach().sign())]

    monkeypatch.setattr(matmul_rules, "has_cpu_feature", lambda feature: False)
    images, weight, bias = (torch.randint(-1, 2, shape).to(dtype) for shape in (images, weight, weight[:1]))
    for layout in (torch.contiguous_format, torch.channels_last):
        assert_matches_torch(layer, images.contiguous(memory_format=layout), weight, bias, atol=0, rtol=0)


def test_other_operators_and_random_numbers_fall_back_to_torch():
    def function(x, doubles):
        noisy = x + torch.randn_like(x.T).T * torch.rand(5) + torch.randn(4, 5)
        return [noisy.cumprod(1).relu(), *noisy.sort(0), (doubles * 3).float(), doubles.float(), noisy.cos_() * 2]

    fallbacks = ["normal_", "uniform_", "cumprod.default", "sort.default", "mul.Tensor", "cos_.default"]
    assert_matches_torch(function, torch.randn(4, 5), torch.randn(3).double(), fallbacks=fallbacks)


def make_random_program(seed):
    """It writes in place through overlapping views, where fusing or moving a loop could change the result."""

    def program(*inputs):
        rng, pool = random.Random(seed), list(inputs)

        def choose_matrix():
            matrix = rng.choice(pool)
            return matrix.T if rng.random() < 0.3 else matrix

        steps = [
            lambda: pool.append(choose_matrix() - choose_matrix()),
            lambda: pool.append((choose_matrix() @ choose_matrix()).tanh()),
            lambda: pool.append(choose_matrix() * choose_matrix().mean(rng.randrange(2), keepdim=True)),
            lambda: pool.append(choose_matrix().sin()),
            lambda: choose_matrix().mul_(0.5),
            lambda: choose_matrix().add_(choose_matrix().clone()),
            lambda: choose_matrix()[1:].copy_(choose_matrix()[:-1] + 1),
            lambda: choose_matrix()[rng.randrange(9)].sub_(choose_matrix().amax(0)),
            lambda: choose_matrix()[::2, 3:].fill_(rng.random()),
            lambda: choose_matrix().add_(torch.tensor(1.0).add_(choose_matrix()[2, 2])),
        ]
        for _ in range(25):
            rng.choice(steps)()
        inputs[0].add_(pool[-1] * 1)

    return program


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_match_torch(seed):
    program, inputs = make_random_program(seed), [torch.randn(9, 9) for _ in range(3)]
    expected = [tensor.clone() for tensor in inputs]
    compiled = Executable(trace(lambda: program(*inputs)))
    for _ in range(2):
        compiled.run()
        program(*expected)
    torch.testing.assert_close(inputs, expected, atol=1e-3, rtol=1e-3)


def test_a_chain_of_elementwise_operators_is_one_loop():
    x = torch.ones(100)
    assert [type(step) for step in Executable(trace(lambda: x.mul_((x + 1).sqrt()).clamp_(max=9))).steps] == [Loop]


def apply_policy_operators(x, y):
    actions, is_valid = y.argmax(1), y.detach() > -1
    log_probabilities = x.masked_fill(~is_valid, -1e8).log_softmax(1).where(is_valid, 0)
    first, second, third = y.chunk(3, 1)
    return [
        *((x - x.mean()) / (x.std() + 1e-8), x.var(0), x.logsumexp(1), log_probabilities.gather(1, actions[:, None])),
        *(x.index_select(1, actions), functional.embedding(actions[:, None], x.T), x[torch.arange(5), actions]),
        *(x * functional.one_hot(actions, 90), torch.stack(x.unbind(0)[1:], 1), x.split([80, 10], 1)[1], x[:, 1::7]),
        *(first.cumsum(1), functional.pad(second, (2, -1, 0, 1), value=3), functional.softplus(third)),
        *(first.clamp(second - 1, second + 1), first.minimum(third)),
        functional.binary_cross_entropy_with_logits(x, y.sigmoid()),
    ]


def test_policy_gradient_operators_have_no_fallback():
    assert_matches_torch(add_gradients(apply_policy_operators), *torch.randn(2, 5, 90), atol=1e-3, rtol=1e-4)


def test_float64_is_centered_before_it_is_rounded():
    origin = torch.full((7,), 1e9, dtype=torch.float64)
    assert_matches_torch(lambda x, origin: [(x - origin).float()], origin + torch.rand(3, 7), origin, atol=0, rtol=0)


def test_a_scalar_is_converted_to_the_tensors_dtype_before_a_comparison():
    def compare(x, bound):
        return [x < -1, x >= bound, x > 200]

    x = torch.tensor([0, 100, 255], dtype=torch.uint8)
    assert_matches_torch(compare, x, torch.tensor(300), fallbacks=["lt.Scalar", "ge.Tensor"])


@pytest.mark.parametrize(
    ("cell_class", "batch_size"), [(torch.nn.LSTMCell, 1), (torch.nn.LSTMCell, 7), (torch.nn.GRUCell, 3)]
)
def test_an_unrolled_cell_shares_its_packed_weights_and_gradient_product(cell_class, batch_size):
    cell = cell_class(5, 21)

    def unroll(inputs):
        state = None
        for step_inputs in inputs:
            state = cell(step_inputs, state)
        return torch.autograd.grad(state[0].square().sum(), list(cell.parameters()))

    steps = assert_matches_torch(unroll, torch.randn(6, batch_size, 5), atol=1e-5, rtol=1e-4).steps
    assert sum(isinstance(step, Matmul) and step.target.size == cell.weight_hh.numel() for step in steps) == 1
    assert sum(isinstance(step, Pack) for step in steps) == (3 if batch_size > 1 else 0)


@pytest.mark.usefixtures("vector_unit")
def test_a_packed_matrix_is_repacked_after_it_is_written():
    def multiply(left, right):
        right, products = right.T.contiguous().T, []
        for step in range(8):
            products.append((left + step) @ (right.neg_() if step == 4 else right))
        return products

    assert_matches_torch(multiply, torch.randn(3, 259), torch.randn(259, 83), atol=1e-3, rtol=1e-4)


def test_an_error_in_a_rule_is_not_a_fallback(monkeypatch):
    x = torch.ones(3)
    monkeypatch.setitem(EXPRESSION_RULES, "exp", lambda: 0)
    with pytest.raises(TypeError, match="positional argument"):
        Executable(trace(x.exp_))


def test_each_rule_names_overloads_that_exist():
    names = {*EXPRESSION_RULES, *STEP_RULES, *OVERLOADS} - {"mkldnn::_linear_pointwise"}
    overloads = {(name, overload) for name in names for overload in OVERLOADS.get(name, ["default"])}
    assert not {
        (name, overload) for name, overload in overloads if not hasattr(getattr(torch.ops.aten, name), overload)
    }


@needs_cpp_exceptions  # it discards the cases that torch rejects
@pytest.mark.parametrize("seed", range(12))
def test_fuzzed_operators_shapes_strides_and_dtypes_match_torch(seed):
    check_seed(seed)
