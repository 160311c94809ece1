"""What the three adapters share: seeding, starting and timing episodes, fresh copies of results, and state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded

from sb3_lab_envs.actions import ActionReader
from sb3_lab_envs.simulator import RUNNING, TRUNCATED, Simulator, validate_integer
from sb3_lab_envs.streams import make_stream


class Episodes:
    """Runs episodes in a simulator. ``max_steps`` truncates them, on top of the game's own limits."""

    def __init__(self, simulator: Simulator, max_steps: int | None = None) -> None:
        self.simulator = simulator
        self.actions = ActionReader(simulator.action_space, simulator.lanes)
        self.all_indices = np.arange(simulator.lanes)
        self.begun = False
        self._max_steps = None if max_steps in (None, -1) else validate_integer("max_episode_steps", max_steps, least=1)
        self._steps = 0
        self._started_at = np.zeros(simulator.lanes, np.int64)
        self._keyed = isinstance(simulator.observations, dict)
        simulator.streams[:] = np.random.SeedSequence().generate_state(simulator.lanes, np.uint64)

    @property
    def has_masks(self) -> bool:
        return self._keyed and "action_mask" in self.simulator.observations

    def seed(self, seeds: Sequence[int | None]) -> None:
        """Restart the random stream of each environment whose seed is not ``None``."""
        if len(seeds) != self.simulator.lanes:
            raise ValueError(f"Got {len(seeds)} seeds for {self.simulator.lanes} environments.")
        for env_index, seed in enumerate(seeds):
            if seed is not None:
                self.simulator.streams[env_index] = make_stream(validate_integer("A seed", seed, least=0))

    def start(self, env_indices: np.ndarray, options: dict[str, Any] | None = None) -> None:
        endings = self.simulator.endings
        before, endings[env_indices] = endings[env_indices], RUNNING
        try:
            self.simulator.start(env_indices, options or None)
        except Exception:  # Refused options must not bring a finished game back to life.
            endings[env_indices] = before
            raise
        self._started_at[env_indices] = self._steps
        self.begun = True

    def advance(self, actions: np.ndarray) -> None:
        """Play ``actions``, which ``self.actions`` has read."""
        if not self.begun:
            raise ResetNeeded("Call reset() before step().")
        self.simulator.advance(actions)
        self._steps += 1
        if self._max_steps:
            endings = self.simulator.endings
            endings[(self.lengths(self.all_indices) >= self._max_steps) & (endings == RUNNING)] = TRUNCATED

    def get_ended_indices(self) -> np.ndarray:
        return self.simulator.endings.nonzero()[0]

    def lengths(self, env_indices: np.ndarray) -> np.ndarray:
        return self._steps - self._started_at[env_indices]

    def observations(self) -> Any:
        batch = self.simulator.observations
        return {key: part.copy() for key, part in batch.items()} if self._keyed else batch.copy()

    def observation(self, env_index: int) -> Any:
        batch = self.simulator.observations
        return {key: part[env_index].copy() for key, part in batch.items()} if self._keyed else batch[env_index].copy()

    def masks(self) -> np.ndarray:
        """The legal actions, bool ``[n_envs, actions]``."""
        return self.simulator.observations["action_mask"].astype(bool)

    def info(self, env_index: int) -> dict[str, Any]:
        simulator = self.simulator
        columns = simulator.info | simulator.final_info if simulator.endings.item(env_index) else simulator.info
        info = {}
        for key in columns:
            info[key] = columns[key].item(env_index)
        return info

    def get_state(self) -> dict[str, Any]:
        return {"simulator": self.simulator.get_state(), "lengths": self.lengths(self.all_indices), "begun": self.begun}

    def set_state(self, state: dict[str, Any]) -> None:
        self.simulator.set_state(state["simulator"])
        self._started_at[:] = self._steps - state["lengths"]
        self.begun = state["begun"]
