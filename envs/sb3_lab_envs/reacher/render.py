"""The arm in perspective, drawn from its observation, far things first, at twice the size for smooth edges."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_lab_envs.drawing import Colour, make_vertical_gradient, pygame, render_text, to_array
from sb3_lab_envs.reacher import dynamics, rules

SIDE, ZOOM = 400, 2
FLOOR_Y, FLOOR_RADIUS, LIMB_RADIUS = -14.5, 13.0, 0.5
EYE, LOOKING_AT, FOCAL_LENGTH = np.array([9.0, 14.0, 46.0]), np.array([0.0, -6.5, 0.0]), 1.55 * SIDE * ZOOM

SKY_TOP, SKY_BOTTOM, FLOOR, FLOOR_LINE, SHADOW = (22, 28, 44), (54, 66, 92), (84, 98, 126), (98, 113, 142), (56, 66, 90)
ORBIT, LIMB, JOINT, HAND, TEXT = (104, 122, 156), (226, 230, 238), (250, 164, 60), (72, 156, 255), (226, 232, 244)
GOAL_IDLE, GOAL_LIT = (150, 176, 170), (70, 255, 120)

Part = tuple[float, Callable[[pygame.Surface], Any]]  # Its depth, and how to draw it.


def _compute_camera_axes() -> np.ndarray:
    """Rows: right, down, forward."""
    forward = (LOOKING_AT - EYE) / np.linalg.norm(LOOKING_AT - EYE)
    right = np.cross(forward, (0, 1, 0)) / np.hypot(forward[0], forward[2])
    return np.array([right, np.cross(forward, right), forward])


CAMERA = _compute_camera_axes()


def picture(observation: np.ndarray, score: float) -> np.ndarray:
    shoulder, elbow, hand = _compute_joints(observation)
    goal = observation[26:29].astype(float)
    canvas = _make_stage().copy()
    _draw_shadows(canvas, shoulder, elbow, hand, goal)
    glow = GOAL_LIT if rules.is_touching(tuple(hand), tuple(goal)) else GOAL_IDLE
    parts = [_limb(shoulder, elbow), _limb(elbow, hand), _ball(shoulder, 0.9, JOINT), _ball(elbow, 0.75, JOINT)]
    parts += [_ball(hand, rules.HAND_RADIUS, HAND), _ball(goal, rules.GOAL_RADIUS, glow, opacity=150)]
    for _, draw in sorted(parts, key=lambda part: -part[0]):
        draw(canvas)
    screen = pygame.transform.smoothscale(canvas, (SIDE, SIDE))
    screen.blit(render_text(f"Score {score:.2f}", 28, TEXT), (12, 10))
    return to_array(screen)


def _compute_joints(observation: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    shoulder = np.array(dynamics.SHOULDER)
    elbow = shoulder + (observation[0:3] - shoulder) * dynamics.A_LENGTH / dynamics.A_CENTRE
    return shoulder, elbow, elbow + (observation[13:16] - elbow) * dynamics.B_LENGTH / dynamics.B_CENTRE


def _compute_depth(points: np.ndarray) -> Any:
    return (points - EYE) @ CAMERA[2]


def _project(points: np.ndarray) -> Any:
    """World points ``[..., 3]`` to lists of canvas coordinates."""
    in_camera = (points - EYE) @ CAMERA.T
    return (SIDE * ZOOM / 2 + FOCAL_LENGTH * in_camera[..., :2] / in_camera[..., 2:]).tolist()


def _make_ring(x: float, y: float, z: float, radius: float) -> list[list[float]]:
    """A level circle, projected."""
    angles = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    return _project(np.column_stack([x + radius * np.sin(angles), np.full(72, y), z + radius * np.cos(angles)]))


@functools.cache
def _make_stage() -> pygame.Surface:
    stage = make_vertical_gradient((SIDE * ZOOM, SIDE * ZOOM), SKY_TOP, SKY_BOTTOM)
    pygame.draw.polygon(stage, FLOOR, _make_ring(0, FLOOR_Y, 0, FLOOR_RADIUS))
    for offset in range(-12, 13, 3):
        half = np.sqrt(FLOOR_RADIUS**2 - offset**2)
        ends = np.array([[offset, FLOOR_Y, -half], [offset, FLOOR_Y, half]])
        for line in (ends, ends[:, ::-1]):
            pygame.draw.lines(stage, FLOOR_LINE, False, _project(line), ZOOM)
    pygame.draw.lines(stage, ORBIT, True, _make_ring(0, rules.GOAL_HEIGHT, 0, rules.GOAL_ORBIT), ZOOM)
    return stage


def _draw_shadows(canvas: pygame.Surface, *points: np.ndarray) -> None:
    shoulder, elbow, hand, goal = (np.array([point[0], FLOOR_Y, point[2]]) for point in points)
    for centre, radius in ((shoulder, 0.9), (elbow, 0.75), (hand, rules.HAND_RADIUS), (goal, rules.GOAL_RADIUS)):
        pygame.draw.polygon(canvas, SHADOW, _make_ring(centre[0], FLOOR_Y, centre[2], radius))
    for ends in ((shoulder, elbow), (elbow, hand)):
        _draw_rod(canvas, SHADOW, *ends, radius=0.6 * LIMB_RADIUS)


def _draw_rod(canvas: pygame.Surface, colour: Any, start: np.ndarray, end: np.ndarray, radius: float) -> None:
    sideways = np.cross(end - start, start - EYE)
    sideways *= radius / max(float(np.linalg.norm(sideways)), 1e-9)
    corners = np.array([start + sideways, end + sideways, end - sideways, start - sideways])
    pygame.draw.polygon(canvas, colour, _project(corners))


def _limb(start: np.ndarray, end: np.ndarray) -> Part:
    def draw(canvas: pygame.Surface) -> None:
        for width, light in ((1.0, 0.55), (0.75, 0.8), (0.4, 1.0)):
            _draw_rod(canvas, [int(light * part) for part in LIMB], start, end, width * LIMB_RADIUS)

    return max(_compute_depth(start), _compute_depth(end)) + 0.01, draw  # Behind the balls at both of its ends.


def _ball(centre: np.ndarray, radius: float, colour: Colour, opacity: int = 255) -> Part:
    depth = _compute_depth(centre)
    sprite = _make_sphere(round(FOCAL_LENGTH * radius / depth), colour, opacity)
    # A translucent ball counts from its near side, so that whatever is inside it is tinted.
    nearest = depth - radius if opacity < 255 else depth
    return nearest, lambda canvas: canvas.blit(sprite, sprite.get_rect(center=_project(centre)))


@functools.cache
def _make_sphere(radius: int, colour: Colour, opacity: int) -> pygame.Surface:
    y, x = (np.mgrid[-radius:radius, -radius:radius] + 0.5) / radius
    facing = np.sqrt(np.maximum(1 - x * x - y * y, 0))
    lit = np.maximum(-0.35 * x - 0.6 * y + 0.72 * facing, 0)[..., None]
    shade = np.minimum(np.array(colour) * (0.5 + 0.5 * lit) + 110 * lit**30, 255)
    pixels = np.dstack([shade, opacity * (facing > 0)]).astype(np.uint8)
    return pygame.image.frombytes(pixels.tobytes(), (2 * radius, 2 * radius), "RGBA")
