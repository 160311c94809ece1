"""Toy environments whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SMALL = {"buffer_size": 2_000, "learning_starts": 20, "compile": False, "seed": 0}
SWITCHES = ("double", "dueling", "noisy", "distributional", "prioritized")


class OneState(gym.Env):
    """Pays 1 at every step and is truncated after 5, so that at gamma 0.9 every value is 10."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.ones(1, np.float32), 1.0, False, self.steps == 5, {}


class Strict(gym.Env):
    """Allows two random actions of five, raises on any other, and pays the action's number."""

    action_space = spaces.Discrete(5)

    def __init__(self, convention):
        self.convention = convention
        box = spaces.Box(0, 1, (5,), np.float32)
        with_mask = spaces.Dict({"state": box, "action_mask": spaces.MultiBinary(5)})
        self.observation_space = with_mask if convention == "observation" else box
        if convention == "method":
            self.action_masks = lambda: self.mask.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.deal()

    def deal(self):
        self.mask = self.np_random.permutation(5) < 2
        state = self.mask.astype(np.float32)
        if self.convention == "observation":
            return {"state": state, "action_mask": self.mask.astype(np.int8)}, {}
        return state, {"action_mask": self.mask} if self.convention == "info" else {}

    def step(self, action):
        if not self.mask[action]:
            raise AssertionError(f"illegal action {action}")
        self.steps += 1
        observation, info = self.deal()
        return observation, float(action), False, self.steps == 4, info


class Crossed(OneState):
    """Two binary factors, of which only (0, 1) and (1, 0) are legal. The second pays."""

    def __init__(self):
        super().__init__(spaces.MultiDiscrete([2, 2]))
        self.played = set()

    def action_masks(self):
        return np.array([False, True, True, False])

    def step(self, action):
        self.played.add(tuple(action))
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class Spot(gym.Env):
    """One step: a bright bar is on the left or the right, and the action should point at it."""

    observation_space = spaces.Box(0, 255, (1, 40, 40), np.uint8)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return self.picture(self.side), {}

    @staticmethod
    def picture(side):
        image = np.zeros((1, 40, 40), np.uint8)
        image[:, :, 16 + 10 * side : 24 + 10 * side] = 255
        return image

    def step(self, action):
        return self.picture(self.side), -(float(action[0] - self.side / 2) ** 2), True, False, {}


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"


def weights(model):
    return np.concatenate([value.numpy().ravel() for value in model.policy.state_dict().values()])


def is_compiled(model):
    stages = [stage for updater in model._engine.programs.updaters.values() for stage in updater.stages]
    return bool(stages) and all(stage.program.is_compiled for stage in stages)
