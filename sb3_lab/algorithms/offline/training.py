"""`DatasetTraining`: what an off-policy learner does differently while it has a dataset."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from sb3_lab.algorithms.base.replay_batch import Transitions, samples_in_place
from sb3_lab.algorithms.offline import losses
from sb3_lab.algorithms.offline.sampler import DatasetSampler
from sb3_lab.common.datasets.dataset import Dataset
from sb3_lab.common.normalization.returns import ReturnStatistics
from sb3_lab.errors import UserError

UPDATES_PER_ITERATION = 50  # between two calls of the callbacks
MAX_STATISTICS_ROWS = 200_000


class DatasetTraining:
    """Its parameters are those of `OffPolicyLearner.set_dataset`. All state that changes is the agent's."""

    def __init__(self, agent: Any, dataset: Dataset, offline: bool, pretrain_updates: int, conservatism: float) -> None:
        has_limit = agent.max_cost is not None
        obstacles = {
            "a VecNormalize or normalize.norm_reward": agent._vec_normalize_env is not None,
            "a replay_buffer_class": not samples_in_place(agent.replay_buffer),
            "max_cost and offline=True. Set max_cost when going online": has_limit and offline,
            "max_cost and no costs. For a table, add --columns cost:NAME": has_limit and dataset.costs is None,
            "history_length": agent.history_window is not None,
            "action masks": agent.mask_source is not None,
            "an overridden train": agent.has_own_update(),
        }
        if obstacle := next((name for name, is_present in obstacles.items() if is_present), None):
            raise UserError(f"Learning from {dataset.source} is not supported with {obstacle}.")
        if not 0 <= conservatism <= 1:
            raise UserError(f"conservatism must be from 0 to 1, not {conservatism}.")
        self.sampler = DatasetSampler(agent, dataset)
        agent.history_length, agent.is_pretrained = 0, True
        self.offline, self.pretrain_updates, self.conservatism = offline, pretrain_updates, float(conservatism)
        self._return_scale = self._add_returns(ReturnStatistics(), agent.gamma).reward_scale()

    def train_before_rollout(self, agent: Any, callback: BaseCallback) -> bool:
        """Take the updates that need no environment. Return whether ``learn`` is to collect a rollout."""
        if not agent._n_updates and not agent.num_timesteps:
            self._add_statistics(agent)
        while not (self.offline or agent.num_timesteps) and (remaining := self.pretrain_updates - agent._n_updates) > 0:
            self._train(agent, min(UPDATES_PER_ITERATION, remaining), remaining / self.pretrain_updates)
            agent._current_progress_remaining = 1.0
            callback.on_rollout_start()  # where a run checkpoints, and checks its deadline and stop signals
            callback.on_rollout_end()
        while self.offline and agent.num_timesteps < agent._total_timesteps:  # a timestep is one update
            callback.on_rollout_start()
            update_count = min(UPDATES_PER_ITERATION, agent._total_timesteps - agent.num_timesteps)
            self._train(agent, update_count, 1 - agent.num_timesteps / agent._total_timesteps)
            agent.num_timesteps += update_count
            if not callback.on_step():
                break
            callback.on_rollout_end()
        return not self.offline

    def _add_statistics(self, agent: Any) -> None:
        if normalizer := agent.observation_normalizer:
            normalizer.update(self.sampler.dataset.observations)
        if agent._returns is not None:
            self._add_returns(agent._returns, agent.gamma).restart(agent.n_envs)

    def get_conservatism(self, agent: Any) -> float:
        """Online it decays to 0, since the agent can then test the actions that it overestimates."""
        is_online = not self.offline and agent.num_timesteps
        return self.conservatism * (agent._current_progress_remaining if is_online else 1.0)

    def constrain_actor_loss(self, agent: Any, batch: Transitions, loss: Tensor) -> Tensor:
        actions = agent._predict_actions(batch.observations, True)
        q_values = agent.critic.q1_forward(batch.observations, actions)
        return losses.constrain_actor_loss(loss, actions, q_values, batch.actions.float(), agent._conservatism)

    def constrain_q_loss(self, agent: Any, batch: Transitions, loss: Tensor) -> Tensor:
        q_values = agent.q_net(batch.observations) * (1.0 if agent.scale_rewards else self._return_scale)
        return losses.constrain_q_loss(loss, q_values, batch.actions, agent._conservatism)

    def _train(self, agent: Any, update_count: int, progress_remaining: float) -> None:
        agent._current_progress_remaining = progress_remaining
        if not hasattr(agent, "q_net_target"):
            agent.train(update_count, agent.batch_size)
            return
        # DQN updates its target network by environment steps, so this keeps the run's updates per target update.
        updates_per_step = (
            agent.gradient_steps / agent.train_freq.frequency if agent.gradient_steps > 0 else agent.n_envs
        )
        period = max(round(max(agent.target_update_interval // agent.n_envs, 1) * updates_per_step), 1)
        while update_count:
            count = min(update_count, period - agent._n_updates % period)
            agent.train(count, agent.batch_size)
            update_count -= count
            if agent.target_network and not agent._n_updates % period:
                agent._engine.update_target(agent, agent.q_net_target, agent.tau)

    def _add_returns(self, statistics: ReturnStatistics, gamma: float) -> ReturnStatistics:
        dataset = self.sampler.dataset
        rewards = dataset.rewards.astype(np.float32)
        infos: tuple[list[dict[str, Any]], ...] = [{"TimeLimit.truncated": True}], [{}]
        starts = dataset.episode_starts[:: -(-len(dataset) // MAX_STATISTICS_ROWS)]
        for start in starts:
            for index in range(start, min(len(dataset), start + MAX_STATISTICS_ROWS)):
                row = slice(index, index + 1)
                statistics.add(rewards[row], dataset.ends[row], infos[int(dataset.terminated[index])], gamma)
                if dataset.ends[index]:
                    break
        return statistics
