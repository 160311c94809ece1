"""A pygame window that shows pictures at a steady rate."""

import numpy as np

from sb3_lab_envs.drawing import pygame, to_surface


class Window:
    """Opens at the first picture. Once the user has closed it, it is ``dismissed`` and stays shut."""

    def __init__(self, title: str, fps: float) -> None:
        self.title, self.fps = title, fps
        self.dismissed = False
        self._clock = pygame.time.Clock()

    def show(self, picture: np.ndarray) -> None:
        self.present(to_surface(picture))
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self.dismissed = True
            self.close()

    def present(self, surface: pygame.Surface) -> None:
        """Show a surface and wait out the frame, leaving the events to the caller."""
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != surface.get_size():
            screen = self._open(surface.get_size())
        screen.blit(surface)
        pygame.display.flip()
        self._clock.tick(self.fps)

    def close(self) -> None:
        pygame.display.quit()

    def _open(self, size: tuple[int, int]) -> pygame.Surface:
        pygame.display.init()
        pygame.display.set_caption(self.title)
        return pygame.display.set_mode(size)
