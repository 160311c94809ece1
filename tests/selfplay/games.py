"""Small PettingZoo games whose best play can be worked out by hand."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Toy(AECEnv):
    metadata: ClassVar = {"name": "toy", "render_modes": []}

    def __init__(self, seats, observations, actions):
        self.possible_agents = [f"p{seat}" for seat in range(seats)]
        self.observations, self.actions = observations, actions

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.agent_selection = np.random.default_rng(seed), list(self.possible_agents), "p0"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {name: {} for name in self.agents}
        self.deal()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.move(mover, action)
        self._accumulate_rewards()
        return self._deads_step_first()

    def after(self, name):
        return self.agents[(self.agents.index(name) + 1) % len(self.agents)]

    def end(self):
        self.terminations = dict.fromkeys(self.agents, True)


class Heap(Toy):
    """Take 1 to 3 counters. Taking 2 earns a tenth from the next seat, and another move. The last counter wins 1."""

    def __init__(self, seats=2, counters=9, masks="observation"):
        heap = spaces.Box(0, 1, (counters + 1,), np.int8)
        parts = {"observation": heap, "action_mask": spaces.Box(0, 1, (3,), np.int8)}
        nested = parts | {"observation": spaces.Dict({"heap": heap})}
        view = {"observation": spaces.Dict(parts), "nested": spaces.Dict(nested), "info": heap}[masks]
        super().__init__(seats, view, spaces.Discrete(3, start=1))
        self.counters, self.masks = counters, masks

    def deal(self):
        self.left = self.counters
        self.tell()

    def tell(self):
        self.mask = (np.arange(1, 4) <= self.left).astype(np.int8)
        if self.masks == "info":
            self.infos = {name: {"action_mask": self.mask} for name in self.agents}

    def observe(self, agent):
        heap = np.eye(self.counters + 1, dtype=np.int8)[self.left]
        view = {"heap": heap} if self.masks == "nested" else heap
        return heap if self.masks == "info" else {"observation": view, "action_mask": self.mask}

    def move(self, mover, action):
        assert 1 <= action <= min(self.left, 3)
        self.left -= action
        self.rewards[mover] = 0.1 * (action == 2) + (self.left == 0)
        self.rewards[self.after(mover)] = -self.rewards[mover]
        self.agent_selection = mover if action == 2 else self.after(mover)
        self.tell()
        if not self.left:
            self.end()


class Knockout(Toy):
    """Three seats in random order. A move is the seat's number, plus 10 times its count of moves, as a reward.

    Action 1 also leaves the game. A seat sees its number and that count.
    """

    def __init__(self, endless=False):
        super().__init__(3, spaces.Box(0, 1e5, (2,), np.float32), spaces.Discrete(2))
        self.endless = endless

    def deal(self):
        self.counts = dict.fromkeys(self.agents, 0)

    def observe(self, agent):
        return np.array([int(agent[1]), self.counts[agent]], np.float32)

    def move(self, mover, action):
        self.rewards[mover] = int(mover[1]) + 10 * self.counts[mover]
        self.counts[mover] += 1
        self.terminations[mover] = action == 1 and not self.endless
        staying = [name for name in self.agents if not self.terminations[name]]
        self.agent_selection = str(self.rng.choice(staying or [mover]))


class Unseeded(Knockout):
    def observe(self, agent):
        return np.random.default_rng().random(2, np.float32)


class Painted(Knockout):
    def observation_space(self, agent):
        return spaces.Box(0, 255, (6, 7, 3), np.uint8)

    def observe(self, agent):
        return np.full((6, 7, 3), self.counts[agent], np.uint8)

    def move(self, mover, action):
        super().move(mover, 1 if self.counts[mover] > 4 else action)


class Lopsided(Heap):
    def action_space(self, agent):
        return spaces.Discrete(3 + int(agent[1]))


def heap_of_five():
    return Heap(counters=5)
