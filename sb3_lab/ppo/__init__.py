"""Proximal policy optimisation, with masks, memory and hybrid actions."""

from sb3_lab.common.utils.lazy_names import make_lazy_getattr

__getattr__ = make_lazy_getattr(__name__, "PPO")
