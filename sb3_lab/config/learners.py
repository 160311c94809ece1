"""Settings that several algorithms share: one line for each argument of the constructor, with the same default."""

from typing import Annotated, Literal, Self

from gymnasium import spaces
from pydantic import Field, model_validator

from sb3_lab.config.fields import (
    Auto,
    ClassName,
    Count,
    CountOrZero,
    Fraction,
    Keywords,
    Lower,
    NonNegative,
    PolicyKeywords,
    Positive,
    Real,
    Schedule,
    Share,
    SmallCount,
    StepsOrAll,
    Switch,
    TrainFrequency,
    one_of,
)
from sb3_lab.config.settings import Config, Conflict

FINITE = (spaces.Discrete, spaces.MultiDiscrete)
CONTINUOUS = (spaces.Box,)
NoiseType = Annotated[Literal["normal", "ornstein-uhlenbeck"], Lower] | None


class NetworkConfig(Config):
    gamma: Fraction = 0.99
    policy_kwargs: PolicyKeywords
    stats_window_size: Count = 100


class OffPolicyConfig(NetworkConfig):
    learning_rate: Schedule = 1e-3
    buffer_size: Count = 1_000_000
    learning_starts: CountOrZero = 100
    batch_size: SmallCount = 256
    tau: Share = 0.005
    train_freq: TrainFrequency = 1
    gradient_steps: StepsOrAll = 1
    n_steps: Annotated[Count, Field(le=1000)] = 1
    replay_buffer_class: ClassName | None = None
    replay_buffer_kwargs: Keywords
    optimize_memory_usage: bool = False

    @model_validator(mode="after")
    def _episodes_are_counted_in_one_environment(self) -> Self:
        if self.n_envs > 1 and isinstance(self.train_freq, tuple) and self.train_freq[1] == "episode":
            raise Conflict("train_freq", "train_freq can count episodes only with n_envs: 1")
        return self


class FastLearnerConfig(OffPolicyConfig):
    """What all our off-policy learners add to SB3's."""

    prioritized: bool = False
    priority_alpha: Fraction = 0.6
    priority_beta: Fraction = 0.4
    scale_rewards: bool = False
    layer_norm: bool = False
    distributional: bool = False
    n_atoms: Annotated[SmallCount, Field(ge=2)] = 51
    v_min: Real | None = None
    v_max: Real | None = None
    replay_recency: NonNegative = 0.0
    n_steps_starts: CountOrZero = 0
    initial_gamma: Fraction | None = None
    exploration_duration: SmallCount = 1
    exploration_duration_power: NonNegative = 0.0
    exploration_duration_share: Share = 1.0
    warmup_duration: SmallCount | None = None
    history_length: Annotated[
        Annotated[CountOrZero, Field(le=256)] | Auto, one_of("auto or an integer from 0 to 256")
    ] = 0
    max_warmup_steps: CountOrZero = 0
    overlap: bool = False
    hindsight: Switch = False
    max_cost: NonNegative | None = None
    compile: Switch = "auto"
    bfloat16: Switch = False

    @model_validator(mode="after")
    def _support_is_an_interval(self) -> Self:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise Conflict("v_min", f"v_min ({self.v_min:g}) should be below v_max ({self.v_max:g})")
        return self


class QLearningConfig(OffPolicyConfig):
    batch_size: SmallCount = 32
    tau: Share = 1.0
    train_freq: TrainFrequency = 4
    target_update_interval: Count = 10_000
    exploration_initial_eps: Fraction = 1.0


class ActionNoiseConfig(OffPolicyConfig):
    not_arguments = frozenset({"noise_type", "noise_std"})

    # A deterministic actor explores only through noise, so it has some unless `noise_type: null` says otherwise.
    noise_type: NoiseType = "normal"
    noise_std: NonNegative = 0.1


class ContinuousLearnerConfig(ActionNoiseConfig, FastLearnerConfig):
    critic_learning_rate: Schedule | None = None
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = None
    pessimism: Fraction = 1.0
    adaptive_atoms: bool = False
