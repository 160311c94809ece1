"""The four calls that PPO makes of a policy, for every mix of masks, memory and action space."""

from typing import Any

from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.policies import BaseModel
from torch import Tensor

from sb3_lab.engine.guards.user_code import is_unmodified
from sb3_lab.errors import UserError
from sb3_lab.ppo import lstm
from sb3_lab.ppo.distributions import ActionDistribution, ActionLayout, get_layout
from sb3_lab.ppo.rollout import RolloutBatch

_REPLACED_METHODS = (
    *("forward", "evaluate_actions", "predict_values", "get_distribution", "_predict"),
    *("_get_action_dist_from_latent", "_process_sequence"),
)


class DelegatingActorCritic:
    """Calls the policy's own methods, as SB3 does. ``states`` and ``starts`` are ``None`` unless it is recurrent."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def act(self, observations: Any, masks: Any, states: Any, starts: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Return sampled actions, the values, the log-probabilities and the next states."""
        if states is None:
            actions, values, log_probs = self.policy(observations, **self._pass_masks(masks))
            return actions, values, log_probs, None
        return self.policy(observations, states, starts, **self._pass_masks(masks))

    def compute_values(self, observations: Any, states: Any, starts: Any) -> Tensor:
        return self.policy.predict_values(observations, *(() if states is None else (states.vf, starts)))

    def evaluate(self, batch: RolloutBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the values, and the log-probabilities and entropies at the batch's actions."""
        actions = batch.actions if self.policy.action_space.shape else batch.actions.long().flatten()
        kwargs = self._pass_masks(batch.action_masks)
        if batch.sequence_starts is None:
            return self.policy.evaluate_actions(batch.observations, actions, **kwargs)
        padding = lstm.Padding(batch.sequence_starts)
        observations, actions, starts = padding.pad((batch.observations, actions, 0 * batch.returns))
        states = padding.select_states(batch.lstm_states)  # already zero where an episode starts
        return padding.unpad(self.policy.evaluate_actions(observations, actions, states, starts, **kwargs))

    def predict(
        self, observations: Any, masks: Any, state: Any, starts: Any, deterministic: bool
    ) -> tuple[Tensor, Tensor, Any]:
        """Return the actions, a number that is finite unless they are invalid, and the actor's next state."""
        kwargs = self._pass_masks(masks)
        if state is None:
            actions = self.policy._predict(observations, deterministic=deterministic, **kwargs)
        else:
            actions, state = self.policy._predict(observations, state, starts, deterministic=deterministic, **kwargs)
        return actions, actions.float().sum(), state

    def _pass_masks(self, masks: Tensor | None) -> dict[str, Any]:
        if isinstance(self.policy, MaskableActorCriticPolicy):
            return {"action_masks": None if masks is None else masks.cpu().numpy()}
        if masks is not None:
            raise UserError(
                f"The policy {type(self.policy).__name__} computes its own distribution, so action masks cannot reach "
                "it. Derive it from MaskableActorCriticPolicy, override only its layers, or set ignore_masks=True."
            )
        return {}


class ActorCritic(DelegatingActorCritic):
    """Computes the same from the policy's layers, with no distribution objects and no padding."""

    def __init__(self, policy: Any, layout: ActionLayout) -> None:
        self.policy, self._layout = policy, layout

    def act(self, observations: Any, masks: Any, states: Any, starts: Any) -> tuple[Tensor, Tensor, Tensor, Any]:
        next_states = []

        def recur(module: Any, features: Tensor, is_actor: bool) -> Tensor:
            outputs, state = lstm.run_step(module, features, states.pi if is_actor else states.vf, starts)
            next_states.append(state)
            return outputs

        distribution, values = self._run_networks(observations, masks, recur)
        actions = distribution.sample()
        next_state = RNNStates(next_states[0], next_states[-1]) if next_states else None
        return actions, values, distribution.log_prob(actions), next_state

    def compute_values(self, observations: Any, states: Any, starts: Any) -> Tensor:
        policy = self.policy
        features = BaseModel.extract_features(policy, observations, policy.vf_features_extractor)
        if states is not None:
            module = policy.lstm_actor if policy.shared_lstm else policy.lstm_critic
            features = (
                policy.critic(features) if module is None else lstm.run_step(module, features, states.vf, starts)[0]
            )
        return policy.value_net(policy.mlp_extractor.forward_critic(features))

    def evaluate(self, batch: RolloutBatch) -> tuple[Tensor, Tensor, Tensor | None]:
        def recur(module: Any, features: Tensor, is_actor: bool) -> Tensor:
            assert batch.lstm_states is not None and batch.sequence_starts is not None
            states: Any = batch.lstm_states.pi if is_actor else batch.lstm_states.vf
            return lstm.run_sequences(module, features, states, batch.sequence_starts)

        distribution, values = self._run_networks(batch.observations, batch.action_masks, recur)
        return values, distribution.log_prob(batch.actions), distribution.entropy()

    def predict(
        self, observations: Any, masks: Any, state: Any, starts: Any, deterministic: bool
    ) -> tuple[Tensor, Tensor, Any]:
        policy = self.policy
        features = BaseModel.extract_features(policy, observations, policy.pi_features_extractor)
        if state is not None:
            features, state = lstm.run_step(policy.lstm_actor, features, state, starts)
        distribution = self._make_distribution(policy.mlp_extractor.forward_actor(features), masks)
        return distribution.mode() if deterministic else distribution.sample(), distribution.outputs.sum(), state

    def _run_networks(self, observations: Any, masks: Any, recur: Any) -> tuple[ActionDistribution, Tensor]:
        policy, is_recurrent = self.policy, isinstance(self.policy, RecurrentActorCriticPolicy)
        features = policy.extract_features(observations)
        if policy.share_features_extractor and not is_recurrent:
            actor_latent, critic_latent = policy.mlp_extractor(features)
        else:
            actor_features, critic_features = (features, features) if policy.share_features_extractor else features
            if is_recurrent:
                actor_features = recur(policy.lstm_actor, actor_features, True)
                if policy.lstm_critic is not None:
                    critic_features = recur(policy.lstm_critic, critic_features, False)
                else:
                    critic_features = actor_features.detach() if policy.shared_lstm else policy.critic(critic_features)
            actor_latent = policy.mlp_extractor.forward_actor(actor_features)
            critic_latent = policy.mlp_extractor.forward_critic(critic_features)
        return self._make_distribution(actor_latent, masks), policy.value_net(critic_latent)

    def _make_distribution(self, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        log_std = self.policy.log_std if self._layout.continuous_size else None
        return ActionDistribution(self._layout, self.policy.action_net(latent), log_std, masks)


def get_actor_critic(policy: Any) -> DelegatingActorCritic:
    layout = get_layout(getattr(policy, "action_dist", None))
    if layout is not None and is_unmodified(policy, *_REPLACED_METHODS):
        return ActorCritic(policy, layout)
    return DelegatingActorCritic(policy)
