"""The settings and specs of the DQN family."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from sb3_lab.config import recipe
from sb3_lab.config.fields import (
    Count,
    CountOrZero,
    Fraction,
    Lower,
    NonNegative,
    Positive,
    Schedule,
)
from sb3_lab.config.learners import (
    FINITE,
    FastLearnerConfig,
    QLearningConfig,
)
from sb3_lab.config.values import parse_if_string
from sb3_lab.registry import AlgorithmSpec

Weights = Annotated[list[NonNegative], Field(min_length=1), BeforeValidator(parse_if_string)]


class DQNConfig(QLearningConfig, FastLearnerConfig):
    not_arguments = frozenset({"eval_epsilon"})

    eval_epsilon: Fraction = 0.0
    learning_rate: Schedule = 1e-4
    exploration_fraction: Fraction = 0.1
    exploration_final_eps: Fraction = 0.05
    exploration_weights: Weights | None = None
    max_grad_norm: Positive = 10.0
    double: bool = False
    dueling: bool = False
    noisy: bool = False
    noisy_sigma: Positive = 0.5
    loss: Annotated[Literal["huber", "mse"], Lower] = "huber"
    target_network: bool = True
    progress_states: CountOrZero = 0


class RainbowConfig(DQNConfig):
    double: bool = True
    dueling: bool = True
    noisy: bool = True
    distributional: bool = True
    prioritized: bool = True
    n_steps: Annotated[Count, Field(le=1000)] = 3


class NoTargetConfig(DQNConfig):
    """The 2013 DQN and plain neural Q-learning: squared error, and no target network."""

    loss: Annotated[Literal["huber", "mse"], Lower] = "mse"
    target_network: bool = False


DQN = AlgorithmSpec(
    "dqn",
    "sb3_lab.dqn.dqn:DQN",
    DQNConfig,
    FINITE,
    default_preset=recipe.build_discrete_settings,
    policies={"Dqn2013Policy": "sb3_lab.dqn.pixels:Dqn2013Policy"},
    trusted={
        "policy": [f"sb3_lab.dqn.policies:{name}" for name in ("DQNPolicy", "CnnPolicy", "MultiInputPolicy")],
        "features_extractor": ["sb3_lab.dqn.pixels:ConvStack"],
    },
    drop_in_for="stable_baselines3:DQN",
    checks_steps=True,
)
RAINBOW = AlgorithmSpec(
    "rainbow", DQN.learner, RainbowConfig, DQN.action_spaces, default_preset=DQN.default_preset, checks_steps=True
)
DQN_2013 = AlgorithmSpec("dqn2013", DQN.learner, NoTargetConfig, DQN.action_spaces, checks_steps=True)
NEURAL_Q = AlgorithmSpec("neural-q", DQN.learner, NoTargetConfig, DQN.action_spaces, checks_steps=True)
