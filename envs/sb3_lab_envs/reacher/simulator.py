"""The Reacher task, with one arm in each environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_lab_envs.reacher import rules
from sb3_lab_envs.simulator import Simulator, ignore_options


def _get_limb_bounds(reach: float, speed: float) -> list[float]:
    return [reach] * 3 + [1.0] * 4 + [rules.SPIN_CAP] * 3 + [speed] * 3


BOUNDS = np.array(
    _get_limb_bounds(4.1, 29.0) + _get_limb_bounds(10.1, 81.0) + [rules.GOAL_ORBIT] * 3 + [1.0] * 4, np.float32
)


class ReacherSimulator(Simulator):
    """``Reacher-v0``: keep the hand of a hanging two-link arm inside a circling goal, for 1,000 decisions.

    The four actions, clipped to [-1, 1], are torques of up to 150 about the world's x and z on the upper arm, then on
    the forearm. Each of a decision's four physics steps pays 0.01 if hand and goal touch, so 40 bounds the score.

    Observations 0-12 are the upper arm's centre (3), rotation (x, y, z, w), angular velocity (3) and the velocity of
    its centre of mass (3); 13-25 the same for the forearm; 26-28 the goal; 29-31 the constant (0, 1, 0); and 32 the
    goal's speed in degrees a physics step.
    """

    title = "Reacher"
    render_fps = 25  # Twice real time: a decision lasts 0.08 s.

    def __init__(self, n_envs: int) -> None:
        super().__init__(n_envs, spaces.Box(-BOUNDS, BOUNDS), spaces.Box(-1.0, 1.0, (4,), np.float32))
        self.arms = np.zeros(self.lanes, rules.ARM)

    def start(self, env_indices: np.ndarray, options: dict[str, Any] | None = None) -> None:
        ignore_options(self.title, options)
        rules.start(self.arms, env_indices, self.streams, self.observations)

    def advance(self, actions: np.ndarray) -> None:
        rules.advance(self.arms, actions, self.endings, self.rewards, self.observations)

    def picture(self, env_index: int) -> np.ndarray:
        from sb3_lab_envs.reacher.render import picture

        return picture(self.observations[env_index], score=rules.TOUCH_REWARD * self.arms["touches"].item(env_index))
