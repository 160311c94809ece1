"""Flappy Bird's window for a human player."""

from typing import Any

import gymnasium as gym

from sb3_lab.errors import as_user_error
from sb3_lab.playing.loop import WindowGame, get_key, is_click
from sb3_lab.playing.request import PlayRequest
from sb3_lab_envs.drawing import pygame, render_outlined_text, to_surface
from sb3_lab_envs.flappy.render import INK, WHITE

ZOOM = 1.25
FLAP_KEYS = (pygame.K_SPACE, pygame.K_UP)
INPUT_LOCK_FRAMES = 12  # After a crash, so that a late flap does not start the next game.


def open_window(request: PlayRequest) -> WindowGame | None:
    """Return None if an agent plays, which selects the generic episode viewer."""
    if request.trained or request.watch:
        return None
    request.validate_no_seats()
    with as_user_error("Flappy Bird"):
        return FlappyGame(request.seed, request.env_kwargs)


class FlappyGame(WindowGame):
    title = "Flappy Bird"

    def __init__(self, seed: int | None, kwargs: dict[str, Any]) -> None:
        kwargs = {"score_limit": None, **kwargs, "render_mode": "rgb_array"}
        self.env = gym.make("sb3_lab/FlappyBird-v0", **kwargs)
        self.fps = self.env.metadata["render_fps"]
        self.best = 0
        self._start_game(seed)

    def _start_game(self, seed: int | None = None) -> None:
        self.observation, _ = self.env.reset(seed=seed)
        self.score, self.flying, self.ended = 0, False, False
        self._flap, self._locked_frames = False, 0

    def handle(self, event: pygame.Event) -> None:
        if get_key(event) == pygame.K_n:
            self._start_game()
        elif get_key(event) == pygame.K_p or event.type == pygame.WINDOWFOCUSLOST:
            self.flying = False
        elif (get_key(event) in FLAP_KEYS or is_click(event)) and not self._locked_frames:
            if self.ended:
                self._start_game()
            self.flying = self._flap = True

    def next_frame(self) -> pygame.Surface:
        self._locked_frames = max(0, self._locked_frames - 1)
        if self.flying:
            self._step_env()
        picture: Any = self.env.render()
        screen = pygame.transform.smoothscale_by(to_surface(picture), ZOOM)
        for text, size, y in [] if self.flying else self._get_captions():
            line = render_outlined_text(text, size, WHITE, INK)
            screen.blit(line, line.get_rect(center=(screen.get_width() // 2, y)))
        return screen

    def _step_env(self) -> None:
        self.observation, _, terminated, truncated, info = self.env.step(int(self._flap))
        self._flap, self.score, self.best = False, info["score"], max(self.best, info["score"])
        if terminated or truncated:
            self.flying, self.ended, self._locked_frames = False, True, INPUT_LOCK_FRAMES

    def _get_captions(self) -> list[tuple[str, int, int]]:
        keys = ("P pauses     Esc quits", 24, 606)
        if not self.ended:
            return [("Get ready", 56, 170), ("Press Space to flap", 34, 562), keys]
        result = f"Score {self.score}     Best {self.best}"
        return [("Game over", 56, 170), (result, 34, 220), ("Press Space to play again", 34, 562), keys]
