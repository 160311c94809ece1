"""The one Q-learner: every member of the DQN family is a choice of its switches."""

from sb3_lab.common.utils.lazy_names import make_lazy_getattr

__getattr__ = make_lazy_getattr(__name__, "DQN")
