import pytest

import sb3_lab

pytest.importorskip("ale_py", reason="needs the atari extra")


@pytest.mark.parametrize(
    ("algo", "env"),
    [
        ("dqn2013", "ALE/Pong-v5"),
        ("dqn2013", "SpaceInvadersNoFrameskip-v4"),
        ("dqn2013", "FlappyBirdPixels-v0"),
        ("dqn", "FlappyBirdPixels-v0"),
        ("dqn", "BreakoutNoFrameskip-v4"),
        ("rainbow", "BreakoutNoFrameskip-v4"),
        ("rainbow", "PongNoFrameskip-v4"),
    ],
)
def test_each_pixel_preset_trains_on_shared_stacks_of_four_frames(algo, env):
    small = {"n_envs": 1, "buffer_size": 1000, "learning_starts": 8, "batch_size": 2, "compile": False}
    agent = sb3_lab.build(sb3_lab.preset(algo, env, params=small), seed=0).learn(10)
    side = 80 if "Flappy" in env else 84
    assert agent.observation_space.shape == (4, side, side)
    assert agent.replay_buffer.nbytes / 1000 < 1.2 * side * side
    assert agent._n_updates == 2
