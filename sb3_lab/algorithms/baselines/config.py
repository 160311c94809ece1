"""The baselines' settings and specs."""

from typing import Annotated, Literal

from gymnasium import spaces
from pydantic import BeforeValidator

from sb3_lab.config.fields import Count, CountOrZero, Fraction, Lower, Real, Schedule, one_of
from sb3_lab.config.learners import FINITE
from sb3_lab.config.settings import Config
from sb3_lab.config.values import parse_if_string
from sb3_lab.registry import AlgorithmSpec


class RandomConfig(Config):
    distribution: Annotated[Literal["uniform", "normal"], Lower] = "uniform"


class TableConfig(Config):
    gamma: Fraction = 0.99
    exploration_fraction: Fraction = 0.5
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    initial_value: Real = 0.0
    columns: Annotated[list[CountOrZero] | None, BeforeValidator(parse_if_string)] = None  # type: ignore[assignment]
    bins: Annotated[
        Count | list[Count | None] | None,
        one_of("a number of bins, or a list with one for each column"),
        BeforeValidator(parse_if_string),
    ] = None
    bounds: Annotated[
        list[tuple[Real, Real] | None] | None,
        one_of("a list with [low, high] or null for each column"),
        BeforeValidator(parse_if_string),
    ] = None
    stats_window_size: Count = 100


class TabularConfig(TableConfig):
    learning_rate: Schedule = "lin_0.2"


class ValueIterationConfig(TableConfig):
    use_table: bool = True


RANDOM = AlgorithmSpec(
    "random", "sb3_lab.algorithms.baselines.random_agent:RandomAgent", RandomConfig, (spaces.Space,), checks_steps=True
)
TABULAR = AlgorithmSpec(
    "tabular", "sb3_lab.algorithms.baselines.tabular:TabularQ", TabularConfig, FINITE, checks_steps=True
)
VALUE_ITERATION = AlgorithmSpec(
    "value-iteration",
    "sb3_lab.algorithms.baselines.value_iteration:ValueIteration",
    ValueIterationConfig,
    FINITE,
    checks_steps=True,
)
