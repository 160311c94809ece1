"""Machine code for CPUs and systems other than the one that runs the tests."""

import re
from unittest import mock

import llvmlite.binding as llvm
import pytest
import torch
from torch.nn import functional

from sb3_lab.engine.compiler import executable, machine_code
from sb3_lab.engine.compiler.tracing import trace
from tests.compiler.test_compiler import (
    add_gradients,
    apply_elementwise,
    apply_indexing,
    apply_layers,
    apply_losses,
    assert_matches_torch,
)

AVX2 = "haswell", "+sse2,+avx,+avx2,+fma"
SSE4 = "goldmont", "+sse2"


def apply_all_step_types(x, y):
    def differentiable(x, y):
        images = functional.conv2d(x[None, None], y[None, None, :2, :3].expand(2, -1, -1, -1))
        return [*apply_layers(x, y), *apply_losses(x, y), *apply_indexing(x, y), x @ y.T / 9, images / 9]

    order = y.argmax(1)
    indexed = x.index_select(1, order), x.T.index_add(0, order, y[:, :5]), order // 3, order % 3
    converted = (x.double() - y.double()).float(), x.ceil(), x.log1p(), x.expm1()
    return [*add_gradients(differentiable)(x, y), *apply_elementwise(x, y), *indexed, *converted]


def make_inputs():
    return torch.randn(2, 5, 21, generator=torch.Generator().manual_seed(0))


@pytest.mark.skipif(not machine_code.has_cpu_feature("avx2"), reason="this CPU cannot run such code")
@pytest.mark.parametrize("cpu", [AVX2, SSE4], ids=["AVX2", "SSE4"])
def test_code_for_an_older_x86_gives_torchs_results(cpu, monkeypatch):
    monkeypatch.setattr(machine_code, "_get_host_cpu", lambda: cpu)
    assert_matches_torch(apply_all_step_types, *make_inputs(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("triple", "cpu"),
    [("arm64-apple-darwin", ("apple-m1", "")), ("x86_64-pc-windows-msvc", AVX2)],
    ids=["Mac", "Windows"],
)
def test_code_for_another_system_calls_no_library(triple, cpu, monkeypatch):
    """LLVM calls the C library for what a CPU has no instruction for, and ends the process if it does not find it."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    monkeypatch.setattr(machine_code, "_get_host_cpu", lambda: cpu)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", llvm.TargetMachine.emit_assembly)
    monkeypatch.setattr(executable, "Library", library := mock.Mock())
    monkeypatch.setattr(executable, "verify_graph", mock.Mock())
    executable.Executable(
        trace(lambda: [tensor.sum().view(1).sort() for tensor in apply_all_step_types(*make_inputs())])
    )
    assembly = machine_code._compile_object_code(library.call_args.args[0])
    named = set(re.findall(r'(?:\tbl?\t|\tadrp\t\w+, |\tmovabsq\t\$)"?([A-Za-z_]\w*)', assembly))
    defined = set(re.findall(r'^"?(\w+)\S*:', assembly, re.MULTILINE))
    assert len(named) > 20 and named - defined <= {"__chkstk"}  # which probes a large stack frame on Windows
