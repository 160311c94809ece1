"""The states of the global RNGs (Python, numpy and torch) and of the RNGs of spaces."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_lab.storage.values import decode, encode, validate_numpy_state


def get_global_rng_states() -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(),
        "torch": th.get_rng_state(),
        "cuda": th.cuda.get_rng_state_all() if th.cuda.is_initialized() else [],
    }


def set_global_rng_states(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(validate_numpy_state(state["numpy"]))
    th.set_rng_state(state["torch"])
    for device, rng in enumerate(state["cuda"][: th.cuda.device_count()]):
        th.cuda.set_rng_state(rng, device)


def seed_global_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    th.default_generator.manual_seed(seed)  # torch.manual_seed would seed every accelerator too


def derive_resume_seed(seed: int, timesteps: int) -> int:
    """Return a seed for resuming at ``timesteps``. The run's seed would repeat its first episodes."""
    return int(np.random.SeedSequence([seed, timesteps]).generate_state(1)[0] >> 1)


def get_space_rng_states(space: spaces.Space) -> list[Any]:
    """Return the states of the RNGs that ``space.sample()`` uses."""
    return [encode(part.np_random) for part in _iterate_subspaces(space)]


def set_space_rng_states(space: spaces.Space, state: list[Any]) -> None:
    for part, rng in zip(_iterate_subspaces(space), state, strict=True):
        part.np_random.bit_generator.state = decode(rng).bit_generator.state


def _iterate_subspaces(space: spaces.Space) -> Iterator[spaces.Space]:
    yield space
    children = getattr(space, "spaces", ())
    for child in children.values() if isinstance(children, dict) else children:
        yield from _iterate_subspaces(child)
