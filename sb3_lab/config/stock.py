"""The settings and specs of Stable-Baselines3's and sb3-contrib's own algorithms."""

from typing import Annotated

from gymnasium import spaces
from pydantic import Field

from sb3_lab.config.fields import (
    ClassName,
    Count,
    Fraction,
    Keywords,
    NonNegative,
    Positive,
    Schedule,
    StepsOrAll,
)
from sb3_lab.config.learners import CONTINUOUS, FINITE, NetworkConfig, QLearningConfig
from sb3_lab.registry import AlgorithmSpec, make_lazy_function


class OnPolicyConfig(NetworkConfig):
    """The ranges of PPO's settings, which any other on-policy class's keywords of the same names keep."""

    learning_rate: Schedule = 3e-4
    n_steps: Count = 2048
    batch_size: Annotated[Count, Field(ge=2)] = 64
    n_epochs: Count = 10
    gae_lambda: Fraction = 0.95
    clip_range: Schedule = 0.2
    clip_range_vf: Schedule | None = None
    normalize_advantage: bool = True
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive = 0.5
    target_kl: Positive | None = None


class BufferClassConfig(OnPolicyConfig):
    rollout_buffer_class: ClassName | None = None
    rollout_buffer_kwargs: Keywords


class SDEConfig(OnPolicyConfig):
    use_sde: bool = False
    sde_sample_freq: StepsOrAll = -1


class PPOConfig(SDEConfig, BufferClassConfig):
    """SB3's own PPO."""


class QRDQNConfig(QLearningConfig):
    learning_rate: Schedule = 5e-5
    exploration_fraction: Fraction = 0.005
    exploration_final_eps: Fraction = 0.01
    max_grad_norm: Positive | None = None


ANY_ACTIONS = (*FINITE, spaces.MultiBinary, *CONTINUOUS)

QRDQN = AlgorithmSpec(
    "qrdqn",
    "sb3_lab.stock:QRDQN",
    QRDQNConfig,
    (spaces.Discrete,),
    default_preset=make_lazy_function("sb3_lab.config.recipe:for_qrdqn"),
    drop_in_for="sb3_contrib:QRDQN",
)

# These take their settings from their constructors, as users' classes do.
A2C = AlgorithmSpec("a2c", "stable_baselines3:A2C", action_spaces=ANY_ACTIONS)
TRPO = AlgorithmSpec("trpo", "sb3_contrib:TRPO", action_spaces=ANY_ACTIONS)
TQC = AlgorithmSpec(
    "tqc",
    "sb3_contrib:TQC",
    action_spaces=CONTINUOUS,
    trusted={"policy": [f"sb3_contrib.tqc.policies:{name}Policy" for name in ("TQC", "Cnn", "MultiInput")]},
)
CROSSQ = AlgorithmSpec(
    "crossq",
    "sb3_contrib:CrossQ",
    action_spaces=CONTINUOUS,
    trusted={"policy": ["sb3_contrib.crossq.policies:CrossQPolicy"]},
)
