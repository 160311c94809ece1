"""DDPG's spec."""

from sb3_lab.config import recipe
from sb3_lab.config.learners import CONTINUOUS, ContinuousLearnerConfig
from sb3_lab.registry import AlgorithmSpec

DDPG = AlgorithmSpec(
    "ddpg",
    "sb3_lab.ddpg.ddpg:DDPG",
    ContinuousLearnerConfig,
    CONTINUOUS,
    default_preset=recipe.build_continuous_settings,
    drop_in_for="stable_baselines3:DDPG",
    checks_steps=True,
)
