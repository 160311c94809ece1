"""A features extractor for games on a grid."""

from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_lab.algorithms.selfplay.config import BOARD_KEY, get_board_shape
from sb3_lab.errors import UserError


class BoardExtractor(BaseFeaturesExtractor):
    """Reads each square ``window`` of a board ``[rows, columns, planes]`` with the same two layers.

    They are convolutions of ``filters`` and of ``kept`` channels, written as matrix products.
    """

    def __init__(
        self, observation_space: spaces.Space[Any], window: int = 4, filters: int = 96, kept: int = 32
    ) -> None:
        shape = get_board_shape(observation_space)
        if shape is None or not 1 <= window <= min(shape[:2]):
            raise UserError(f"window={window} does not fit a [rows, columns, planes] board in {observation_space}.")
        rows, columns, planes = shape
        super().__init__(observation_space, (rows - window + 1) * (columns - window + 1) * kept)
        self.window, self.planes = window, planes
        self.filters, self.summary = nn.Linear(window * window * planes, filters), nn.Linear(filters, kept)

    def forward(self, observations: Any) -> Tensor:
        boards = observations[BOARD_KEY] if isinstance(observations, dict) else observations
        windows = boards.flatten(2).unfold(1, self.window, 1).unfold(2, self.window * self.planes, self.planes)
        patterns = self.filters(windows.reshape(-1, self.filters.in_features)).relu()
        return self.summary(patterns).relu().view(-1, self.features_dim)
