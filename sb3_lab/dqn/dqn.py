"""``DQN``: SB3's class, with masks and the switches of the DQN family."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from torch import Tensor, nn

from sb3_lab.algorithms.base.learner import validate_shape
from sb3_lab.algorithms.base.off_policy import OffPolicyLearner
from sb3_lab.algorithms.base.off_policy_collector import OffPolicyCollector
from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.common.history.predicting import carry_history
from sb3_lab.common.networks.support import Support
from sb3_lab.common.spaces.predicting import translate_predict
from sb3_lab.common.utils.arrays import tree_map
from sb3_lab.common.utils.torch_private import get_submodules
from sb3_lab.dqn import losses
from sb3_lab.dqn.exploration import Explorer
from sb3_lab.dqn.layers import HeadSpec, enable_noise, find_noisy_layers
from sb3_lab.dqn.networks import get_action_values, get_observed_masks
from sb3_lab.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy
from sb3_lab.engine.predictor import batch_observation
from sb3_lab.engine.updater import Updater, UpdateStep
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions, resolve_predict_masks

PROGRESS_INTERVAL = 500


@inherit_arguments
class DQN(OffPolicyLearner, sb3.DQN, OffPolicyCollector):
    """A compiled drop-in for SB3's DQN. With only SB3's arguments it computes the same update.

    :param double: Double Q-learning: the online network selects the next action, and the target network evaluates it.
    :param dueling: The dueling architecture, with separate value and advantage streams.
    :param noisy: Noisy networks: explore with learned weight noise, in addition to epsilon-greedy.
    :param noisy_sigma: The initial scale of that noise.
    :param loss: ``"huber"`` or ``"mse"``. With ``distributional`` the loss is always the cross-entropy.
    :param target_network: ``False`` bootstraps from the online network.
    :param exploration_weights: The relative probability of each action when exploring.
    :param progress_states: Log the mean of the maximal Q-value over this many warm-up states, as ``train/mean_max_q``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    layer_settings = (*OffPolicyLearner.layer_settings, "dueling", "noisy")
    takes_actions = "factors"
    update_switches = (*OffPolicyLearner.update_switches, "double")
    traced_methods = (*OffPolicyLearner.traced_methods, "_update_q_network", "q_targets", "q_loss")
    structural_attributes = (*OffPolicyLearner.structural_attributes, "q_net", "q_net_target")
    stored_attributes: ClassVar[tuple[str, ...]] = (
        *("double", "dueling", "noisy", "noisy_sigma", "loss", "target_network", "exploration_weights"),
        *("progress_states", "head_covers_extractor", "_repeated_actions", "_progress_sample"),
    )
    transient_attributes: ClassVar[tuple[str, ...]] = ("_actions", "_explorer")
    q_net: Any
    q_net_target: Any
    head_covers_extractor: bool  # False in files from before `dueling` and `noisy` reached NatureCNN

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *args: Any,
        double: bool = False,
        dueling: bool = False,
        noisy: bool = False,
        noisy_sigma: float = 0.5,
        loss: Literal["huber", "mse"] = "huber",
        target_network: bool = True,
        exploration_weights: Sequence[float] | None = None,
        progress_states: int = 0,
        **kwargs: Any,
    ) -> None:
        self.double, self.dueling, self.noisy, self.noisy_sigma = double, dueling, noisy, noisy_sigma
        self.loss, self.target_network, self.exploration_weights = loss, target_network, exploration_weights
        self.progress_states, self.head_covers_extractor = progress_states, True
        self._repeated_actions = np.zeros((2, 0), np.int64)
        self._progress_sample: tuple[Any, Tensor | None] | None = None
        policies = {sb3.DQN.policy_aliases[name]: alias for name, alias in DQN.policy_aliases.items()}
        super().__init__(policies.get(policy, policy), env, *args, **kwargs)  # type: ignore[arg-type]

    def q_targets(self, batch: Transitions) -> Tensor:
        """Return the TD targets, ``[n, 1]``. It runs without gradients.

        ``batch.actions`` is ``[n, 1]``, and indexes the columns of ``q_net``'s output.
        """
        return batch.bootstrap(self._compute_expected_values(self._compute_next_outputs(batch)))

    def q_loss(self, batch: Transitions, values: Tensor, targets: Tensor) -> Tensor:
        """Return the per-sample loss. It, ``values`` and ``targets`` are ``[n, 1]``."""
        return losses.REGRESSION_LOSSES[self.loss](values, targets)

    def _compute_next_outputs(self, batch: Transitions) -> Tensor:
        online, next_observations, masks = get_action_values(self.q_net), batch.next_observations, batch.next_masks
        if self.double and self.target_network:  # van Hasselt et al. 2016
            return get_action_values(self.q_net_target).chosen(
                next_observations, online.greedy(next_observations, masks)
            )
        return (get_action_values(self.q_net_target) if self.target_network else online).best(next_observations, masks)[
            1
        ]

    def _compute_expected_values(self, outputs: Tensor) -> Tensor:
        return self.q_net.head.values(outputs).unsqueeze(1) if self.distributional else outputs

    def _compute_targets(self, batch: Transitions) -> Tensor:
        return validate_shape("q_targets", self.q_targets(batch), batch.rewards.shape)

    def _compute_target_distribution(self, batch: Transitions) -> Tensor:
        """The next state's, moved by the reward. A user's target is one number, which two atoms then share."""
        atoms = self.q_net.head.support.atoms.to(batch.rewards.device)
        if self._engine.is_overridden(self, "q_targets"):
            returns = self._compute_targets(batch).expand(-1, len(atoms))
            return losses.project(returns, torch.full_like(returns, 1 / len(atoms)), atoms[0], atoms[-1])
        return losses.project(
            batch.bootstrap(atoms), self._compute_next_outputs(batch).softmax(dim=1), atoms[0], atoms[-1]
        )

    def _update_q_network(self, stored: Transitions, updater: Updater) -> list[Tensor]:
        batch = self._prepare_batch(self._scale_rewards(stored))
        by_cross_entropy = self.distributional and not self._engine.is_overridden(self, "q_loss")
        with enable_noise(
            [*find_noisy_layers(self.q_net), *find_noisy_layers(self.q_net_target)] if self.noisy else []
        ):
            with torch.no_grad():
                targets = self._compute_target_distribution(batch) if by_cross_entropy else self._compute_targets(batch)
            outputs = get_action_values(self.q_net).chosen(batch.observations, batch.actions)
        if by_cross_entropy:
            sample_losses = divergences = losses.kl_divergence(targets, outputs)
        else:
            values = self._compute_expected_values(outputs)
            sample_losses = validate_shape("q_loss", self.q_loss(batch, values, targets), targets.shape)

        def compute_errors() -> Tensor:
            return divergences if by_cross_entropy else values - targets

        if stored.next_masks is not None:
            # A truncation whose last mask was lost in a subprocess's reset has nothing sound to bootstrap from.
            sample_losses = sample_losses * (stored.next_masks.any(dim=1, keepdim=True) | (batch.dones > 0))
        loss = updater.batch.average_losses(batch, sample_losses, compute_errors)
        if self._dataset_training:
            loss = self._dataset_training.constrain_q_loss(self, batch, loss)
        updater.minimize(self.policy.optimizer, loss, self.max_grad_norm, self.policy)
        return [loss]

    def _prepare_batch(self, batch: Transitions) -> Transitions:
        """With flat actions, and with masks wherever the environment keeps them."""
        space, actions = self._actions, batch.actions.long()
        if not space.is_identity:
            actions = space.encode_columns(actions).unsqueeze(1)
        masks = get_observed_masks(batch.next_observations, space) if batch.next_masks is None else batch.next_masks
        return Transitions(batch.observations, actions, *batch[2:-1], masks)

    def get_update_steps(self) -> list[UpdateStep]:
        return [UpdateStep(self._update_q_network, [self.policy.optimizer], ("loss",))]

    def get_target_networks(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.q_net, self.q_net_target)]

    def _validate_settings(self) -> None:
        super()._validate_settings()
        if self.loss not in losses.REGRESSION_LOSSES:
            raise UserError(f"loss must be 'huber' or 'mse', not {self.loss!r}.")
        if hasattr(self.policy_class, "evaluate_actions") and not hasattr(self.policy_class, "make_q_net"):
            raise UserError(f"policy={self.policy_class.__name__} is an actor-critic policy. DQN needs a Q-network.")

    def _get_supports(self) -> list[Support]:
        return [self.q_net.head.support, self.q_net_target.head.support]

    def _setup_model(self) -> None:
        self._adapt_spaces()
        self._actions = FlatActions(self.action_space).require_within_limit()
        self._explorer = Explorer(self.action_space, self.exploration_weights)
        self.max_grad_norm = float(self.max_grad_norm)
        super()._setup_model()

    def apply_settings(self) -> None:
        super().apply_settings()
        if self._has_changed("exploration_weights"):
            self._explorer = Explorer(self.action_space, self.exploration_weights)

    def _make_policy(self, **kwargs: Any) -> BasePolicy:
        if issubclass(self.policy_class, DQNPolicy):
            atoms, covers = self.n_atoms if self.distributional else 1, self.head_covers_extractor
            kwargs["head"] = HeadSpec(self.dueling, self.noisy, self.noisy_sigma, atoms, self.layer_norm, covers)
        elif self.dueling or self.noisy or self.distributional or self.layer_norm:
            raise UserError(
                f"{self.policy_class.__name__} builds its own layers, so dueling, noisy, distributional and layer_norm "
                "cannot reach them. Set those to False, or derive it from sb3_lab.dqn.MlpPolicy."
            )
        arguments = self.policy_input_space, self.action_space, self.lr_schedule
        return self.policy_class(*arguments, **self.policy_kwargs, **kwargs)

    def set_state(self, state: dict[str, Any]) -> bool:
        if state["attributes"].get("mask_source") == "info":
            self._set_mask_source("info")
        return super().set_state(state)

    def _allocate_exploration_input(self) -> np.ndarray | None:
        return np.ones((self.n_envs, self._actions.size), dtype=bool) if self.mask_source else None

    def _compute_actions(self, observations: Any, masks: Tensor | None, explore: bool = True) -> Tensor:
        if not (explore and self.noisy):
            return get_action_values(self.q_net).greedy(observations, masks)
        with enable_noise(find_noisy_layers(self.q_net)):
            return get_action_values(self.q_net).greedy(observations, masks)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        warming_up, masks = self.num_timesteps < learning_starts, self._last_masks
        if not warming_up and self._engine.call_cached(self._collects_through_predict):
            kwargs = {"action_masks": masks} if self.mask_source in ("info", "method") else {}
            kwargs |= self._get_state_arguments()
            with self._suspend_translation():
                actions, _ = self.predict(self._last_obs, deterministic=False, **kwargs)  # type: ignore[arg-type]
            return actions, actions
        epsilon = 1.0 if warming_up else self.exploration_rate
        if repeat := self._get_action_repeat(warming_up):
            if self._repeated_actions.shape[1] != n_envs:
                self._repeated_actions = np.zeros((2, n_envs), np.int64)
            flat = self._explorer.select_repeated_actions(
                self._rng, epsilon, self._repeated_actions, repeat, masks, self._get_greedy_actions
            )
        else:
            flat = self._explorer.select_actions(self._rng, epsilon, n_envs, masks, self._get_greedy_actions)
        if (is_deterministic := self._get_deterministic_envs()) is not None and is_deterministic.any():
            flat = np.where(is_deterministic, self._get_greedy_actions(), flat)
        actions = self._actions.to_space(flat)
        return actions, actions

    def _get_greedy_actions(self) -> np.ndarray:
        inputs = self._get_policy_inputs()
        if self._engine.call_cached(self._has_custom_action_selection):
            return self._predict_with_policy(inputs, self._actions, self._last_masks, deterministic=False)
        return self._engine.infer(self, "actions", inputs, self._last_masks)

    def _on_environment_reset(self) -> None:
        super()._on_environment_reset()
        self._repeated_actions = np.zeros((2, self.n_envs), np.int64)

    def _on_episodes_end(self, ended: np.ndarray) -> None:
        if self._get_action_repeat(False) and self._repeated_actions.size:
            self._repeated_actions[:, ended] = 0

    def _on_step(self) -> None:
        self._n_calls += 1
        if self.target_network and self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._engine.update_target(self, self.q_net_target, self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        if self.progress_states and -self._n_updates % PROGRESS_INTERVAL < gradient_steps:
            self.logger.record("train/mean_max_q", self._compute_mean_max_q())
        self._run_updates(gradient_steps, batch_size)

    def _compute_mean_max_q(self) -> float:
        """The progress measure of Mnih et al. 2013. Its states are samples once, from the random warm-up."""
        assert self.replay_buffer is not None
        if self._progress_sample is None:
            samples: Any = self.replay_buffer.sample(self.progress_states, self._vec_normalize_env)
            is_nonterminal = samples.dones.view(-1) == 0
            masks = tree_map(lambda rows: rows[is_nonterminal], getattr(samples, "next_masks", None))
            self._progress_sample = tree_map(lambda rows: rows[is_nonterminal], samples.next_observations), masks
        observations, masks = (tree_map(lambda rows: rows.to(self.device), part) for part in self._progress_sample)
        masks = get_observed_masks(observations, self._actions) if masks is None else masks
        network = get_action_values(self.q_net)
        with torch.no_grad():
            _, outputs = network.best(observations, masks)
            return network.head.values(outputs).mean().item() / self.reward_scale

    @translate_predict
    @carry_history
    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but only legal actions. ``action_masks`` is required unless the observation contains them."""
        policy = self.policy
        observations, rows, batched = batch_observation(policy, observation)
        space_for = getattr(type(policy), "action_space_for", None)  # some policies fit boards of any size
        actions_in = space_for(policy, observations) if space_for else self.action_space
        space = FlatActions(actions_in) if space_for and actions_in != self._actions.space else self._actions
        masks = resolve_predict_masks(space, self.mask_source, observation, action_masks, rows)
        if self._has_custom_action_selection():
            greedy = functools.partial(self._predict_with_policy, observation, space, masks, deterministic)
        else:
            greedy = functools.partial(self._predict_greedy_actions, observations, masks, deterministic)
        epsilon = 0.0 if deterministic else self.exploration_rate
        actions = space.to_space(self._explorer.select_actions(self._rng, epsilon, rows, masks, greedy))
        return (actions if batched else actions.squeeze(0)), state

    def _predict_greedy_actions(self, observations: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        return self._engine.predictor(self, self.q_net, (observations, masks), deterministic)

    def _predict_actions(self, observations: Any, masks: Tensor | None, deterministic: bool) -> Tensor:
        return self._compute_actions(observations, masks, explore=not deterministic)

    def _has_custom_action_selection(self) -> bool:
        """Whether a user's code stands between the values and the action."""
        network, policy, is_overridden = self.q_net, self.policy, self._engine.is_overridden
        if network is not get_submodules(policy).get("q_net"):  # the policy or its network was replaced
            return True
        is_custom = isinstance(network, BasePolicy) and is_overridden(network, "_predict")
        return is_custom or is_overridden(policy, "predict", "_predict", "obs_to_tensor")

    def _predict_with_policy(
        self, observation: Any, space: FlatActions, masks: np.ndarray | None, deterministic: bool
    ) -> np.ndarray:
        """Flat actions from the policy's own ``predict``. It may not know the masks: the values then have the say."""
        with enable_noise([] if deterministic else find_noisy_layers(self.q_net)), self._suspend_translation():
            chosen, _ = self.policy.predict(observation, deterministic=deterministic)
        flat = space.from_space(chosen)
        if masks is None or (legal := masks[np.arange(len(flat)), flat]).all():
            return flat
        return np.where(
            legal, flat, self._predict_greedy_actions(self.policy.obs_to_tensor(observation)[0], masks, deterministic)
        )
