"""Wrappers for robustness studies and reward shaping. Most wrap a ``VecEnv``."""

from sb3_lab.wrappers.frame_skip import FrameSkip
from sb3_lab.wrappers.frames import ShuffleFrames, StackDepth
from sb3_lab.wrappers.frames_2013 import Frames2013
from sb3_lab.wrappers.observations import Blur, ObservationNoise
from sb3_lab.wrappers.rewards import ClipReward, TerminationPenalty

__all__ = [
    "Blur",
    "ClipReward",
    "FrameSkip",
    "Frames2013",
    "ObservationNoise",
    "ShuffleFrames",
    "StackDepth",
    "TerminationPenalty",
]
