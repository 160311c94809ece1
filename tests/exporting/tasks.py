"""A task with observations and actions of any kind, and small agents that act differently on different ones."""

import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import sb3_lab
from sb3_lab import stock
from sb3_lab.common.normalization.extractors import is_statistic

VECTOR = spaces.Box(np.float64([280, -1e-2, 0]), np.float64([320, 1e-2, 1]), dtype=np.float64)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVATIONS = {
    "vector": VECTOR,
    "image": IMAGE,
    "dict": spaces.Dict({"gauge": VECTOR, "gear": spaces.Discrete(3), "lamps": spaces.MultiBinary(2)}),
    "dict with image": spaces.Dict({"action": VECTOR, "front camera": IMAGE}),
    "dict with mask": spaces.Dict({"state": VECTOR, "action_mask": spaces.MultiBinary(4)}),
    "masked": VECTOR,
    "discrete": spaces.Discrete(30),
}
FORCES = spaces.Box(np.float32([0, -50]), np.float32([1e-2, 10]))
CLASSES = {
    "dqn": sb3_lab.DQN,
    "ddpg": sb3_lab.DDPG,
    "td3": sb3_lab.TD3,
    "sac": sb3_lab.SAC,
    "ppo": stock.PPO,
    "qrdqn": stock.QRDQN,
    "maskable-ppo": stock.MaskablePPO,
}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self._observe(), {}

    def step(self, action):
        return self._observe(), float(np.sum(action)), self.np_random.random() < 0.1, False, {}

    def _observe(self):
        self.seen = self.observation_space.sample()
        if isinstance(self.seen, dict) and "action_mask" in self.seen:
            self.seen["action_mask"][self.np_random.integers(4)] = 1
        return self.seen


class MaskedNoise(Noise):
    def action_masks(self):
        if isinstance(self.seen, dict):
            return self.seen["action_mask"] == 1
        sizes = np.ravel(getattr(self.action_space, "nvec", 4))
        return np.concatenate([np.arange(size) != int(self.seen[0]) % size for size in sizes])


def task(algo, kind, actions=None):
    actions = actions or (FORCES if algo in ("ddpg", "td3", "sac") else spaces.Discrete(4))
    return (MaskedNoise if "mask" in kind else Noise)(OBSERVATIONS[kind], actions)


def settings_for(algo, kind, **changes):
    keywords = {"net_arch": [] if kind == "image" and algo == "dqn" else [12, 8]}
    if "image" in kind:
        keywords["features_extractor_kwargs"] = {"features_dim" if kind == "image" else "cnn_output_dim": 16}
    policy = "MultiInputPolicy" if "dict" in kind else "CnnPolicy" if kind == "image" else "MlpPolicy"
    size = {"n_steps": 32, "n_epochs": 1} if "ppo" in algo else {"buffer_size": 100, "learning_starts": 28}
    keywords |= changes.pop("policy_kwargs", {})
    return {"policy": policy, "policy_kwargs": keywords, "batch_size": 8, "seed": 0} | size | changes


def lively(agent):
    """Fresh networks choose nearly one action, whatever they see."""
    with torch.no_grad():
        for name, weight in agent.policy.state_dict().items():
            if not is_statistic(name) and "log_std" not in name and weight.ndim > 1:
                weight.normal_(std=1.5 / weight[0].numel() ** 0.5)
                weight -= weight.mean(dim=tuple(range(1, weight.ndim)), keepdim=True)
    return agent


def trained(algo, kind, actions=None, **changes):
    settings = settings_for(algo, kind, **{"normalize_observations": True} | changes)
    return lively(CLASSES[algo](env=task(algo, kind, actions), **settings).learn(32))


def fresh_inputs(env, count):
    """A batch of observations as ``env`` gives them, and keywords with their masks."""
    seen, masks = [env.reset(seed=1)[0]], []
    for _ in range(count):
        masks += [env.action_masks()] if isinstance(env, MaskedNoise) else []
        seen.append(env.step(0)[0])
    keywords = {"action_masks": np.array(masks)} if masks else {}
    if isinstance(seen[0], dict):
        return {key: np.array([each[key] for each in seen[:-1]]) for key in env.observation_space}, keywords
    return np.array(seen[:-1]), keywords
