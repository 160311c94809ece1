"""``LabyrinthCnnPolicy``: a convolutional network on the board as it stands, with no preview. Use phased actions."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_lab.dqn.policies import DQNPolicy
from sb3_lab.games.labyrinth.policy import require_labyrinth

PLANES = 14


class LabyrinthExtractor(BaseFeaturesExtractor):
    """Lays an observation out as planes and convolves them. Any SB3 policy can take it, MaskablePPO's included.

    The planes: four of openings; the mover, the other pawns, the target and the fixed tiles; and, the same in every
    cell, the spare's four openings, whether the target is on it, and the phase.
    """

    def __init__(self, observation_space: spaces.Dict, channels: int = 16, layers: int = 2, kept: int = 8) -> None:
        require_labyrinth(observation_space, "LabyrinthExtractor")
        self.size = size = observation_space["tiles"].shape[0]  # type: ignore[index]
        super().__init__(observation_space, (kept + 1) * size * size)
        widths = [PLANES] + [channels] * (layers - 1)
        steps = [step for width in widths for step in (nn.Conv2d(width, channels, 3, padding=1), nn.ReLU())]
        self.convolutions = nn.Sequential(*steps, nn.Conv2d(channels, kept, 1), nn.ReLU(), nn.Flatten())
        even = torch.arange(size) % 2 == 0
        self.fixed: Tensor
        self.register_buffer("fixed", (even[:, None] & even).float().flatten(), persistent=False)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        """SB3 has already made `pawns` and `target` one-hot."""
        cells, target = self.size**2, observations["target"].flatten(1)
        pawns = observations["pawns"].reshape(len(target), -1, cells)
        spots = torch.stack(
            [pawns[:, 0], pawns[:, 1:].sum(1), target[:, :cells], self.fixed.expand(len(target), -1)], 2
        )
        phase = observations.get("phase", torch.zeros_like(target[:, :1]))
        everywhere = torch.cat([observations["spare"], target[:, cells:], phase], 1)[:, None].expand(-1, cells, -1)
        planes = torch.cat([observations["tiles"].flatten(1, 2), spots, everywhere], 2)
        features = self.convolutions(planes.view(-1, self.size, self.size, PLANES).permute(0, 3, 1, 2))
        # The target goes round the convolutions too, so that walking to it is learned before the maze is.
        return torch.cat([features, target[:, :cells] * phase], 1)


class LabyrinthCnnPolicy(DQNPolicy):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"features_extractor_class": LabyrinthExtractor, "net_arch": [], **kwargs})
