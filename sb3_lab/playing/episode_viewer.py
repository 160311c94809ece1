"""Shows a trained agent's episodes in any environment with the ``rgb_array`` render mode."""

from typing import Any

import numpy as np

from sb3_lab.common.evaluation import MaskedAgent, MaskTracker
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.playing.loop import WindowGame, get_key
from sb3_lab.runs.factory.env_stack import make_env
from sb3_lab_envs.drawing import pygame, render_text, to_surface

MIN_SIDE, MIN_WIDTH, BAR_HEIGHT, MAX_SPEED = 480, 400, 52, 64
BACKGROUND, TEXT, FAINT = (20, 28, 52), (238, 234, 222), (160, 170, 198)
KEYS = "Space pause    Up/Down speed    N new    Esc quit"


class EpisodeViewer(WindowGame):
    def __init__(self, agent: Any, config: Config, seed: int | None) -> None:
        self._env = MaskTracker(make_env(config, 1, seed, training=False, render_mode="rgb_array"))
        metadata = self._env.get_attr("metadata")[0]
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise UserError(f"{config.env} has no 'rgb_array' render mode to watch. `evaluate` can still score it.")
        self._agent = MaskedAgent(agent, self._env)
        self.title, self.fps = f"{config.algo} on {config.env}", metadata.get("render_fps") or 30
        self.speed, self.paused = 1, False
        self.returns: list[float] = []
        self._start_episode()

    def _start_episode(self) -> None:
        self._observations, self._episode_return, self._delay_frames = self._env.reset(), 0.0, 1
        self._state, self._episode_start = None, np.ones(self._env.num_envs, bool)
        self._frame = self._capture_frame()

    def handle(self, event: pygame.Event) -> None:
        match get_key(event):
            case pygame.K_SPACE:
                self.paused = not self.paused
            case pygame.K_UP:
                self.speed = min(2 * self.speed, MAX_SPEED)
            case pygame.K_DOWN:
                self.speed = max(self.speed // 2, 1)
            case pygame.K_n:
                self._start_episode()

    def next_frame(self) -> pygame.Surface:
        if self._delay_frames:
            self._delay_frames -= 1
        elif not self.paused and all(self._step() for _ in range(self.speed)):
            self._frame = self._capture_frame()
        return self._add_status_bar(self._frame)

    def close(self) -> None:
        self._env.close()

    def _step(self) -> bool:
        """Return whether the episode continues. Its last frame is shown for a second."""
        actions, self._state = self._agent.predict(
            self._observations, state=self._state, episode_start=self._episode_start, deterministic=True
        )
        self._observations, rewards, self._episode_start, infos = self._env.step(actions)
        self._episode_return += rewards.mean()
        if "episode" not in infos[0]:
            return True
        self.returns.append(infos[0]["episode"]["r"])
        print(f"Episode {len(self.returns)}: return {self.returns[-1]:.2f} in {infos[0]['episode']['l']:,} steps")
        self._episode_return, self._delay_frames = 0.0, round(self.fps / self.speed)
        return False

    def _capture_frame(self) -> pygame.Surface:
        picture = np.asarray(self._env.get_images()[0], np.uint8)[..., :3]
        return pygame.transform.scale_by(to_surface(picture), max(1, MIN_SIDE // max(picture.shape)))

    def _add_status_bar(self, picture: pygame.Surface) -> pygame.Surface:
        screen = pygame.Surface((max(picture.get_width(), MIN_WIDTH), picture.get_height() + BAR_HEIGHT))
        screen.fill(BACKGROUND)
        screen.blit(picture, picture.get_rect(midtop=screen.get_rect().midtop))
        screen.blit(render_text(self._format_status(), 24, TEXT), (12, picture.get_height() + 8))
        screen.blit(render_text(KEYS, 20, FAINT), (12, picture.get_height() + 31))
        return screen

    def _format_status(self) -> str:
        last = f"    Last {self.returns[-1]:.1f}" if self.returns else ""
        pace = "    Paused" if self.paused else f"    Speed x{self.speed}" * (self.speed > 1)
        return f"Return {self._episode_return:.1f}{last}{pace}"
