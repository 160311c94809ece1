"""As in SB3, DDPG's policies are TD3's."""

from sb3_lab.td3.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
