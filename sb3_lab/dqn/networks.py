"""Q-networks. Learning and acting use only ``chosen``, ``best`` and ``greedy``, so a network may score few actions."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn import policies
from torch import Tensor, nn

from sb3_lab.common.utils.torch_private import call_without_overhead, get_submodules, is_bare
from sb3_lab.dqn.layers import HeadSpec
from sb3_lab.engine.guards.user_code import is_overridden, is_unmodified
from sb3_lab.masks import MASK_KEY, FlatActions, join_factors

_PLAIN_HEAD = HeadSpec()


def masked_argmax(values: Tensor, masks: Tensor | None) -> Tensor:
    """The best legal column of each row; column 0 where none is legal."""
    return (values if masks is None else torch.where(masks, values, -torch.inf)).argmax(dim=1)


def get_observed_masks(observations: Any, actions: FlatActions) -> Tensor | None:
    """Bool ``[n, actions]`` from the observations' own key, if they have one."""
    if not (isinstance(observations, dict) and MASK_KEY in observations):
        return None
    masks, factors = observations[MASK_KEY].flatten(1).bool(), actions.factors.tolist()
    is_by_factor = masks.shape[1] == sum(factors) != actions.size
    return join_factors(masks.split(factors, dim=1)) if is_by_factor else masks


class ActionValues:
    """Picks from ``outputs``, which are ``[n, actions, atoms]`` over flat actions."""

    head: HeadSpec

    def outputs(self, obs: Any) -> Tensor:
        raise NotImplementedError

    def chosen(self, obs: Any, actions: Tensor) -> Tensor:
        """The outputs ``[n, atoms]`` for the flat ``actions``, ``[n]`` or ``[n, 1]``."""
        return _gather_outputs(self.outputs(obs), actions)

    def best(self, obs: Any, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The best legal flat actions ``[n]``, and their outputs ``[n, atoms]``."""
        outputs = self.outputs(obs)
        actions = masked_argmax(self.head.values(outputs), masks)
        return actions, _gather_outputs(outputs, actions)

    def greedy(self, obs: Any, masks: Tensor | None) -> Tensor:
        """The actions of `best` alone."""
        return masked_argmax(self.head.values(self.outputs(obs)), masks)


def _gather_outputs(outputs: Tensor, actions: Tensor) -> Tensor:
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2])).squeeze(1)


class CalledValues(ActionValues):
    """Goes through ``network(obs)``, which is ``[n, actions]`` as in SB3, so that hooks and a user's ``forward`` act.

    A distribution cannot pass that way. It is then only the choice of actions that does.
    """

    def __init__(self, network: Any) -> None:
        self._network, self.head = network, network.head if isinstance(network, ActionValues) else _PLAIN_HEAD

    def outputs(self, obs: Any) -> Tensor:
        return self._network(obs).unsqueeze(-1) if self.head.atoms == 1 else self._network.outputs(obs)

    def greedy(self, obs: Any, masks: Tensor | None) -> Tensor:
        return masked_argmax(self._network(obs), masks)

    def best(self, obs: Any, masks: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.head.atoms == 1:
            return super().best(obs, masks)
        actions = self.greedy(obs, masks)
        return actions, self.chosen(obs, actions)


def get_action_values(network: nn.Module) -> ActionValues:
    if isinstance(network, ActionValues) and is_unmodified(network, "forward"):
        return network
    return CalledValues(network)


class QNetwork(ActionValues, policies.QNetwork):
    """SB3's Q-network, with the same layers and names until ``head`` asks for more.

    Dueling splits the last hidden layer into a value and an advantage stream (Wang et al. 2016).
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        head: HeadSpec | None = None,
    ) -> None:
        # Not SB3's constructor, which would build plain layers over a Discrete space.
        BasePolicy.__init__(
            self,
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
        )
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.activation_fn, self.features_dim, self.head = activation_fn, features_dim, head or HeadSpec()
        self.actions = FlatActions(action_space)
        self._takes_vectors = isinstance(observation_space, spaces.Box) and not is_image_space(observation_space)
        self._build_layers()

    def _build_layers(self) -> None:
        head, activation = self.head, self.activation_fn
        inputs, widths = self._cover_extractor() if head.covers_extractor else (self.features_dim, self.net_arch)
        if not head.dueling:
            self.q_net = head.stack(inputs, widths, activation, self.actions.size * head.atoms)
            return
        shared, own = widths[:-1], widths[-1:]
        self.q_net, inputs = head.stack(inputs, shared, activation), [inputs, *shared][-1]
        self.value = head.stack(inputs, own, activation, head.atoms)
        self.advantage = head.stack(inputs, own, activation, self.actions.size * head.atoms)

    def _cover_extractor(self) -> tuple[int, list[int]]:
        """``NatureCNN`` holds the dense layer that the papers split and make noisy. Returns the head's layer sizes."""
        extractor = self.features_extractor
        if self.head.dueling and not self.net_arch and type(extractor) is NatureCNN:
            dense, extractor.linear = extractor.linear[0], nn.Sequential()
            extractor._features_dim = self.features_dim = dense.in_features  # type: ignore[assignment]
            return self.features_dim, [dense.out_features]  # type: ignore[list-item]
        for network in extractor.modules() if self.head.noisy else ():
            if type(network) is NatureCNN:
                network.linear[0] = self.head.linear(network.linear[0].in_features, network.features_dim)  # type: ignore[arg-type]
        return self.features_dim, self.net_arch

    def outputs(self, obs: Any) -> Tensor:
        layers: Any = get_submodules(self)
        hidden = call_without_overhead(layers["q_net"], self._compute_features(obs, layers["features_extractor"]))
        shape = (hidden.shape[0], -1, self.head.atoms)
        if not self.head.dueling:
            return hidden.view(shape)
        advantages = call_without_overhead(layers["advantage"], hidden).view(shape)
        return (
            call_without_overhead(layers["value"], hidden).view(shape)
            + advantages
            - advantages.mean(dim=1, keepdim=True)
        )

    def _compute_features(self, obs: Any, extractor: Any) -> Tensor:
        only_flattens = self._takes_vectors and type(extractor) is FlattenExtractor and is_bare(extractor)
        if (
            only_flattens
            and is_bare(get_submodules(extractor)["flatten"])
            and not is_overridden(self, "extract_features")
        ):
            return obs.float().flatten(1)
        return self.extract_features(obs, extractor)

    def forward(self, obs: Any) -> Tensor:
        """Expected values ``[n, actions]``, illegal actions included."""
        return self.head.values(self.outputs(obs))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.head.to_kwargs()

    def _predict(self, observation: Any, deterministic: bool = True) -> Tensor:
        flat, space = (
            get_action_values(self).greedy(observation, get_observed_masks(observation, self.actions)),
            self.actions,
        )
        if space.is_identity:
            return flat
        actions = space.columns(flat)
        return actions if space.factored else actions[:, 0]
