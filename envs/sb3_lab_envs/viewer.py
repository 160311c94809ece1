"""Gymnasium's render modes, for any simulator. pygame is loaded when the first picture is drawn."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.error import ResetNeeded

from sb3_lab_envs.episodes import Episodes

if TYPE_CHECKING:
    from sb3_lab_envs.window import Window

MAX_GRID_ENVS = 64


class Viewer:
    def __init__(self, episodes: Episodes, mode: str | None) -> None:
        self._episodes, self._simulator, self._mode = episodes, episodes.simulator, mode
        modes = list(self._simulator.render_modes)
        if mode is not None and mode not in modes:
            raise ValueError(f"{self._simulator.title} has no render mode {mode!r}. Choose from: {', '.join(modes)}.")
        self.metadata: dict[str, Any] = {"render_modes": modes, "render_fps": self._simulator.render_fps}
        self._window: Window | None = None

    def render(self) -> tuple[Any, ...] | None:
        """One picture or text for each environment. In ``human`` mode every step has drawn itself already."""
        if self._mode in (None, "human"):
            return None
        self._require_reset()
        draw = self._simulator.text if self._mode == "ansi" else self._simulator.picture
        return tuple(draw(env_index) for env_index in range(self._simulator.lanes))

    def render_grid(self) -> np.ndarray:
        """One picture of the environments side by side."""
        from sb3_lab_envs.drawing import grid

        self._require_reset()
        return grid([self._simulator.picture(env_index) for env_index in range(self._simulator.lanes)[:MAX_GRID_ENVS]])

    def refresh(self) -> None:
        if self._mode == "human":
            self.show()

    def show(self) -> None:
        from sb3_lab_envs.window import Window

        if self._window is None:
            self._window = Window(self._simulator.title, self.metadata["render_fps"])
        if not self._window.dismissed:
            self._window.show(self.render_grid())

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None

    def _require_reset(self) -> None:
        if not self._episodes.begun:
            raise ResetNeeded("Call reset() before render().")
