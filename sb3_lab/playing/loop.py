"""The window's main loop, for any game."""

import os
import sys
from abc import ABC, abstractmethod

from sb3_lab_envs.drawing import pygame
from sb3_lab_envs.window import Window

INVISIBLE_DRIVERS = ("offscreen", "dummy")


class WindowGame(ABC):
    """What `play` shows in its window."""

    title: str
    fps: float
    is_asking = False  # While a question is up, Escape is its answer and does not quit.

    @abstractmethod
    def next_frame(self) -> pygame.Surface:
        """Advance by one frame, and return it."""

    @abstractmethod
    def handle(self, event: pygame.Event) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Release whatever the game holds."""


def has_display() -> bool:
    """Without one SDL falls back to an invisible driver, where a game would wait for ever."""
    chosen = os.environ.get("SDL_VIDEODRIVER")
    if sys.platform == "linux" and not (chosen or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False  # Searching anyway would print Wayland's complaints.
    try:
        pygame.display.init()
    except pygame.error:
        return False
    return bool(chosen) or pygame.display.get_driver() not in INVISIBLE_DRIVERS


def run_window(game: WindowGame) -> None:
    """Show the game until its window is closed or Escape is pressed."""
    window = Window(game.title, game.fps)
    try:
        while _process_frame(game, window):
            window.fps = game.fps
    finally:
        window.close()
        game.close()


def _process_frame(game: WindowGame, window: Window) -> bool:
    window.present(game.next_frame())
    for event in pygame.event.get():
        if event.type == pygame.QUIT or (get_key(event) == pygame.K_ESCAPE and not game.is_asking):
            return False
        game.handle(event)
    return True


def get_key(event: pygame.Event) -> int | None:
    return event.key if event.type == pygame.KEYDOWN else None


def is_click(event: pygame.Event) -> bool:
    return event.type == pygame.MOUSEBUTTONDOWN and event.button == pygame.BUTTON_LEFT
