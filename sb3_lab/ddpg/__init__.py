"""Deep deterministic policy gradient, on the shared buffer and engine."""

from sb3_lab.common.utils.lazy_names import make_lazy_getattr

__getattr__ = make_lazy_getattr(__name__, "DDPG")
