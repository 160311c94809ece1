"""One of our policies as a policy of stock Stable-Baselines3 that acts alike, or the reason why there is none."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_lab.common.normalization.extractors import get_base_extractor, get_normalizer
from sb3_lab.common.utils.signatures import get_signature
from sb3_lab.errors import UserError
from sb3_lab.runs.exporters import folding
from sb3_lab.runs.exporters.folding import Dense, Scaling

_PLAIN_POLICIES = re.compile(r"(stable_baselines3\.\w+|sb3_contrib\.(qrdqn|tqc|common\.maskable))\.policies")
# The stacks of dense layers that read the features, by their names in SB3's policies.
_STACK = re.compile(
    r"(q_net|quantile_net)(_target)?\.\1|actor(_target)?\.(mu|latent_pi)|critic(_target)?\.qf\d+"
    r"|mlp_extractor\.(policy|value)_net"
)
# Where a stack may be empty, the layers that then read the features.
_HEADS = {
    "mlp_extractor.policy_net": ["action_net"],
    "mlp_extractor.value_net": ["value_net"],
    "actor.latent_pi": ["actor.mu", "actor.log_std"],
}
_WIDEST_RELU_LAYER = 4096


def make_unsupported_error(cause: str) -> UserError:
    return UserError(f"Stock Stable-Baselines3 cannot express {cause}. Export to .onnx, which can.")


def is_ours(cls: type) -> bool:
    return any(base.__module__.partition(".")[0] == "sb3_lab" for base in cls.__mro__)


@dataclass
class StockNetwork:
    policy_class: Any
    keywords: dict[str, Any]
    stacks: dict[str, list[Dense]]
    """New weights for the dense layers in the modules of these names."""
    leaves_out_clipping: bool = False

    def fill(self, target: nn.Module, source: nn.Module) -> None:
        rewritten = tuple(f"{name}." for name in self.stacks)
        own = source.state_dict()
        kept = [name for name in target.state_dict() if not name.startswith(rewritten)]
        if absent := [name for name in kept if name not in own]:
            raise make_unsupported_error(f"the layers of {type(source).__name__}, which has no {absent[0]}")
        target.load_state_dict({name: own[name] for name in kept}, strict=False)
        for name, stack in self.stacks.items():
            linear = [layer for layer in target.get_submodule(name).modules() if isinstance(layer, nn.Linear)]
            if [layer.weight.shape for layer in linear] != [dense.weight.shape for dense in stack]:
                raise make_unsupported_error(f"the layers of {type(source).__name__}'s {name}")
            for layer, dense in zip(linear, stack, strict=True):
                layer.load_state_dict(dense._asdict())


def build_stock_network(agent: Any) -> StockNetwork:
    policy = agent.policy
    network = StockNetwork(*_get_policy_class_and_kwargs(agent), {})
    if is_ours(type(policy)) or get_normalizer(policy):
        _check_rewritable(policy, network.policy_class)
        network.stacks = _collect_stacks(policy)
        _move_dense_layer_into_extractor(network, policy)
        _fold_normalizer(network, policy)
        network.keywords["net_arch"] = _build_net_arch(network.stacks)
    return network


def _check_rewritable(policy: nn.Module, stock_class: type) -> None:
    """Layers can be rewritten only where it is known what they read."""
    name, is_users = type(policy).__name__, not type(policy).__module__.startswith("sb3_lab.")
    if is_ours(type(policy)) and is_users:
        raise make_unsupported_error(f"the policy {name}, which derives from one of sb3_lab's")
    if not _PLAIN_POLICIES.fullmatch(stock_class.__module__):
        raise make_unsupported_error(f"normalize_observations in the policy {name}")


def _get_policy_class_and_kwargs(agent: Any) -> tuple[type, dict[str, Any]]:
    policy = agent.policy
    extractor, extractor_keywords = get_base_extractor(policy)
    if is_ours(extractor):
        raise make_unsupported_error(
            f"the policy {type(policy).__name__}, whose features extractor is {extractor.__name__}"
        )
    cls = next(base for base in type(policy).__mro__ if not is_ours(base))
    known = {name for base in cls.__mro__ for name in get_signature(base.__init__).parameters}  # type: ignore[misc]
    keywords = {name: value for name, value in agent.policy_kwargs.items() if name in known or cls is type(policy)}
    if cls is not type(policy):  # one of ours may have other defaults
        keywords |= {"activation_fn": policy.activation_fn, "optimizer_class": policy.optimizer_class}
        keywords |= {"features_extractor_class": extractor, "features_extractor_kwargs": extractor_keywords}
    return cls, keywords


def _collect_stacks(policy: nn.Module) -> dict[str, list[Dense]]:
    modules = dict(policy.named_modules())
    names = [name for name in modules if _STACK.fullmatch(name)]
    names = [name for name in names if not (name == "actor.mu" and "actor.latent_pi" in modules)]
    stacks = {name: folding.get_dense_layers(modules[name]) for name in names}
    for name in names:
        network = modules[name.rpartition(".")[0]]
        if hasattr(network, "advantage"):
            stacks[name] += folding.merge_streams(*map(folding.get_dense_layers, (network.value, network.advantage)))
    return stacks


def _move_dense_layer_into_extractor(network: StockNetwork, policy: nn.Module) -> None:
    """Where ``dueling`` or ``noisy`` took NatureCNN's dense layer into the head, it goes back."""
    for name in list(network.stacks):
        path = f"{name.rpartition('.')[0]}.features_extractor"
        extractor = dict(policy.named_modules()).get(path)
        if isinstance(extractor, NatureCNN) and not folding.get_dense_layers(extractor):
            first, *network.stacks[name] = network.stacks[name]
            network.stacks[f"{path}.linear"] = [first]
            network.keywords["features_extractor_kwargs"] |= {"features_dim": len(first.bias)}


