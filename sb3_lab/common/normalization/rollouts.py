"""When an on-policy algorithm updates its observation statistics."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_lab.common.normalization.extractors import get_normalizer


class RolloutStatisticsCallback(CallbackList):
    """An on-policy learner trains on a rollout with the statistics that collected it, so they change only afterwards.

    As a callback it also serves a subclass that has its own ``collect_rollouts`` or ``train``.
    """

    def __init__(self, agent: OnPolicyAlgorithm, callback: BaseCallback) -> None:
        super().__init__([callback])
        self.model: OnPolicyAlgorithm = agent

    def _on_rollout_start(self) -> None:
        self._get_normalizer().publish()
        super()._on_rollout_start()

    def _on_rollout_end(self) -> None:
        self._get_normalizer().accumulate(self.model.rollout_buffer.observations)
        super()._on_rollout_end()

    def _on_training_end(self) -> None:
        self._get_normalizer().publish()
        super()._on_training_end()

    def _get_normalizer(self) -> Any:
        return get_normalizer(self.model.policy)
