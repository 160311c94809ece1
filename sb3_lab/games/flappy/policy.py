"""A network for Flappy Bird's screen."""

from typing import Any

from sb3_lab.dqn.pixels import ConvStack
from sb3_lab.dqn.policies import DQNPolicy


class FlappyCnnPolicy(DQNPolicy):
    """Three light convolutions and a dense layer of 128, which ``dueling`` splits into its two streams."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"features_extractor_class": ConvStack, "net_arch": [128], **kwargs})
