"""Requesting actions from any agent with Stable-Baselines3's ``predict``, for a seat in several games at once."""

import inspect
from annotationlib import Format
from collections.abc import Sequence
from typing import Any

import numpy as np

type AgentStates = dict[int, Any]
"""One game's ``state`` from ``predict``, by seat. The game clears it when it restarts."""


def accepts_keyword(agent: Any, name: str, default: bool = False) -> bool:
    """Whether ``agent.predict`` takes ``name``. ``**kwargs`` are followed up the MRO; past its end, ``default``."""
    inherited = (base.predict for base in type(agent).__mro__ if "predict" in vars(base))  # type: ignore[attr-defined]
    for predict in (agent.predict, *inherited):
        parameters = inspect.signature(predict, annotation_format=Format.STRING).parameters
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return default


class SeatPredictor:
    """Passes ``action_masks``, ``state`` and ``episode_start`` to every agent that accepts them.

    The states belong to the games, so one predictor can serve any number of seats and games.
    """

    def __init__(self, agent: Any) -> None:
        self.agent, self._is_stateful = agent, False
        self._accepts_masks = accepts_keyword(agent, "action_masks")
        self._accepts_episode_start = accepts_keyword(agent, "episode_start", default=True)

    def predict(
        self, observations: Any, masks: np.ndarray | None, states: Sequence[AgentStates], seats: Sequence[int]
    ) -> np.ndarray:
        """Return a deterministic action for each row, and update ``states[row][seats[row]]``."""
        starts = np.array([seat not in game for game, seat in zip(states, seats, strict=True)])
        if not self._is_stateful and all(game.get(seat) is None for game, seat in zip(states, seats, strict=True)):
            actions, state = self._predict_batch(observations, masks, None, starts)
            if state is None:
                for game, seat in zip(states, seats, strict=True):
                    game[seat] = None
                return actions
            self._is_stateful = True
        rows = []  # A state is opaque and has no standard batch axis, so each game is a batch of one.
        for index, (game, seat) in enumerate(zip(states, seats, strict=True)):
            observation, mask, start = _select_row((observations, masks, starts), index)
            actions, game[seat] = self._predict_batch(observation, mask, game.get(seat), start)
            rows.append(actions)
        return np.concatenate(rows)

    def _predict_batch(
        self, observations: Any, masks: np.ndarray | None, state: Any, episode_start: np.ndarray
    ) -> tuple[np.ndarray, Any]:
        kwargs = {} if state is None else {"state": state}
        if self._accepts_episode_start:
            kwargs["episode_start"] = episode_start
        if self._accepts_masks and masks is not None:
            kwargs["action_masks"] = np.asarray(masks, bool)
        actions, state = self.agent.predict(observations, deterministic=True, **kwargs)
        return np.asarray(actions), state


def _select_row(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {key: _select_row(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_select_row(part, index) for part in batch)
    return None if batch is None else batch[index : index + 1]
