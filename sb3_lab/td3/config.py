"""TD3's settings and spec."""

from sb3_lab.config import recipe
from sb3_lab.config.fields import Count, NonNegative
from sb3_lab.config.learners import CONTINUOUS, ContinuousLearnerConfig
from sb3_lab.registry import AlgorithmSpec


class TD3Config(ContinuousLearnerConfig):
    policy_delay: Count = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5


TD3 = AlgorithmSpec(
    "td3",
    "sb3_lab.td3.td3:TD3",
    TD3Config,
    CONTINUOUS,
    default_preset=recipe.build_continuous_settings,
    trusted={
        "agent": ["sb3_lab.stock:TD3"],
        "policy": [f"sb3_lab.td3.policies:{name}" for name in ("TD3Policy", "CnnPolicy", "MultiInputPolicy")],
    },
    drop_in_for="stable_baselines3:TD3",
    checks_steps=True,
)
