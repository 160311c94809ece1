"""What Q-learning and value iteration share: a table of action values over a grid, explored epsilon-greedily."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import LinearSchedule

from sb3_lab.algorithms.baselines.baseline import Baseline, StepResult
from sb3_lab.algorithms.baselines.grid import Bins, Bounds, Grid
from sb3_lab.algorithms.baselines.q_table import NO_MASKS, choose_actions
from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.common.utils.memory import format_gigabytes, get_available_bytes
from sb3_lab.common.utils.torch_private import get_parameter_table
from sb3_lab.errors import UserError

# Bounds are learned from this many random steps of each environment, or from a tenth of a shorter run.
BOUND_STEPS = 500
BYTES_PER_VALUE = 32  # eight in the table, and room for the copies that saving and planning make


class TableTransitions(NamedTuple):
    """One for each environment, by state number and flat action."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    next_masks: np.ndarray
    terminated: np.ndarray
    masks: np.ndarray


class TableAgent(Baseline):
    """The base class of `TabularQ` and `ValueIteration`: a Q-table over discretized observations.

    :param columns: The columns of the flattened observation that make up the state; by default all.
    :param bins: The bin count of every continuous column, or a list with an entry (or None) for each selected column.
    :param bounds: ``[low, high]`` (or None) for each selected column. By default the space's, or else estimated.
    :param initial_value: The initial Q-value. A value above the maximum return gives optimistic exploration.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = (
        "gamma",
        "initial_value",
        "exploration_fraction",
        "exploration_initial_eps",
        "exploration_final_eps",
        "exploration_rate",
        "columns",
        "bins",
        "bounds",
        "_bound_steps",
    )

    def __init__(
        self,
        env: GymEnv | str | None,
        gamma: float = 0.99,
        exploration_fraction: float = 0.5,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        initial_value: float = 0.0,
        columns: Sequence[int] | None = None,
        bins: Bins = None,
        bounds: Bounds = None,
        **settings: Any,
    ) -> None:
        super().__init__(env, **settings)
        self.gamma, self.initial_value = gamma, initial_value
        self.exploration_fraction, self.exploration_rate = exploration_fraction, 0.0
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.columns, self.bins, self.bounds = columns, bins, bounds
        self._bound_steps = 0

    def _setup_model(self) -> None:
        super()._setup_model()
        self._validate_settings()
        self._flat.require_within_limit()
        self.grid = Grid(self.observation_space, self.columns, self.bins, self.bounds)
        _validate_memory(self.grid, self._flat.size)
        self.policy.q = _to_parameter(torch.empty(self.grid.states, self._flat.size, dtype=torch.float64))
        self.policy.limits = _to_parameter(torch.from_numpy(self.grid.limits))
        self.q_values.fill(self.initial_value)
        start, end = self.exploration_initial_eps, self.exploration_final_eps
        fraction = self.exploration_fraction
        self.exploration_schedule = LinearSchedule(start, end, fraction) if fraction else LinearSchedule(end, end, 1)
        self._acted: tuple[np.ndarray, np.ndarray] | None = None
        self._numbered: tuple[Any, Any] = (None, None)  # the latest observations, with their states

    def _validate_settings(self) -> None:
        if self._flat is None or self._flat.is_hybrid:
            raise UserError(f"A table needs Discrete or MultiDiscrete actions, not {self.action_space}. Use sac.")
        if self._vec_normalize_env is not None and self._vec_normalize_env.norm_obs:
            raise UserError("A table bins raw observations, which normalising would shift. Turn normalize off.")
        if not (0 <= self.gamma <= 1 and math.isfinite(self.initial_value) and self.exploration_fraction >= 0):
            raise UserError(
                f"gamma={self.gamma} must be from 0 to 1, initial_value={self.initial_value} finite, "
                f"and exploration_fraction={self.exploration_fraction} at least 0."
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "grid", "_acted", "_numbered"]

    @property
    def q_values(self) -> np.ndarray:
        """The Q-table, [states, flat actions]. ``grid.states_of(observation)`` returns an observation's row."""
        return get_parameter_table(self.policy)["q"].numpy()

    @property
    def state_values(self) -> np.ndarray:
        return self.q_values.max(axis=1)

    @abstractmethod
    def _update(self, transitions: TableTransitions) -> None: ...

    def _decide(self, observations: Any, n_envs: int, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        draws = np.zeros((2, n_envs)) if deterministic else self._predicting_rng.random((2, n_envs))
        epsilon = 0.0 if deterministic else self.exploration_rate
        return self._flat.to_space(self._choose(self.grid.states_of(observations), masks, epsilon, draws))

    def _explore(self, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        states = self._numbered[1] if self._numbered[0] is observations else self.grid.states_of(observations)
        self.exploration_rate = epsilon = 1.0 if self._learns_bounds() else self._get_epsilon()
        self._acted = states, self._choose(states, masks, epsilon, self._training_rng.random((2, len(states))))
        return self._flat.to_space(self._acted[1])

    def _get_epsilon(self) -> float:
        return self.exploration_schedule(self._current_progress_remaining)

    def _choose(self, states: np.ndarray, masks: np.ndarray | None, epsilon: float, draws: np.ndarray) -> Any:
        return choose_actions(self.q_values, states, NO_MASKS if masks is None else masks, float(epsilon), draws)

    def _learns_bounds(self) -> bool:
        return self._bound_steps < BOUND_STEPS and bool(self.grid.learned.any())

    def _learn_from(self, result: StepResult) -> None:
        assert self._acted
        states = self.grid.states_of(result.observations)
        if self._learns_bounds():
            self.grid.widen(result.observations)
            self._bound_steps = self._bound_steps + 1 if self._current_progress_remaining > 0.9 else BOUND_STEPS
            return
        self._bound_steps, self._numbered = BOUND_STEPS, (result.observations, states)
        next_states, terminated = self._get_next_states(states, result)
        next_masks, masks = (NO_MASKS if rows is None else rows for rows in (result.next_masks, self._last_masks))
        transitions = TableTransitions(*self._acted, result.rewards, next_states, next_masks, terminated, masks)
        if idle := [index for index in result.ended if IDLE_KEY in result.infos[index]]:
            columns = (column if column is NO_MASKS else np.delete(column, idle, 0) for column in transitions)
            transitions = TableTransitions(*columns)
        self._update(transitions)

    def _get_next_states(self, states: np.ndarray, result: StepResult) -> tuple[np.ndarray, np.ndarray]:
        """The states that the step led to, and which of them end the task. A time limit does not."""
        terminated = result.dones.astype(bool)
        cut = [index for index in result.ended if result.infos[index].get("TimeLimit.truncated", False)]
        states = states.copy() if cut else states
        for index in cut:
            terminated[index] = False
            states[index] = self.grid.states_of(result.infos[index]["terminal_observation"])[0]
        return states, terminated

    def dump_logs(self) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()


def _to_parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def _validate_memory(grid: Grid, actions: int) -> None:
    available = get_available_bytes()
    max_states = max(available // (actions * BYTES_PER_VALUE), 1)
    if grid.log10_states > math.log10(max_states):
        huge = grid.log10_states > 15
        states = f"about 10^{grid.log10_states:.0f}" if huge else f"{grid.states:,}"
        size = "" if huge else f" ({format_gigabytes(grid.states * actions * BYTES_PER_VALUE)} with its copies)"
        raise UserError(
            f"A table of {states} states by {actions:,} actions{size} does not fit in the "
            f"{format_gigabytes(available)} that is free, which holds {max_states:,} states. "
            "Choose fewer columns or bins, or use --algo dqn."
        )