def _fold_normalizer(network: StockNetwork, policy: Any) -> None:
    if get_normalizer(policy) is None:
        return
    scaling, stacks = _get_feature_scaling(policy), network.stacks
    can_clip = policy.activation_fn is nn.ReLU and all(stacks.values()) and 2 * len(scaling.clip) <= _WIDEST_RELU_LAYER
    network.leaves_out_clipping = not can_clip
    for name in [name for name in stacks if not stacks[name]]:
        heads = [head for head in _HEADS[name] if head in dict(policy.named_modules())]
        stacks |= {head: folding.get_dense_layers(policy.get_submodule(head)) for head in heads}
    for stack in filter(None, stacks.values()):
        fold = folding.fold_into_relu_layer if can_clip else lambda *both: [folding.fold_without_clipping(*both)]
        stack[:1] = fold(stack[0], scaling)


def _get_feature_scaling(policy: Any) -> Scaling:
    """Of the features, which must be the normalised observations themselves, side by side with any others."""
    extractor = next(module for name, module in policy.named_modules() if name.endswith("features_extractor"))
    by_key, space = extractor.observation_normalizer.by_key, policy.observation_space
    if type(extractor) not in (FlattenExtractor, CombinedExtractor):
        raise make_unsupported_error(
            f"normalize_observations in front of the features extractor {type(extractor).__name__}"
        )
    parts = []
    for key, module in extractor.extractors.items() if type(extractor) is CombinedExtractor else [(None, nn.Flatten())]:
        if key not in by_key:
            parts.append(Scaling.identity(getattr(module, "features_dim", None) or get_flattened_obs_dim(space[key])))
        elif isinstance(module, nn.Flatten):
            center = torch.as_tensor(by_key[key].get_absolute_center()).flatten()
            scale = by_key[key].scale.cpu().double().flatten()
            parts.append(Scaling(center, scale, torch.full_like(center, by_key[key].clip)))
        else:
            raise make_unsupported_error(f"normalize_observations on the image {key!r}")
    return Scaling.joined(parts)


def _build_net_arch(stacks: dict[str, list[Dense]]) -> Any:
    def get_widths(name: str, outputs: int) -> list[int]:
        return [len(dense.bias) for dense in stacks[name][: len(stacks[name]) - outputs]]

    if "mlp_extractor.policy_net" in stacks:
        return {"pi": get_widths("mlp_extractor.policy_net", 0), "vf": get_widths("mlp_extractor.value_net", 0)}
    if "critic.qf0" in stacks:
        actor = get_widths("actor.latent_pi", 0) if "actor.latent_pi" in stacks else get_widths("actor.mu", 1)
        return {"pi": actor, "qf": get_widths("critic.qf0", 1)}
    return get_widths(next(iter(stacks)), 1)
