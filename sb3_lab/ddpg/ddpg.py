"""``DDPG``: as in SB3, TD3 with one critic, no delay and no noise on its targets (Lillicrap et al. 2016)."""

from typing import Any

import stable_baselines3 as sb3

from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.td3.td3 import TD3


@inherit_arguments
class DDPG(TD3, sb3.DDPG):
    """A compiled drop-in for SB3's DDPG. With only SB3's arguments it computes the same update.

    :param stats_window_size: The number of episodes in the logged means.
    """

    def __init__(self, *args: Any, stats_window_size: int = 100, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stats_window_size = stats_window_size
