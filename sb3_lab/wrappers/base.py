"""What the wrappers that change observations have in common."""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn


class ObservationWrapper(VecEnvWrapper):
    """Passes every observation through ``transform``, an episode's last one included."""

    @abstractmethod
    def transform(self, observations: Any) -> Any:
        """Map a batch to a new batch."""

    def reset(self) -> VecEnvObs:
        return self.transform(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for env_index in dones.nonzero()[0]:
            if "terminal_observation" in infos[env_index]:
                infos[env_index]["terminal_observation"] = self._transform_one(infos[env_index]["terminal_observation"])
        return self.transform(observations), rewards, dones, infos

    def _transform_one(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            batch = self.transform({key: np.asarray(part)[None] for key, part in observation.items()})
            return {key: part[0] for key, part in batch.items()}
        return self.transform(np.asarray(observation)[None])[0]


class RandomObservationWrapper(ObservationWrapper):
    """Has its own random stream, which follows the environment's seed unless it is given one."""

    def __init__(self, venv: VecEnv, seed: int | None) -> None:
        super().__init__(venv)
        self._own_seed = seed
        self._restart_stream(venv.unwrapped._seeds[0])

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        seeds = self.venv.seed(seed)
        self._restart_stream(seeds[0])
        return seeds

    def get_state(self) -> dict[str, Any]:
        return dict(self._rng.bit_generator.state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state

    def _restart_stream(self, environment_seed: int | None) -> None:
        seed = environment_seed if self._own_seed is None else self._own_seed
        # The salt keeps this stream apart from the environment's and the agent's, which have the same seed.
        salt = zlib.crc32(type(self).__name__.encode())
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[salt]))
