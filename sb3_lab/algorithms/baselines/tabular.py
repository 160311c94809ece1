"""Q-learning on a table."""

from typing import Any

from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule

from sb3_lab.algorithms.baselines.q_table import q_learning_update
from sb3_lab.algorithms.baselines.table_agent import TableAgent, TableTransitions
from sb3_lab.errors import UserError

FALLING_RATE = LinearSchedule(0.2, 0.0, 1.0)


class TabularQ(TableAgent):
    """Tabular one-step Q-learning from parallel environments. See `TableAgent` for the other arguments."""

    def __init__(
        self,
        policy: Any = None,
        env: GymEnv | str | None = None,
        learning_rate: float | Schedule = FALLING_RATE,
        device: Any = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(env, learning_rate=learning_rate, **settings)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        if not 0 <= (rate := self.lr_schedule(1.0)) <= 1:
            raise UserError(f"A table's learning_rate must be between 0 and 1, not {rate}.")

    def _update(self, transitions: TableTransitions) -> None:
        rate = self.lr_schedule(self._current_progress_remaining)
        q_learning_update(self.q_values, *transitions[:-1], float(self.gamma), rate)
        self._n_updates += 1

    def dump_logs(self) -> None:
        self.logger.record("train/learning_rate", self.lr_schedule(self._current_progress_remaining))
        super().dump_logs()
