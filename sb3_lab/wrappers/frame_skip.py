"""Action repeat. It wraps single environments, because a VecEnv would run on into the next episode."""

from typing import Any, ClassVar

import gymnasium as gym

from sb3_lab.wrappers.arguments import validate_count


class FrameSkip(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Repeats each action ``skip`` times, or until the episode ends, and sums the rewards."""

    stored_attributes: ClassVar[tuple[str, ...]] = ("_skip",)

    def __init__(self, env: gym.Env, skip: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, skip=skip)
        super().__init__(env)
        self._skip = validate_count("FrameSkip's skip", skip)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
