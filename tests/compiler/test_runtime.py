"""Moved storages, aliases, random streams, the schedule dump and the cache."""

import gc
import multiprocessing
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from sb3_lab.engine.compiler.aliases import make_alias
from sb3_lab.engine.compiler.executable import Executable
from sb3_lab.engine.compiler.tracing import UntraceableError, trace, untraced


def send_through_queue(tensor):
    queue = multiprocessing.SimpleQueue()
    queue.put(tensor)
    queue.get()


@pytest.mark.parametrize(
    "move",
    [torch.Tensor.share_memory_, send_through_queue, lambda x: x.resize_(10**5).resize_(50)],
    ids=["share", "queue", "resize"],
)
def test_a_graph_follows_storages_that_move(move):
    source, total = torch.zeros(50), torch.zeros(50)
    compiled = Executable(trace(lambda: total.add_(source).neg_().cos_().add_(source)))
    expected = torch.zeros(50)
    for value, tensor in enumerate((source, total)):
        address = tensor.data_ptr()
        move(tensor)
        assert tensor.data_ptr() != address
        source.fill_(value + 1)
        compiled.run()
        expected = (expected + source).cos() + source
        torch.testing.assert_close(total, expected)


def test_a_graph_does_not_write_to_a_copy_on_write_clone():
    total = torch.zeros(50)
    compiled = Executable(trace(lambda: total.add_(1)))
    clone = total._lazy_clone()
    compiled.run()
    assert total.tolist() == [1] * 50
    assert clone.tolist() == [0] * 50


def test_the_run_function_outlives_its_executable():
    total = torch.zeros(50)
    run = Executable(trace(lambda: total.add_(1))).run
    gc.collect(1)
    run()
    assert total.tolist() == [1] * 50


@untraced
def sum_positive(values):
    return torch.tensor(values.numpy()[values.numpy() > 0].sum())


def test_an_untraced_function_runs_between_the_compiled_steps():
    values, result = torch.zeros(3), torch.zeros(())
    compiled = Executable(trace(torch.no_grad()(lambda: result.copy_(sum_positive(values - 1) * 10))))
    for inputs, expected in ([3, 0, 4], 50), ([0, 2, 0], 10):
        values.copy_(torch.tensor(inputs))
        compiled.run()
        assert result == expected


def test_an_untraced_function_cannot_be_traced_with_gradients():
    with pytest.raises(UntraceableError, match="reads a tensor's values"):
        trace(lambda: sum_positive(torch.ones(3)))


def test_another_thread_may_move_a_storage_at_any_time():
    """Each move unmaps the previous memory, so a stale access would crash."""
    source, total = torch.ones(2**18), torch.zeros(())
    compiled = Executable(trace(lambda: total.copy_(source.sum())))
    sizes = range(2**25, 2**25 + 4)  # above glibc's threshold for mmap
    thread = threading.Thread(target=lambda: [source.untyped_storage().resize_(size) for size in sizes])
    thread.start()
    while thread.is_alive():
        compiled.run()
        assert total == 2**18


@pytest.mark.parametrize("update", [torch.Tensor.neg_, torch.Tensor.cos_], ids=["native", "fallback"])
def test_a_storage_that_shrank_is_an_error(update):
    x = torch.ones(50)
    compiled = Executable(trace(lambda: update(x)))
    x.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="resized: 8 bytes, expected 200"):
        compiled.run()


def test_an_alias_and_its_base_are_one_storage():
    base = torch.arange(5.0)
    alias = make_alias(base[1:3])
    Executable(trace(lambda: (base.add_(1), alias.mul_(10), base.add_(1)))).run()
    assert base.tolist() == [2, 21, 31, 5, 6]


def test_writing_to_overlapping_storages_is_untraceable():
    array = np.zeros(5, np.float32)
    full, part = torch.from_numpy(array), torch.from_numpy(array[1:3])
    with pytest.raises(UntraceableError, match="overlaps"):
        trace(lambda: (full.add_(1), part.add_(1), full.add_(1)))
    assert not array.any()


def draw_samples():
    half = torch.full((4, 5), 0.5)
    return torch.stack(
        [
            *(torch.randn(4, 5), torch.rand_like(half), torch.normal(half, half), torch.empty(4, 5).exponential_()),
            *(half.bernoulli(), functional.dropout(half), half.multinomial(5, True), torch.poisson(half)),
            *(torch.randint(9, (4, 5)), torch.randint_like(half, 9), torch.randperm(20).view(4, 5)),
        ]
    )


def test_only_runs_consume_the_global_stream_and_as_eager_torch_does():
    torch.manual_seed(0)
    expected, samples = [draw_samples(), draw_samples()], torch.zeros(11, 4, 5)
    torch.manual_seed(0)
    compiled = Executable(trace(lambda: samples.copy_(draw_samples())))
    for reference in expected:
        compiled.run()
        assert samples.equal(reference)


def test_tracing_does_not_rewind_the_draws_of_another_thread():
    draws, samples = [], torch.zeros(11, 4, 5)

    def function():
        samples.copy_(draw_samples())
        thread = threading.Thread(target=lambda: draws.append(torch.rand(1)))
        thread.start()
        thread.join()

    torch.manual_seed(0)
    Executable(trace(function))
    draws.append(torch.rand(1))
    assert torch.cat(draws).equal(torch.rand(2, generator=torch.Generator().manual_seed(0)))


def test_the_debug_dump_lists_steps_and_fallbacks(monkeypatch, capsys):
    x, weight = torch.ones(4, 3), torch.ones(3, 3)
    calls = trace(lambda: x.copy_((x @ weight).relu().mul(2).cos().div(2, rounding_mode="floor")))
    with mock.patch.dict("os.environ", SB3_LAB_DEBUG="1"):
        compiled = Executable(calls)
    assert capsys.readouterr().err == compiled.format_schedule() + "\n"
    assert compiled.format_schedule().splitlines()[1:] == [
        "   0 matmul [4, 3] @ [3, 3] (x0 x1) -> (t0)",
        "   1 loop [4, 3] relu mul (t0) -> (t1 t2)",
        "   2 torch cos.default: it has no lowering rule (t2) -> (t3)",
        "   3 torch div.Tensor_mode: the rule for div does not implement this overload (t3) -> (t4)",
        "   4 loop [4, 3] copy (t4) -> (x0)",
        "Fallback x1: cos.default: it has no lowering rule",
        "Fallback x1: div.Tensor_mode: the rule for div does not implement this overload",
    ]
    monkeypatch.delenv("SB3_LAB_DEBUG", raising=False)
    Executable(calls)
    assert not capsys.readouterr().err


def test_a_corrupt_or_unwritable_cache_costs_only_a_build(tmp_path, monkeypatch):
    counter = torch.zeros(3)
    calls = trace(lambda: counter.add_(2))
    monkeypatch.setenv("SB3_LAB_CACHE", str(tmp_path / "cache directory"))
    Executable(calls).run()
    (file,) = tmp_path.rglob("*.o")
    intact, written = file.read_bytes(), file.stat().st_mtime_ns
    Executable(calls).run()
    assert file.stat().st_mtime_ns == written
    file.write_bytes(intact[:-40] + bytes(40))
    Executable(calls).run()
    assert file.read_bytes() == intact
    monkeypatch.setenv("SB3_LAB_CACHE", str(file))
    Executable(calls).run()
    assert counter.tolist() == [8, 8, 8]
