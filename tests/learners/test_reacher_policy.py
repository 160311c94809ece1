"""ReacherPolicy treats every bearing of the goal alike."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import sb3_lab

VECTORS = (0, 7, 10, 13, 20, 23, 26)  # where each starts, as in the manual's table of observations


def turned_observations(observations, turn):
    turned = observations.copy()
    for start in VECTORS:
        turned[:, start : start + 3] = turn.apply(observations[:, start : start + 3])
    return turned


def turned_torques(torques, turn):
    about_xyz = np.insert(torques.reshape(-1, 2), 1, 0, axis=1)
    return turn.apply(about_xyz)[:, [0, 2]].reshape(torques.shape).astype(np.float32)


@pytest.mark.parametrize("degrees", [37, 90, 200])
def test_turning_the_scene_turns_the_torques_and_keeps_the_values(degrees):
    env, turn = sb3_lab.make_vec_env("Reacher-v0", 8, seed=0), Rotation.from_euler("y", degrees, degrees=True)
    agent, torques = (
        sb3_lab.DDPG("ReacherPolicy", env, buffer_size=8, seed=0),
        np.random.default_rng(0).uniform(-0.7, 0.7, (8, 4)),
    )
    env.reset()
    for _ in range(20):
        seen = env.step(torques)[0]
    chosen, turned = agent.predict(seen)[0], turned_observations(seen, turn)
    assert 0.01 < np.abs(chosen).max() < 0.7  # so that no turn of them is clipped
    np.testing.assert_allclose(agent.predict(turned)[0], turned_torques(chosen, turn), atol=1e-5)

    def values(observations, actions):
        return agent.critic(torch.as_tensor(observations), torch.as_tensor(actions, dtype=torch.float32))[0]

    torch.testing.assert_close(values(turned, turned_torques(torques, turn)), values(seen, torques))
    assert not torch.allclose(values(turned, torques), values(seen, torques))
