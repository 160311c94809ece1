"""Verification rejects a miscompiled graph, accepts an ill-conditioned one, and has no side effect."""

import math

import pytest
import torch
from torch.nn import functional

from sb3_lab.engine.compiler import executable, llvm_ir, matmul_code, operators, scheduling, vector_code, verification
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.expressions import Opcode
from sb3_lab.engine.compiler.tracing import trace
from sb3_lab.engine.compiler.verification import VerificationError
from tests.systems import needs_cpp_exceptions


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def trace_adam_step(observations, dtype=torch.float32):
    """The first step of a softmax policy. Its gradient for ``offset`` is 0 up to rounding, which Adam amplifies."""
    hidden, output, offset = (torch.randn(shape).mul_(0.3).requires_grad_() for shape in ((5, 19), (19, 3), (19, 1)))
    actions, parameters = torch.randint(3, (len(observations), 1)), [hidden, output, offset]

    def update():
        features = (observations.to(dtype) @ hidden.to(dtype)).float().tanh().relu()
        loss = (features @ output + features @ offset).log_softmax(1).gather(1, actions).mean()
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.detach().addcdiv_(gradient, gradient.square().sqrt() + 1e-8, value=-1e-3)
            gradients[parameter].copy_(gradient)

    gradients = {parameter: torch.zeros_like(parameter) for parameter in parameters}
    return trace(update)


def drop_last_lane(function, count, make_prefix_mask=llvm_ir.Function.make_prefix_mask):
    return make_prefix_mask(function, count - (1 < count < function.lanes))


def overlap_temporaries(steps, forks):
    offsets, size = scheduling.plan_memory(steps, forks)
    return dict.fromkeys(offsets, 0), size


FAULTS = {
    "rule": lambda patch: patch.setitem(operators.EXPRESSION_RULES, "tanh_backward", lambda g, y: g * (1 - y)),
    "rule off by 1%": lambda patch: patch.setitem(
        operators.EXPRESSION_RULES, "tanh", lambda x: operators.tanh(x) * 1.01
    ),
    "instruction": lambda patch: patch.setitem(vector_code._FLOAT_INSTRUCTIONS, Opcode.LE, "fcmp oge"),
    "lane mask": lambda patch: patch.setattr(llvm_ir.Function, "make_prefix_mask", drop_last_lane),
    "matmul kernel": lambda patch: patch.setattr(matmul_code, "_add_product", lambda function, total, *_: total),
    "memory plan": lambda patch: patch.setattr(executable, "plan_memory", overlap_temporaries),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_miscompilation_is_rejected_even_if_the_inputs_are_zero(fault, monkeypatch):
    calls = trace_adam_step(torch.zeros(13, 5))
    FAULTS[fault](monkeypatch)
    with pytest.raises(VerificationError, match=r"\Acompiled code [^\n]*\Z"):
        Executable(calls)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [0, 1e-20, 1, 1e4, math.inf, math.nan])
def test_adams_first_step_is_accepted(scale, dtype):
    assert Executable(trace_adam_step(torch.randn(13, 5) * scale, dtype)).steps


@pytest.mark.parametrize(
    "decide",
    [
        lambda values: values.argmax(1),
        lambda values: (values - values[:, :1]).relu().sign(),
        lambda values: values.std(1).log(),
    ],
    ids=["argmax tie", "relu kink", "constant batch"],
)
def test_a_tie_that_rounding_breaks_is_accepted(decide, monkeypatch):
    row = torch.randn(40, 1, 50)
    terms = torch.cat([row[..., torch.randperm(50)] for _ in range(6)], 1)
    result = torch.zeros_like(decide(terms.sum(2)))
    calls = trace(lambda: result.copy_(decide(terms.sum(2))))
    Executable(calls)
    monkeypatch.setattr(verification, "_MAX_NOISY_REPLAYS", 0)
    with pytest.raises(VerificationError):  # so the results do differ
        Executable(calls)


def test_indices_stored_as_floats_are_not_perturbed(monkeypatch):
    values, actions, result = torch.randn(9, 4), torch.randint(1, 4, (9, 1)).float(), torch.zeros(9, 1)
    monkeypatch.setitem(operators.EXPRESSION_RULES, "exp", lambda x: 1.01 * operators.exp(x))
    with pytest.raises(VerificationError, match=r"shape \[9, 1\]"):
        Executable(trace(lambda: result.copy_(values.gather(1, actions.long()).exp())))


@needs_cpp_exceptions
def test_zero_inputs_are_kept_if_other_values_are_invalid():
    table, positions, result = torch.randn(3, 2), torch.zeros(8), torch.zeros(8, 2)
    Executable(trace(lambda: result.copy_(functional.embedding((positions * 100).long(), table)))).run()
    assert result.equal(table[:1].expand(8, 2))


def test_building_changes_no_tensor_and_no_generator():
    generator, inputs, counter = torch.Generator().manual_seed(1), torch.zeros(20), torch.ones(20)
    before = [torch.get_rng_state(), generator.get_state(), inputs.clone(), counter.clone()]
    Executable(trace(lambda: counter.add_(inputs + torch.randn(20) + torch.rand(20, generator=generator))))
    torch.testing.assert_close([torch.get_rng_state(), generator.get_state(), inputs, counter], before, atol=0, rtol=0)
