import numpy as np
import torch

import sb3_lab
from sb3_lab_envs.labyrinth.table import Table

QUICK = {"buffer_size": 4_000, "learning_starts": 64, "batch_size": 16, "train_freq": 1, "gamma": 0.7, "seed": 0}


def agent(policy="LabyrinthPolicy", n_envs=8, learner=None, env_kwargs=None, **settings):
    env = sb3_lab.make_vec_env("Labyrinth5x5-v0", n_envs, seed=0, env_kwargs=env_kwargs)
    return (learner or sb3_lab.DQN)(policy, env, **QUICK | settings)


def create_midgame(size=5, players=2, turns=5, seed=0):
    table = Table(size, players, seed)
    for _ in range(turns):
        table.play(table.choice_of("greedy"))
    return table


def to_batch(observation):
    return {key: torch.as_tensor(part.copy())[None] for key, part in observation.items()}


def have_same_weights(one, other):
    return all(map(torch.equal, one.q_net.parameters(), other.q_net.parameters(), strict=False))


def rotated(observation):
    """The same position after a quarter turn clockwise."""
    size = len(observation["tiles"])
    cells = np.append(np.rot90(np.arange(size * size).reshape(size, size), -1).ravel().argsort(), size * size)
    side, k = divmod(observation["barred"][0], size // 2)
    barred = (side + 1) % 4 * (size // 2) + (size // 2 - 1 - k if side % 2 else k)
    turned = {
        "tiles": np.roll(np.rot90(observation["tiles"], -1), 1, axis=2),
        "spare": np.roll(observation["spare"], 1),
    }
    return observation | turned | {"barred": np.array([barred])} | map_cells(observation, cells)


def transposed(observation):
    size = len(observation["tiles"])
    cells = np.append(np.arange(size * size).reshape(size, size).T, size * size)
    side, k = divmod(observation["barred"][0], size // 2)
    flipped = {"tiles": observation["tiles"].transpose(1, 0, 2)[..., ::-1], "spare": observation["spare"][::-1]}
    return observation | flipped | {"barred": np.array([(3 - side) * (size // 2) + k])} | map_cells(observation, cells)


def map_cells(observation, cells):
    return {key: cells[observation[key]] for key in ("pawns", "target", "homes", "treasures")}
