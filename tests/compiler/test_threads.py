"""Large graphs compute the same bits on any number of threads, and use the fastest number."""

import math
import os
from unittest import mock

import pytest
import torch
from torch import nn

import sb3_lab
from sb3_lab.common.utils.cores import use_core_budget
from sb3_lab.engine.compiler import executable
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.threads import POOL, ThreadSelector
from sb3_lab.engine.compiler.tracing import trace
from sb3_lab.engine.compiler.views import View


def make_mlp(width):
    return nn.Sequential(nn.Linear(13, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width), nn.Tanh())


NETWORKS = {
    "twins": lambda: ([make_mlp(150), make_mlp(150)], torch.randn(131, 13)),
    "few rows": lambda: ([make_mlp(700)], torch.randn(9, 13)),
    "convolutions": lambda: (
        [nn.Sequential(nn.Conv2d(3, 24, 4, 2, 1), nn.ReLU(), nn.Conv2d(24, 40, 3))],
        torch.randn(5, 3, 30, 26),
    ),
}


def compile_gradients(name):
    torch.manual_seed(0)
    networks, inputs = NETWORKS[name]()
    parameters = [parameter for network in networks for parameter in network.parameters()]
    result = torch.zeros(sum(parameter.numel() for parameter in parameters))

    def compute_gradients():
        loss = sum(network(inputs).square().mean() for network in networks)
        result.copy_(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)]))

    return Executable(trace(compute_gradients)), result


def run_on_threads(compiled, result, thread_count):
    result.zero_()
    POOL.set_thread_count(thread_count)
    compiled._runtime.run()
    POOL.set_thread_count(1)
    return result.clone()


@pytest.mark.parametrize("name", NETWORKS)
def test_any_thread_count_gives_the_bits_of_a_serial_graph(name):
    with mock.patch.object(executable, "MIN_THREADED_MULTIPLICATIONS", math.inf):
        expected = run_on_threads(*compile_gradients(name), 1)
    compiled, result = compile_gradients(name)
    assert compiled.allows_threads
    assert compiled.forks or name != "twins"
    for thread_count in (1, 2, 3, 5, 16) * 4:
        assert torch.equal(run_on_threads(compiled, result, thread_count), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_starts_threads_of_its_own():
    compiled, result = compile_gradients("twins")
    expected = run_on_threads(compiled, result, 2).tolist()
    if not (child := os.fork()):
        POOL.set_thread_count(2)
        compiled._runtime.run()
        os._exit(result.tolist() != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_weights_do_not_depend_on_the_core_budget():
    def train(core_count):
        settings = {"learning_starts": 20, "batch_size": 96, "policy_kwargs": {"net_arch": [96, 96]}}
        agent = sb3_lab.SAC("MlpPolicy", "Pendulum-v1", seed=0, compile=True, buffer_size=100, **settings)
        with (
            use_core_budget(core_count),
            mock.patch.object(POOL, "set_thread_count", wraps=POOL.set_thread_count) as spy,
        ):
            agent.learn(60)
        assert max(call.args[0] for call in spy.call_args_list) == core_count
        return nn.utils.parameters_to_vector(agent.policy.parameters())

    assert torch.equal(train(1), train(2))


def test_the_selector_follows_the_fastest_thread_count():
    counts, seconds = [], [0.0]

    def run():
        seconds[0] += durations[counts[-1]]

    selector = ThreadSelector(run, lambda: seconds[0])
    with mock.patch.object(POOL, "set_thread_count", counts.append), POOL.use_limit(lambda: 8):
        for milliseconds, expected in (((8, 5, 3, 4), 4), ((8, 20, 30, 40), 1), ((8, 5, 3, 2), 8)):
            durations = {count: value / 1000 for count, value in zip((1, 2, 4, 8), milliseconds, strict=True)}
            for _ in range(2_000):
                selector.run()
            assert counts[-1_000:].count(expected) > 950


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((4, 3), (3, 1), [True, True]),
        ((4, 3), (1, 0), [True, False]),
        ((2, 4, 3), (9, 2, 1), [True, False, False]),  # windows of 3 at a stride of 2, in rows of 9
    ],
)
def test_disjoint_axes(shape, strides, expected):
    view = View.new((99,), torch.float32).as_strided(shape, strides)
    assert [view.is_disjoint_along(axis) for axis in range(len(shape))] == expected
