import pytest
import torch
from torch import nn

from sb3_lab.engine.compiler.fast_matmuls import FastMatmuls
from sb3_lab.engine.compiler.torch_dispatch import has_onednn
from sb3_lab.engine.compiler.tracing import untraced


@pytest.mark.skipif(not has_onednn(), reason="this CPU runs torch's default kernels")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(400, 200), (256, 400)),
        (nn.Conv2d(4, 8, 8, 4), (3, 4, 30, 28)),
        (nn.Conv2d(4, 8, 3, 2, padding=1), (3, 4, 9, 9)),
    ],
)
def test_the_fast_kernels_give_torchs_outputs_and_gradients(layer, shape):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = layer(inputs)
    with FastMatmuls(torch.float32):
        outputs = layer(inputs)
    results = [
        (tensor, torch.autograd.grad(tensor.square().sum(), [inputs, layer.weight])) for tensor in (outputs, expected)
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)


def test_the_context_applies_inside_an_untraced_function():
    frames = torch.zeros(2, 4, 5, 6, dtype=torch.uint8)
    with FastMatmuls(torch.float32), torch.no_grad():
        images = untraced(lambda: frames.float())()
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_byte_frames_keep_their_values_and_a_users_view_still_works():
    frames = torch.randint(256, (2, 4, 5, 6), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with FastMatmuls(torch.float32):
        rows = frames.float().view(2, -1)
    assert rows.tolist() == frames.view(2, -1).tolist()
