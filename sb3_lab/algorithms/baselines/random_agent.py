"""The agent that plays at random."""

from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv

from sb3_lab.algorithms.baselines.baseline import Baseline
from sb3_lab.errors import UserError


class RandomAgent(Baseline):
    """Samples legal actions uniformly from any action space, regardless of ``deterministic``.

    :param distribution: ``"normal"`` samples continuous actions from a standard normal, clipped to their bounds.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = ("distribution",)

    def __init__(
        self,
        policy: Any = None,
        env: GymEnv | str | None = None,
        distribution: Literal["uniform", "normal"] = "uniform",
        device: Any = "auto",
        _init_setup_model: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(env, **settings)
        if distribution not in ("uniform", "normal"):
            raise UserError(f"distribution must be 'uniform' or 'normal', not {distribution!r}.")
        self.distribution = distribution
        if _init_setup_model:
            self._setup_model()

    def _explore(self, observations: Any, masks: np.ndarray | None) -> Any:
        return self._draw(self._training_rng, self.n_envs, masks)

    def _decide(self, observations: Any, n_envs: int, masks: np.ndarray | None, deterministic: bool) -> Any:
        return self._draw(self._predicting_rng, n_envs, masks)

    def _draw(self, rng: np.random.Generator, n_envs: int, masks: np.ndarray | None) -> Any:
        space = self.action_space
        if masks is not None:
            return self._flat.random(rng, masks)
        if isinstance(space, spaces.Discrete):
            return space.start + rng.integers(space.n, dtype=space.dtype, size=n_envs)
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            if self.distribution == "normal":
                return rng.standard_normal((n_envs, *space.shape)).clip(space.low, space.high).astype(space.dtype)
            if space.is_bounded():
                return rng.uniform(space.low, space.high, (n_envs, *space.shape)).astype(space.dtype)
        space.seed(int(rng.integers(2**63)))
        actions = [space.sample() for _ in range(n_envs)]
        return np.fromiter(actions, object) if space.shape is None else np.array(actions)
