"""One game as a GIF or a video, for any environment that renders to an array."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from sb3_lab.common.evaluation import play_episodes
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.scoring import separate_randomness
from sb3_lab.runs.factory.building import make_env
from sb3_lab.storage.atomic import atomic_path, atomic_write

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv")
MAX_VIDEO_FRAMES = 10_000
MAX_GIF_FRAMES = 1_000  # Pillow holds a GIF's frames in memory
GIF_SIDE, GIF_LAST_FRAME_MS = 640, 1500
AddFrame = Callable[[np.ndarray], None]


class _RecordingEnded(Exception):
    pass


class FrameRecorder(gym.Wrapper):
    """Records from inside the other wrappers, where it sees skipped frames, and the last one before the reset."""

    renders_frames = True
    _add_frame: AddFrame
    _frames_left = 0

    def record(self, add_frame: AddFrame, max_frames: int) -> None:
        self._add_frame, self._frames_left = add_frame, max_frames

    def reset(self, **kwargs: Any) -> Any:
        return self._capture_frame(self.env.reset(**kwargs))

    def step(self, action: Any) -> Any:
        result = self._capture_frame(self.env.step(action))
        if result[2] or result[3]:
            raise _RecordingEnded
        return result

    def _capture_frame(self, result: Any) -> Any:
        frame: Any = self.env.render()
        if np.ndim(frame) != 3:
            raise UserError(
                f"render() gives no picture in mode 'rgb_array': shape {np.shape(frame)}, expected (height, width, 3)."
            )
        self._add_frame(np.ascontiguousarray(frame, dtype=np.uint8))
        self._frames_left -= 1
        if not self._frames_left:
            raise _RecordingEnded
        return result


def _check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".gif", *VIDEO_SUFFIXES):
        raise UserError(f"Cannot tell a video format from {path}. End its name in .gif, {', '.join(VIDEO_SUFFIXES)}.")


def record_game(agent: Any, config: Config, path: Path, seed: int, max_frames: int = MAX_VIDEO_FRAMES) -> None:
    """Record one episode, or its beginning if it is longer than ``max_frames`` or than the format allows."""
    _check_suffix(path)
    is_gif = path.suffix.lower() == ".gif"
    recorded = config.changed(env_wrapper=[FrameRecorder, *config.as_dict()["env_wrapper"]])
    with contextlib.closing(make_env(recorded, 1, seed, training=False)) as env:
        metadata = env.get_attr("metadata")[0]
        if "rgb_array" not in metadata.get("render_modes", ()):
            raise UserError(f"{config.env} has no 'rgb_array' render mode, so it cannot be recorded.")
        with (_open_gif if is_gif else _open_video)(path, metadata.get("render_fps") or 30) as add_frame:
            env.env_method("record", add_frame, min(max_frames, MAX_GIF_FRAMES) if is_gif else max_frames)
            with contextlib.suppress(_RecordingEnded), separate_randomness(agent, seed):
                play_episodes(agent, env, 1)


@contextlib.contextmanager
def _open_gif(path: Path, fps: float) -> Iterator[AddFrame]:
    images: list[Image.Image] = []
    yield lambda frame: images.append(_quantize_frame(frame))
    # Browsers slow any frame under 20 ms down to 100.
    durations = [max(20, round(100 / fps) * 10)] * (len(images) - 1) + [GIF_LAST_FRAME_MS]
    with atomic_write(path) as file:
        images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0, optimize=False)


def _quantize_frame(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame[..., :3])
    image.thumbnail((GIF_SIDE, GIF_SIDE))
    return image.quantize(method=Image.Quantize.FASTOCTREE)


@contextlib.contextmanager
def _open_video(path: Path, fps: float) -> Iterator[AddFrame]:
    import imageio.v2 as imageio

    # The encoder wants even sides, and would otherwise rescale with a warning.
    even_sides: dict[str, Any] = {"macro_block_size": 1, "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]}
    with atomic_path(path) as temporary_path, imageio.get_writer(temporary_path, fps=fps, **even_sides) as writer:
        yield writer.append_data
