"""SAC's settings and spec."""

from typing import Annotated

from pydantic import Field

from sb3_lab.config import recipe
from sb3_lab.config.fields import Auto, Count, Fraction, Lower, NonNegative, Real, Schedule, StepsOrAll, one_of
from sb3_lab.config.learners import CONTINUOUS, ContinuousLearnerConfig, NoiseType
from sb3_lab.registry import AlgorithmSpec


class SACConfig(ContinuousLearnerConfig):
    noise_type: NoiseType = None
    learning_rate: Schedule = 3e-4
    ent_coef: Annotated[
        NonNegative | Annotated[str, Field(pattern=r"^auto(_\d*\.?\d+(e-?\d+)?)?$"), Lower],
        one_of("a number, auto, or auto_0.1 to start from 0.1"),
    ] = "auto"
    target_entropy: Annotated[Real | Auto, one_of("a number or auto")] = "auto"
    policy_delay: Count = 1
    actor_pessimism: Fraction = 1.0
    target_update_interval: Count = 1
    use_sde: bool = False
    sde_sample_freq: StepsOrAll = -1
    use_sde_at_warmup: bool = False


SAC = AlgorithmSpec(
    "sac",
    "sb3_lab.sac.sac:SAC",
    SACConfig,
    CONTINUOUS,
    default_preset=recipe.build_sac_settings,
    trusted={
        "agent": ["sb3_lab.stock:SAC"],
        "policy": [f"sb3_lab.sac.policies:{name}" for name in ("SACPolicy", "CnnPolicy", "MultiInputPolicy")],
    },
    drop_in_for="stable_baselines3:SAC",
    checks_steps=True,
)
