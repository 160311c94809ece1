"""Value iteration, on an environment's own transition table or on one counted by exploring."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lab.algorithms.baselines.dynamics import (
    Counts,
    Dynamics,
    encode_transitions,
    estimate_dynamics,
    iterate_values,
    merge_counts,
)
from sb3_lab.algorithms.baselines.exact import Task, exact_score, get_table_dynamics
from sb3_lab.algorithms.baselines.table_agent import TableAgent, TableTransitions
from sb3_lab.errors import UserError

PLANS_PER_RUN = 20
MERGE_AFTER_STEPS = 256  # so that memory follows the number of distinct transitions, not of steps


class ValueIteration(TableAgent):
    """Computes ``q_values`` and ``state_values`` by value iteration. See `TableAgent` for the other arguments.

    With a transition table, ``learn`` plans first and then acts greedily. Without one, or with ``use_table=False``, it
    explores, estimates a model from transition counts, and replans twenty times per run.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = ("use_table", "_counts", "_barred", "_stale")

    def __init__(
        self,
        policy: Any = None,
        env: GymEnv | str | None = None,
        use_table: bool = True,
        device: Any = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(env, **settings)
        self.use_table = use_table
        self._counts: list[tuple[np.ndarray, ...]] = []  # the merged Counts, then those of later steps
        self._barred: Any = None  # bool [states, actions]: what a mask has ruled out
        self._stale = True
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._table: Dynamics | None = None
        if self._barred is None:
            self._barred = np.zeros(self.q_values.shape, bool)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_table"]

    @property
    def state_values(self) -> np.ndarray:
        return np.where(self._barred, -np.inf, self.q_values).max(axis=1)

    def score(self, policy: Any = None, env: Task | None = None, time_limit: int | None = None) -> float:
        """The exact expected return of ``policy``, by default this agent, under the time limit. See `exact_score`."""
        if (task := self.env if env is None else env) is None:
            raise UserError("This agent has no environment to score in. Pass env=.")
        return exact_score(self if policy is None else policy, task, time_limit)

    def _begin_learning(self) -> None:
        assert self.env is not None
        as_they_are = self.bins is None and self.bounds is None
        self._table = get_table_dynamics(self.env) if self.use_table and as_they_are else None
        if self._table is not None and self.num_timesteps == 0:
            self._stale = True
            self._plan()

    def _get_epsilon(self) -> float:
        return super()._get_epsilon() if self._table is None else 0.0

    def _update(self, transitions: TableTransitions) -> None:
        if len(transitions.masks) and (self._barred[transitions.states] == transitions.masks).any():
            self._barred[transitions.states], self._stale = ~transitions.masks, True
        if self._table is None:
            self._count(transitions)
        interval = max(self._total_timesteps // PLANS_PER_RUN, 1)
        if self.num_timesteps % interval < self.n_envs or self.num_timesteps >= self._total_timesteps:
            self._plan()

    def _count(self, transitions: TableTransitions) -> None:
        pairs = transitions.states * self._flat.size + transitions.actions
        keys = encode_transitions(pairs, transitions.next_states, transitions.terminated, len(self.q_values))
        self._counts.append((keys, np.ones(len(keys)), transitions.rewards.astype(np.float64)))
        self._stale = True
        if len(self._counts) > MERGE_AFTER_STEPS:
            self._counts = [tuple(merge_counts(self._counts))]

    def _plan(self) -> None:
        if not self._stale:
            return
        if (dynamics := self._table) is None:
            self._counts = [tuple(merge_counts(self._counts))]
            dynamics = estimate_dynamics(Counts(*self._counts[0]), len(self.q_values))
        else:
            self._barred |= ~np.isin(np.arange(self._barred.size), dynamics.pairs).reshape(self._barred.shape)
        iterate_values(dynamics, self.q_values, ~self._barred, self.gamma)
        self._stale, self._n_updates = False, self._n_updates + 1
