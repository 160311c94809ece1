"""The protocol between a game and the three environment adapters."""

import warnings
from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

RUNNING, TERMINATED, TRUNCATED = 0, 1, 2


class Simulator(ABC):
    """Many independent games, stepped together by numba kernels that write their results into arrays.

    ``lanes`` is the number of environments, and environment ``i`` is row ``i`` of every array. The simulator reuses
    the arrays, and the adapters return copies.

    - ``observations``: ``[lanes, ...]``, or a dict of such, up to date after ``start`` and ``advance``.
      An ``action_mask`` key also gives the adapters ``action_masks()``.
    - ``rewards``: float64 ``[lanes]``, of the last ``advance``.
    - ``endings``: uint8 ``[lanes]``: ``RUNNING``, ``TERMINATED`` or ``TRUNCATED``.
    - ``streams``: uint64 ``[lanes]``, the only source of randomness (see ``streams.py``).
    - ``info`` and ``final_info``: names to ``[lanes]`` arrays, reported at every step and at an episode's last.
    """

    title: ClassVar[str]
    render_fps: ClassVar[int]
    render_modes: ClassVar[tuple[str, ...]] = ("human", "rgb_array")
    stacked_frames: int = 1

    def __init__(self, lanes: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.lanes = validate_integer("The number of environments", lanes, least=1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.observations: Any = create_empty_array(observation_space, self.lanes)
        self.rewards = np.zeros(lanes)
        self.endings = np.zeros(lanes, np.uint8)
        self.streams = np.zeros(lanes, np.uint64)
        self.info: dict[str, np.ndarray] = {}
        self.final_info: dict[str, np.ndarray] = {}

    @abstractmethod
    def start(self, env_indices: np.ndarray, options: dict[str, Any] | None = None) -> None:
        """Start new episodes in ``env_indices`` (int64), whose ``endings`` are already ``RUNNING``."""

    @abstractmethod
    def advance(self, actions: np.ndarray) -> None:
        """Play one action in every running environment. One that has ended is unchanged, with reward 0.

        ``actions`` is ``[lanes, *action_space.shape]``: int64 and inside the space, or float64 and finite.
        """

    @abstractmethod
    def picture(self, env_index: int) -> np.ndarray:
        """Render an environment, as uint8 ``[height, width, 3]``. Import pygame here and no earlier."""

    def text(self, env_index: int) -> str:
        """Describe an environment in text, if ``render_modes`` holds ``"ansi"``."""
        raise NotImplementedError(f"{self.title} has no text form.")

    def get_state(self) -> dict[str, Any]:
        """Copy every array attribute and observation. Override this if any state is stored elsewhere."""
        return {name: array.copy() for name, array in self._arrays().items()}

    def set_state(self, state: dict[str, Any]) -> None:
        arrays = self._arrays()
        for name, array in arrays.items():
            if name not in state or np.shape(state[name]) != array.shape:
                raise ValueError(
                    f"State mismatch: saved {name} has shape {np.shape(state.get(name, ()))}, expected {array.shape}."
                )
        for name, array in arrays.items():
            array[...] = state[name]

    def _arrays(self) -> dict[str, np.ndarray]:
        named = dict(vars(self))
        for group in ("observations", "info", "final_info"):
            if isinstance(named[group], dict):
                named |= {f"{group}.{key}": array for key, array in named[group].items()}
        arrays = {name: value for name, value in named.items() if isinstance(value, np.ndarray)}
        # Records travel as bytes, since tensor files hold plain arrays only.
        return {name: array.view(np.uint8) if array.dtype.names else array for name, array in arrays.items()}


def validate_integer(name: str, value: Any, least: int) -> int:
    """Check a count given by the user. ``1e6`` counts as whole."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_integer or not least <= value < 2**63:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def ignore_options(title: str, options: dict[str, Any] | None) -> None:
    """Warn rather than raise, since Gymnasium lets wrappers pass their own options down."""
    if options:
        warnings.warn(f"{title} takes no reset options, and ignores {', '.join(map(str, options))}.", stacklevel=2)
