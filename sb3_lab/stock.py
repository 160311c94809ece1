"""Algorithms of Stable-Baselines3 and sb3-contrib, with safe files, exact resume and ``normalize_observations``."""

import sb3_contrib
import stable_baselines3 as sb3

from sb3_lab.storage.agent import SafeAgent


class PPO(SafeAgent, sb3.PPO):
    """``stable_baselines3.PPO`` with safe files."""


class TD3(SafeAgent, sb3.TD3):
    """``stable_baselines3.TD3`` with safe files."""


class SAC(SafeAgent, sb3.SAC):
    """``stable_baselines3.SAC`` with safe files."""


class QRDQN(SafeAgent, sb3_contrib.QRDQN):
    """``sb3_contrib.QRDQN`` with safe files."""


class MaskablePPO(SafeAgent, sb3_contrib.MaskablePPO):
    """``sb3_contrib.MaskablePPO`` with safe files."""
