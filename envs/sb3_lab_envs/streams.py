"""One random stream per environment, for numba kernels: SplitMix64 (Steele, Lea and Flood, 2014).

``streams`` is a uint64 array with one word per environment, so the environments are independent.
"""

import numpy as np

from sb3_lab_envs.jit import njit


def make_stream(seed: int | None) -> np.uint64:
    """Hash a seed, so that neighbouring seeds give unrelated streams. ``None`` draws from the system."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]


@njit(inline="always")
def random_bits(streams: np.ndarray, env_index: int) -> np.uint64:
    bits = streams[env_index] + np.uint64(0x9E3779B97F4A7C15)
    streams[env_index] = bits
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@njit(inline="always")
def random_unit(streams: np.ndarray, env_index: int) -> float:
    """Uniform in [0, 1)."""
    return float(random_bits(streams, env_index) >> np.uint64(11)) * 2.0**-53


@njit(inline="always")
def random_below(streams: np.ndarray, env_index: int, bound: int) -> int:
    """A uniform integer from 0 to ``bound - 1``."""
    return int(random_unit(streams, env_index) * bound)


@njit()
def shuffle(streams: np.ndarray, env_index: int, values: np.ndarray) -> None:
    """Shuffle a one-dimensional array in place."""
    for last in range(len(values) - 1, 0, -1):
        other = random_below(streams, env_index, last + 1)
        values[last], values[other] = values[other], values[last]
