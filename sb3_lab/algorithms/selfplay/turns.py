"""Builds replay transitions from the moves of all seats. Each transition ends at a later turn."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sb3_lab.algorithms.selfplay.turn_based import TurnBasedEnv
from sb3_lab.common.utils.arrays import tree_map

MAX_PENDING_MOVES = 128  # moves of one seat. They then go to the buffer as a truncated episode.


class Step(NamedTuple):
    """A row for each environment. From ``reached`` on it concerns whichever seat the transition leads to."""

    observations: Any
    actions: np.ndarray
    reached: Any
    rewards: np.ndarray
    dones: np.ndarray
    truncations: np.ndarray
    masks: np.ndarray | None = None


class RoundRobinBuilder:
    """For seats that move in order. A move leads to the same seat's next turn, and each seat has its own columns."""

    def __init__(self, env: TurnBasedEnv) -> None:
        self._seats = env.n_seats
        self._open: list[Any] = []  # (observations, actions) of the seats that have not moved again, oldest first
        self._closed: list[Any] = []

    def record(self, movers: np.ndarray, step: Step) -> Iterator[Step]:
        self._open.append([step.observations, step.actions])
        if len(self._open) == self._seats:
            self._closed.append([*self._open.pop(0), *step[2:6]])
        if len(self._closed) == self._seats:
            seats, self._closed = self._closed, []
            yield Step(*(tree_map(lambda *parts: np.concatenate(parts), *field) for field in zip(*seats, strict=True)))

    def get_state(self) -> dict[str, Any]:
        return {"open": self._open, "closed": self._closed}

    def set_state(self, state: dict[str, Any]) -> None:
        self._open, self._closed = list(state["open"]), list(state["closed"])


class _QueuedBuilder:
    """Seats move in any order, so each environment's transitions queue until all have one for the buffer.

    A transition waits as the bytes of one record. ``_pending`` has those of each seat that are not yet ready to queue.
    """

    def __init__(self, env: TurnBasedEnv, example: Step) -> None:
        self._env, self._example = env, example
        fields = [(name, part.dtype, part.shape[1:]) for name, part in _iter_fields(example)]
        self._record = np.dtype(fields, align=True)
        self._queues: list[deque[bytes]] = [deque() for _ in range(env.num_envs)]
        self._pending: list[list[list[bytes]]] = [[[] for _ in range(env.n_seats)] for _ in self._queues]

    def _pack(self, step: Step) -> np.ndarray:
        records = np.zeros(self._env.num_envs, self._record)
        for name, part in _iter_fields(step):
            records[name] = part
        return records

    def _unpack(self, rows: Any) -> np.ndarray:
        return np.frombuffer(bytearray().join(rows), self._record)

    def _pop_ready(self) -> Iterator[Step]:
        while all(self._queues):
            records = self._unpack([queue.popleft() for queue in self._queues])
            parts = iter([records[name].copy() for name in self._record.names or ()])
            yield Step(*(tree_map(lambda _, parts=parts: next(parts), field) for field in self._example))

    def _get_record_lists(self) -> list[Any]:
        return [*self._queues, *(rows for seats in self._pending for rows in seats)]

    def get_state(self) -> dict[str, Any]:
        rows = self._unpack(row for rows in self._get_record_lists() for row in rows)
        return {"rows": rows.view(np.uint8), "counts": np.array(list(map(len, self._get_record_lists())))}

    def set_state(self, state: dict[str, Any]) -> None:
        saved = iter(np.array(state["rows"]).view(self._record))
        for rows, count in zip(self._get_record_lists(), state["counts"].tolist(), strict=True):
            rows.clear()
            rows.extend(next(saved).tobytes() for _ in range(count))


class EpisodeBuilder(_QueuedBuilder):
    """A move leads to the same seat's next turn. A seat's episode stays in one piece, as n-step returns need."""

    def __init__(self, env: TurnBasedEnv, example: Step) -> None:
        super().__init__(env, example)
        self._last_moves = np.zeros((env.n_seats, env.num_envs), self._record)
        self._has_moved = np.zeros(self._last_moves.shape, bool)

    def record(self, movers: np.ndarray, step: Step) -> Iterator[Step]:
        envs, seats, records = np.arange(len(movers)), self._env.seats, self._pack(step)
        self._last_moves[movers, envs], self._has_moved[movers, envs] = records, True
        _copy_moves(self._last_moves[seats, envs], records)
        for index in self._has_moved[seats, envs].nonzero()[0].tolist():
            held = self._pending[index][seats[index]]
            if is_cut := len(held) >= MAX_PENDING_MOVES and not step.dones[index]:
                records["dones"][index] = records["truncations"][index] = True
            held.append(records[index].tobytes())
            if is_cut or step.dones[index]:
                self._queues[index].extend(held)
                held.clear()
        return self._pop_ready()

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"last_moves": self._last_moves.view(np.uint8), "has_moved": self._has_moved}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._last_moves.view(np.uint8)[...], self._has_moved[...] = state["last_moves"], state["has_moved"]


class NegamaxBuilder(_QueuedBuilder):
    """For a duel. A move leads to the *other* seat's next turn, and earns all that its own seat gains until then."""

    def record(self, movers: np.ndarray, step: Step) -> Iterator[Step]:
        hands_over = step.dones | (self._env.seats != movers)
        if hands_over.all() and not any(self._get_record_lists()):
            return iter([step])
        records = self._pack(step)
        for index, seat in enumerate(movers.tolist()):
            held = self._pending[index][seat]
            held.append(records[index].tobytes())
            if hands_over[index]:
                moves = self._unpack(held)
                ended = np.repeat(moves[-1:], len(moves))
                _copy_moves(moves, ended)
                ended["rewards"] = moves["rewards"][::-1].cumsum()[::-1]
                self._queues[index].extend(row.tobytes() for row in ended)
                held.clear()
        return self._pop_ready()


def _iter_fields(step: Step) -> Iterator[tuple[str, np.ndarray]]:
    for name, field in zip(step._fields, step, strict=True):
        if isinstance(field, dict):
            yield from ((f"{name}/{key}", part) for key, part in field.items())
        elif field is not None:
            yield name, field


def _copy_moves(source: np.ndarray, target: np.ndarray) -> None:
    """Copy the observation and action fields only."""
    for name in source.dtype.names or ():
        if name.startswith(("observations", "actions")):
            target[name] = source[name]
