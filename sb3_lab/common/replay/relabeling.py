"""The replay buffer whose rewards are rewritten at sampling: for other goals, and by the cost multiplier."""

import copy
import math
import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_lab.common.collection.costs import COST_KEY, get_step_costs
from sb3_lab.common.envs.idle_steps import get_source_indices
from sb3_lab.common.replay.batch import Batch
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.common.replay.goals import ACHIEVED, DESIRED, REWARD, TERMINATED, GoalFunctions, Infos
from sb3_lab.common.replay.normalization import get_reward_scale_and_limit, normalize_observations
from sb3_lab.common.replay.samplers import draw_future, draw_uniform, shuffle_rows
from sb3_lab.common.spaces.structure import has_goal_keys
from sb3_lab.errors import UserError

RELABELED_FRACTION = 0.8  # four future goals for each real one
MAX_GOAL_OFFSET = 200  # steps from a transition to its future goal
MIN_UNREACHED_FRACTION, CANDIDATES_PER_ROW = 0.5, 16  # see `_replace_reached_goals`
# A goal that is stored in float32 may fall on the other side of a threshold, so a few rewards may differ.
MAX_MISMATCH_COUNT, MAX_MISMATCH_FRACTION = 3, 0.01
_INFO_PREFIX = "info."


class RelabelingBuffer(ReplayBuffer):
    """``hindsight`` relabels goals (Andrychowicz et al. 2017), and ``stores_costs`` subtracts weighted costs."""

    cost_multiplier = 0.0
    _functions: GoalFunctions | None = None
    _goal_batch: Batch | None = None

    def __init__(self, *args: Any, hindsight: bool | str = False, stores_costs: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.hindsight, self.stores_costs = hindsight, stores_costs
        self._columns: dict[str, np.ndarray] = {}  # by slot: costs, and the infos if `compute_reward` reads them
        # What comparing `compute_reward` with the environment's steps has shown.
        self._checks: dict[str, Any] = {"step_count": 0, "mismatch_count": 0, "nonterminal_rewards": []}
        self._checks |= {"reads_info": False, "reads_goal": False, "is_disabled": False}

    @property
    def relabels_goals(self) -> bool:
        return bool(self.hindsight and self._functions and not self._checks["is_disabled"])

    def attach_environment(self, venv: VecEnv) -> None:
        if not self.hindsight or (self._functions and self._functions.venv is venv):
            return
        self._functions = GoalFunctions(venv)
        if not (has_goal_keys(self.observation_space) and self._functions.has_method(REWARD)):
            self._disable_hindsight(f"it needs Dict observations with {ACHIEVED!r} and {DESIRED!r}, and {REWARD}()")
        elif self.frame_stack > 1:
            self._disable_hindsight(
                f"frame_stack={self.frame_stack} stacks the goals, which {REWARD}() does not expect"
            )

    def _disable_hindsight(self, reason: str) -> None:
        if self.hindsight is True:
            raise UserError(f"hindsight=True cannot relabel goals: {reason}. Set hindsight=False.")
        warnings.warn(f"hindsight='auto' does not relabel goals: {reason}.", stacklevel=2)
        self._checks["is_disabled"] = True

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Infos, *args: Any, **kwargs: Any
    ) -> None:
        super().add(obs, next_obs, action, reward, done, infos, *args, **kwargs)
        slots = self._storage.get_newest_slots()
        if np.count_nonzero(done) and (sources := get_source_indices(done, infos)) is not None:
            infos = [infos[index] for index in sources]
        if self.stores_costs:
            self._get_column(COST_KEY)[slots] = get_step_costs(infos)
        if self.relabels_goals:
            self._check_rewards(slots, infos)

    def _get_column(self, name: str, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> np.ndarray:
        if name not in self._columns:
            self._columns[name] = np.zeros((self._storage.capacity, *shape), dtype)
        return self._columns[name]

    def _store_infos(self, slots: slice, infos: Infos) -> None:
        """Their numbers and numeric arrays. An absent key is stored as 0."""
        for name, column in self._columns.items():
            if name != COST_KEY:
                column[slots] = 0
        for slot, info in enumerate(infos, slots.start):
            for key, value in info.items():
                if isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf":
                    column = self._get_column(f"{_INFO_PREFIX}{key}", np.shape(value), np.float64)
                    column[slot] = value if column.shape[1:] == np.shape(value) else 0

    def _get_infos(self, slots: Any) -> Infos | None:
        if not self._checks["reads_info"]:
            return None
        columns = {
            name.removeprefix(_INFO_PREFIX): rows[slots] for name, rows in self._columns.items() if name != COST_KEY
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or None

    def _gather_goals(self, slots: np.ndarray, side: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The achieved goals (after the step, or before it at ``side=0``), desired goals and termination flags."""
        if self._goal_batch is None or len(self._goal_batch.indices) < len(slots):
            self._goal_batch = self._storage.new_batch(len(slots), [])
        batch, count = self._goal_batch, len(slots)
        batch.indices[:count] = slots
        self._gather_first_rows(batch, count)
        return batch.pairs[ACHIEVED][side][0][:count], batch.pairs[DESIRED][0][0][:count], batch.dones[:count, 0]

    def _gather_first_rows(self, batch: Batch, count: int) -> None:
        """Refill them with one-step transitions."""
        part = copy.copy(batch)
        part.targets = batch.targets._replace(slots=batch.indices[:count])
        self._storage.gather(part, 1, self.gamma, 1.0, math.inf)

    def _compute(self, name: str, achieved: np.ndarray, desired: np.ndarray, slots: Any) -> np.ndarray:
        assert self._functions
        shape = (len(achieved), *(self.observation_space[ACHIEVED].shape or ()))  # type: ignore[index]
        return self._functions.compute(
            name,
            achieved.reshape(shape),
            desired.reshape(len(desired), *self.observation_space[DESIRED].shape),  # type: ignore[index]
            self._get_infos(slots),
        )

    def _check_rewards(self, slots: slice, infos: Infos) -> None:
        """Relabeling is valid only if ``compute_reward`` reproduces the rewards that reach the agent."""
        assert self._functions
        checks, rewards = self._checks, self._storage.ring.rewards[slots]
        achieved, desired, terminations = self._gather_goals(np.arange(slots.start, slots.stop))

        def count_mismatches() -> int:
            if checks["reads_info"]:
                self._store_infos(slots, infos)
            errors = np.abs(self._compute(REWARD, achieved, desired, slots) - rewards)
            return int(np.count_nonzero(~(errors <= 1e-5 + 1e-4 * np.abs(rewards))))

        if (mismatch_count := count_mismatches()) and not checks["reads_info"]:
            checks["reads_info"] = True
            checks["reads_info"] = (count_with_infos := count_mismatches()) < mismatch_count
            mismatch_count = min(mismatch_count, count_with_infos)
        checks["step_count"] += len(rewards)
        checks["mismatch_count"] += mismatch_count
        if checks["mismatch_count"] > MAX_MISMATCH_COUNT + MAX_MISMATCH_FRACTION * checks["step_count"]:
            cause = self._functions.error or "does a wrapper change rewards or goals?"
            steps = f"{checks['mismatch_count']} of {checks['step_count']} steps"
            self._disable_hindsight(f"{REWARD}() did not give the reward of {steps} ({cause})")
        if not checks["reads_goal"]:  # a reward that is read from `info` alone cannot be recomputed
            at_goal, actual = (self._compute(REWARD, achieved, goals, slots) for goals in (achieved, desired))
            checks["reads_goal"] = bool((np.abs(at_goal - actual) > 0).any())
        if len(seen := checks["nonterminal_rewards"]) < 2:
            checks["nonterminal_rewards"] = sorted({*seen, *rewards[terminations == 0].tolist()})[:2]

    def _gather(self, batch: Batch, env: VecNormalize | None) -> None:
        relabels, (scale, limit) = self.relabels_goals and self._checks["reads_goal"], get_reward_scale_and_limit(env)
        goals = self._draw_goals(batch) if relabels else None
        self._storage.gather(batch, self.n_steps, self.gamma, scale, limit)
        if goals is not None:
            self._relabel_goals(batch, goals, scale, limit)
        if self.cost_multiplier:
            batch.rewards[:, 0] -= self.cost_multiplier * scale * self._sum_costs(batch)
        if env is not None:
            normalize_observations(batch, env)

    def _draw_goals(self, batch: Batch) -> np.ndarray:
        """Return new goals for the first rows of ``batch``, whose slots may change."""
        if is_ordered := self.prioritized or self._reserves or self.buffer_size == 1:
            shuffle_rows(self._stream, batch.indices, batch.weights)
        slots = batch.indices[: math.ceil(RELABELED_FRACTION * len(batch.indices))]
        goals = self._draw_future_goals(slots)
        if not (is_ordered or self._overrides("_get_samples")):
            self._replace_reached_goals(slots, goals)
        return goals

    def _draw_future_goals(self, slots: np.ndarray) -> np.ndarray:
        storage, future_slots = self._storage, np.empty_like(slots)
        draw_future(
            self._stream, storage.ring.endings, storage.n_envs, storage.head, MAX_GOAL_OFFSET, slots, future_slots
        )
        return self._gather_goals(future_slots)[0].copy()

    def _replace_reached_goals(self, slots: np.ndarray, goals: np.ndarray) -> None:
        """Redraw rows in place, towards ``MIN_UNREACHED_FRACTION`` whose goal was not reached before the action.

        Where the agent rarely moves an object, nearly every future goal is already reached, and rewards any action.
        """
        rows = self._is_reached(slots, goals).nonzero()[0][int((1 - MIN_UNREACHED_FRACTION) * len(slots)) :]
        if len(rows):
            draw_uniform(self._stream, self._storage.filled, candidates := np.repeat(rows, CANDIDATES_PER_ROW))
            new_goals = self._draw_future_goals(candidates)
            selected = (~self._is_reached(candidates, new_goals)).nonzero()[0][: len(rows)]
            slots[rows[: len(selected)]], goals[rows[: len(selected)]] = candidates[selected], new_goals[selected]

    def _is_reached(self, slots: np.ndarray, goals: np.ndarray) -> np.ndarray:
        initial_goals = self._gather_goals(slots, side=0)[0]
        return self._compute(REWARD, initial_goals, goals, slots) >= self._compute(REWARD, goals, goals, slots)

    def _relabel_goals(self, batch: Batch, goals: np.ndarray, scale: float, limit: float) -> None:
        """Relabeled rows get one-step returns, since the later actions were chosen for another goal."""
        assert self._functions
        count = len(goals)
        if self.n_steps > 1:
            self._gather_first_rows(batch, count)
        slots, achieved = batch.indices[:count], batch.pairs[ACHIEVED][1][0][:count]
        for stored, _ in batch.pairs[DESIRED]:
            stored[:count] = goals
        rewards = self._compute(REWARD, achieved, goals, slots)
        if not math.isfinite(rewards.sum()):
            raise UserError(
                f"{REWARD}() failed on a relabeled goal ({self._functions.error or 'not finite'}). Set hindsight=False."
            )
        batch.rewards[:count, 0] = np.minimum(np.maximum(rewards * scale, -limit), limit)
        # A stored termination belongs to the episode's last step, whose only future goal is the one that it achieved.
        dones = batch.dones[:count, 0]
        if self._functions.has_method(TERMINATED):
            dones[:] = np.fmax(dones, self._compute(TERMINATED, achieved, goals, slots))
        elif len(seen := self._checks["nonterminal_rewards"]) == 1:  # no episode has gone on after a success
            dones[rewards != seen[0]] = 1

    def _sum_costs(self, batch: Batch) -> np.ndarray:
        """The discounted sum over each row's n-step window."""
        costs, n_envs = self._get_column(COST_KEY), self.n_envs
        last_offsets = (batch.targets.last_slots - batch.indices) % len(costs) // n_envs
        offsets = np.arange(self.n_steps)
        windows = costs.take(batch.indices[:, None] + n_envs * offsets, mode="wrap")
        return (windows * (offsets <= last_offsets[:, None])) @ self.gamma**offsets

    def _get_slots_by_age(self) -> np.ndarray:
        return np.arange(self._storage.head - self._storage.filled, self._storage.head) % self._storage.capacity

    def get_state(self) -> dict[str, Any]:
        columns = {name: column[self._get_slots_by_age()] for name, column in self._columns.items()}
        return super().get_state() | {"columns": columns, "goal_checks": self._checks}

    def set_state(self, state: dict[str, Any]) -> None:
        columns = state.get("columns", {})
        if self.stores_costs and COST_KEY not in columns and len(state["storage"]["ring"]["rewards"]):
            raise UserError("max_cost needs the cost of each transition, and this buffer was saved without max_cost.")
        super().set_state(state)
        self._columns, self._checks = {}, self._checks | state.get("goal_checks", {})
        for name, rows in columns.items():
            self._get_column(name, rows.shape[1:], rows.dtype)[self._get_slots_by_age()] = rows

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"fields": state["fields"] | {"_functions": None, "_goal_batch": None}}
