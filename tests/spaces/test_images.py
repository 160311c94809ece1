"""Images of any dtype and layout get a convolution."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import sb3_lab
from sb3_lab.common.spaces.images import ImageCNN
from sb3_lab.common.spaces.structure import is_large_image
from tests.spaces.tasks import Strict

GRAYSCALE = spaces.Box(0, 255, (36, 40), np.uint8)


@pytest.mark.parametrize(
    ("space", "to_planes"),
    [
        (GRAYSCALE, lambda image: image[None] / 255),
        (spaces.Box(-1, 1, (36, 40, 3)), lambda image: (image.transpose(2, 0, 1) + 1) / 2),
        (spaces.Box(-np.inf, np.inf, (2, 36, 40)), lambda image: image),
        (spaces.Box(0, 1, (2, 36, 40, 3)), lambda stack: np.concatenate(stack.transpose(0, 3, 1, 2))),
    ],
)
def test_convolution_gets_scaled_planes(space, to_planes):
    space.seed(0)
    extractor, image = ImageCNN(space, 8), space.sample()
    expected = extractor.network(torch.tensor(to_planes(image)[None]).float())
    torch.testing.assert_close(extractor(torch.tensor(image[None]).float()), expected)


def test_tables_and_grids_are_not_images():
    assert not any(map(is_large_image, [spaces.Box(-np.inf, np.inf, (50, 40)), spaces.Box(0, 1, (10, 10, 4))]))


def has_convolution(agent):
    return any(isinstance(module, torch.nn.Conv2d) for module in agent.policy.modules())


@pytest.mark.parametrize(
    ("policy", "space"), [("CnnPolicy", GRAYSCALE), ("MultiInputPolicy", spaces.Dict(a=GRAYSCALE))]
)
def test_older_model_keeps_its_dense_layers(policy, space, tmp_path):
    agent = sb3_lab.DQN(policy, Strict(space, spaces.Discrete(2)), buffer_size=9, normalize_observations=True)
    assert has_convolution(agent)
    assert agent.observation_normalizer is None
    agent.convolves_images = False
    agent._setup_model()
    agent.save(tmp_path / "older", exclude=["convolves_images"])
    loaded = sb3_lab.load(tmp_path / "older")
    assert not has_convolution(loaded)
    assert loaded.observation_normalizer is not None
