"""Checks that stop a run before it saves nonsense. Our own learners make them as they go; SB3's do not."""

import math
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from sb3_lab.common.envs.validation import require_finite
from sb3_lab.errors import DivergenceError, UserError


def check_weights(agent: Any) -> None:
    policy = agent.policy
    for name, weights in policy.named_parameters() if isinstance(policy, torch.nn.Module) else ():
        if not torch.isfinite(weights).all():
            raise DivergenceError(f"Non-finite weights in {name} at step {agent.num_timesteps}. {_HINT}")


_HINT = "Lower the learning rate, or scale down the rewards and observations."


class StepGuard(BaseCallback):
    """Looks at every observation, reward, loss and mask of one of SB3's own algorithms."""

    def __init__(self, masked: bool) -> None:
        super().__init__()
        self._masked = masked

    def _on_training_start(self) -> None:
        self._check("observation", self.model._last_obs)
        self._check_masks()

    def _on_step(self) -> bool:
        if "new_obs" not in self.locals:  # an algorithm with a loop of its own, such as ARS
            return True
        self._check("reward", self.locals["rewards"])
        self._check("observation", self.locals["new_obs"])
        for index in self.locals["dones"].nonzero()[0]:
            self._check("observation", self.locals["infos"][index].get("terminal_observation", 0))
        self._check_masks()
        return True

    def _on_rollout_start(self) -> None:
        for key, value in self.logger.name_to_value.items():
            if key.startswith("train/") and key.endswith("loss") and not math.isfinite(value):
                raise DivergenceError(f"Non-finite loss ({key}) at step {self.model.num_timesteps}. {_HINT}")

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _check(self, field: str, values: Any) -> None:
        require_finite(field, values, self.model.num_timesteps)

    def _check_masks(self) -> None:
        if self._masked:
            sizes: Any = self.model.policy.action_dist
            for mask in self.training_env.env_method("action_masks"):
                _check_factor_mask(np.ravel(mask), getattr(sizes, "action_dims", None) or [sizes.action_dim])


def _check_factor_mask(mask: np.ndarray, factors: list[int]) -> None:
    """MaskablePPO's mask holds one part for each factor of the action, and plays at random where one is empty."""
    if mask.size != sum(factors):
        raise UserError(f"action_masks() must give {sum(factors)} entries, not {mask.size}.")
    if not np.logical_or.reduceat(mask, np.cumsum([0, *factors[:-1]])).all():
        raise UserError(
            f"action_masks() has no legal action in mask={mask.tolist()!s:.80}. End the episode, or add a pass action."
        )
