"""Made-up experience, and a replay buffer as plain lists to check the real one against."""

import numpy as np
from gymnasium import spaces

from sb3_lab.common.replay.buffer import ReplayBuffer

NUMBER = spaces.Box(-np.inf, np.inf, (1,), np.float32)


def counting_buffer(size, n_envs=1, **settings):
    return ReplayBuffer(size, NUMBER, spaces.Discrete(2), "cpu", n_envs, **{"seed": 0} | settings)


def add_counted(buffer, step, reward=0.0, done=False, truncated=False):
    """Environment i observes step * n_envs + i, which is its slot until the ring wraps."""
    n_envs = buffer.n_envs
    obs = (step * n_envs + np.arange(n_envs, dtype=np.float32))[:, None]
    infos = [{"TimeLimit.truncated": truncated}] * n_envs
    buffer.add(obs, obs + n_envs, np.zeros(n_envs, int), np.full(n_envs, reward), np.full(n_envs, done), infos)


def filled(size, n_envs=1, steps=None, **settings):
    buffer = counting_buffer(size, n_envs, **settings)
    for step in range(size // n_envs if steps is None else steps):
        add_counted(buffer, step)
    return buffer


def stacked(samples):
    if isinstance(samples[0], dict):
        return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
    return np.stack(samples)


def as_bytes(observation, row=...):
    parts = observation if isinstance(observation, dict) else {"": observation}
    return {key: np.asarray(part)[row].tobytes() for key, part in parts.items()}


class ListReplay:
    """Keeps every transition of every environment for ever, and feeds the same to ``buffer``."""

    def __init__(self, buffer, seed, mask_size=0):
        self.buffer, self.mask_size, self.rng = buffer, mask_size, np.random.default_rng(seed)
        buffer.observation_space.seed(seed)
        buffer.action_space.seed(seed)
        self.n_envs = [[] for _ in range(buffer.n_envs)]
        self.current = [buffer.observation_space.sample() for _ in self.n_envs]

    def step(self):
        for env_index, history in enumerate(self.n_envs):
            history.append(self._transition(env_index))
        latest = [history[-1] for history in self.n_envs]
        column = {name: stacked([step[name] for step in latest]) for name in latest[0]}
        infos = [{"TimeLimit.truncated": step["ending"] == "truncated"} for step in latest]
        observed = column["obs"], column["next"], column["action"], column["reward"], column["ending"] != "none"
        self.buffer.add(*observed, infos, column["mask"])

    def _transition(self, env_index):
        obs, following = self.current[env_index], self.buffer.observation_space.sample()
        ending = self.rng.choice(["none", "terminated", "truncated"], p=[0.7, 0.15, 0.15])
        self.current[env_index] = following if ending == "none" else self.buffer.observation_space.sample()
        action, mask = self.buffer.action_space.sample(), self.rng.random(self.mask_size) < 0.5
        reward = np.float32(self.rng.normal())
        return {"obs": obs, "next": following, "action": action, "reward": reward, "ending": ending, "mask": mask}

    def reset_from_outside(self):
        self.buffer.end_episodes()
        self.current = [self.buffer.observation_space.sample() for _ in self.n_envs]
        for history in self.n_envs:
            if history and history[-1]["ending"] == "none":
                history[-1]["ending"] = "truncated"

    def window(self, slot):
        row, env_index = divmod(slot, self.buffer.n_envs)
        history = self.n_envs[env_index]
        start = range(row, len(history), self.buffer.buffer_size)[-1]
        window = []
        for step in history[start : start + self.buffer.n_steps]:
            window.append(step)
            if step["ending"] != "none":
                break
        return window

    def check(self, batch):
        gamma = self.buffer.gamma
        for row, slot in enumerate(batch.indices):
            window = self.window(slot)
            assert as_bytes(batch.observations, row) == as_bytes(window[0]["obs"])
            assert as_bytes(batch.next_observations, row) == as_bytes(window[-1]["next"])
            assert batch.actions[row].tolist() == np.ravel(window[0]["action"]).astype(batch.actions.dtype).tolist()
            assert abs(batch.rewards[row, 0] - sum(gamma**k * step["reward"] for k, step in enumerate(window))) < 1e-5
            assert abs(batch.discounts[row, 0] - gamma ** len(window)) < 1e-6
            assert batch.dones[row, 0] == (window[-1]["ending"] == "terminated")
            assert not self.mask_size or batch.next_masks[row].tolist() == window[-1]["mask"].tolist()
