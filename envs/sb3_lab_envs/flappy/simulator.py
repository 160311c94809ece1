"""Flappy Bird's two tasks."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab_envs.flappy import observations, rules
from sb3_lab_envs.simulator import Simulator, ignore_options, validate_integer


class FlappySimulator(Simulator):
    """``FlappyBird-v0``: fly through the gaps. Action 0 idles and 1 flaps, once a frame.

    The reward is -1 for a crash, which terminates, else 1 for a pipe, else 0.1. ``info["score"]`` counts pipes, and
    reaching ``score_limit`` truncates (``None`` sets no limit). A gap's top is any pixel from 80 to 221 with
    ``gaps="hard"``, and one of 100, 110, ... 170 with ``"easy"``. ``steep`` draws the highest and lowest of them
    more often, for practice. The observation, from pixels with y downwards:

    0. (the next pipe's left edge - the bird's) / 100; a pipe is next until the bird is clear of it
    1. (the centre of its gap - the bird's centre) / 50
    2. the bird's velocity / 10
    3. (the gap after next - the next gap) / 100
    4. (the distance between those two pipes - 148) / 4
    5. (the bird's centre - 200) / 200
    """

    title = "Flappy Bird"
    render_fps = 30

    def __init__(self, n_envs: int, score_limit: int | None = 1000, gaps: str = "hard", steep: bool = False) -> None:
        if not isinstance(gaps, str) or gaps not in rules.GAP_TOPS:
            raise ValueError(f"gaps must be 'hard' or 'easy', not {gaps!r}.")
        if not isinstance(steep, bool):
            raise ValueError(f"steep must be true or false, not {steep!r}.")
        super().__init__(n_envs, self._observation_space(), spaces.Discrete(2))
        games, tops = np.zeros(self.lanes, rules.GAME), rules.GAP_TOPS[gaps]
        games["first_gap_top"], games["gap_top_step"], games["gap_top_choices"] = tops.start, tops.step, len(tops)
        games["steep"] = steep
        games["score_limit"] = (
            2**63 - 1 if score_limit is None else validate_integer("score_limit", score_limit, least=1)
        )
        self.games, self.scores = games, np.zeros(self.lanes, np.int64)
        self.info = {"score": self.scores}

    def start(self, env_indices: np.ndarray, options: dict[str, Any] | None = None) -> None:
        ignore_options(self.title, options)
        rules.start(self.games, env_indices, self.streams, self.scores)
        observations.write_first_frames(self.games, env_indices, self.observations)

    def advance(self, actions: np.ndarray) -> None:
        observations.step_and_observe(
            self.games, actions, self.streams, self.scores, self.endings, self.rewards, self.observations
        )

    def picture(self, env_index: int) -> np.ndarray:
        from sb3_lab_envs.flappy.render import picture

        return picture(self.games[env_index], self.scores.item(env_index))

    def _observation_space(self) -> spaces.Box:
        return spaces.Box(observations.STATE_LOW, observations.STATE_HIGH)


class FlappyPixelsSimulator(FlappySimulator):
    """``FlappyBirdPixels-v0``: the same game, seen as the last four 80x80 grey frames, oldest first.

    A frame is the screen above the ground: black sky, grey pipes (128) and the bird's white box, all anti-aliased.
    An episode starts with four copies of its first frame.
    """

    stacked_frames = observations.FRAMES

    def _observation_space(self) -> spaces.Box:
        return spaces.Box(0, 255, (observations.FRAMES, observations.SIDE, observations.SIDE), np.uint8)
