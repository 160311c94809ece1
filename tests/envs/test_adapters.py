import copy
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from stable_baselines3.common import env_checker

from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab_envs.registry import GAMES

IDS = [f"sb3_lab/{name}" for name in GAMES]
LANES, SEED, STEPS, LIMIT = 3, 11, 130, 60
every_game = pytest.mark.parametrize("env_id", IDS)


def some_action(env, observation, rng):
    if isinstance(observation, dict):
        return rng.choice(np.flatnonzero(observation["action_mask"]))
    return rng.normal(size=4) if env.action_space.shape else int(rng.random() < 0.05)


def record(env_id, seed):
    """The first observation, and each step's (action, observation, reward, terminated, truncated, info, restart)."""
    env, rng = gym.make(env_id, max_episode_steps=LIMIT), np.random.default_rng(seed)
    first = observation = env.reset(seed=seed)[0]
    steps = []
    for _ in range(STEPS):
        action = some_action(env, observation, rng)
        result = env.step(action)
        observation = env.reset()[0] if result[2] or result[3] else result[0]
        steps.append((action, *result, observation))
    return first, steps


def lane_of(batch, lane):
    return {key: part[lane] for key, part in batch.items()} if isinstance(batch, dict) else batch[lane]


def same(a, b):
    return data_equivalence(a, b, exact=True)


@every_game
def test_the_sb3_vec_env_plays_the_episodes_of_single_environments(env_id):
    records = [record(env_id, SEED + env_index) for env_index in range(LANES)]
    venv = make_vec_env(env_id, LANES, SEED, env_kwargs={"max_episode_steps": LIMIT})
    batch, returns, lengths = venv.reset(), np.zeros(LANES), np.zeros(LANES)
    assert all(same(lane_of(batch, env_index), first) for env_index, (first, _) in enumerate(records))
    for steps in zip(*(steps for _, steps in records), strict=True):
        batch, rewards, dones, infos = venv.step(np.array([step[0] for step in steps]))
        for env_index, (_, observation, reward, terminated, truncated, info, restart) in enumerate(steps):
            assert same(lane_of(batch, env_index), restart)
            assert (rewards[env_index], dones[env_index]) == (np.float32(reward), terminated or truncated)
            assert info.items() <= infos[env_index].items()
            returns[env_index], lengths[env_index] = returns[env_index] + reward, lengths[env_index] + 1
            if dones[env_index]:
                assert same(infos[env_index]["terminal_observation"], observation)
                assert infos[env_index]["TimeLimit.truncated"] == (not terminated)
                assert infos[env_index]["episode"]["r"] == pytest.approx(returns[env_index], abs=1e-6)
                assert infos[env_index]["episode"]["l"] == lengths[env_index]
                returns[env_index] = lengths[env_index] = 0


@every_game
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_vector_env_equals_gymnasiums_own_loop_over_single_environments(env_id, mode):
    extras = gym.make_vec(env_id, LANES, autoreset_mode=mode, max_episode_steps=LIMIT)
    theirs = gym.make_vec(env_id, LANES, "sync", {"autoreset_mode": mode}, max_episode_steps=LIMIT)
    assert type(extras).__name__ == "SimulatorVectorEnv"
    batch, rng, endings = extras.reset(seed=SEED)[0], np.random.default_rng(0), 0
    assert same(batch, theirs.reset(seed=SEED)[0])
    for _ in range(STEPS):
        actions = np.array([some_action(theirs.envs[0], one, rng) for one in iterate(extras.observation_space, batch)])
        (batch, *result, info), (expected_batch, *expected, expected_info) = extras.step(actions), theirs.step(actions)
        assert same(batch, expected_batch) and same(result[:2], expected[:2])
        assert (result[2] == expected[2] & ~expected[1]).all()
        for env_index in np.flatnonzero(expected_info.get("_final_obs", [])):
            assert same(info["final_obs"][env_index], expected_info["final_obs"][env_index])
        assert all((info[key] == expected_info[key]).all() for key in {"score", "found"} & set(expected_info))
        endings += (result[1] | result[2]).sum()
    assert endings >= LANES


def test_a_reset_mask_restarts_only_its_lanes():
    envs = gym.make_vec("FlappyBird-v0", 2, autoreset_mode=AutoresetMode.DISABLED)
    first, _ = envs.reset(seed=0)
    for _ in range(60):
        last, rewards, terminated, *_ = envs.step([0, 0])
    assert terminated.all() and not rewards.any()
    batch, _ = envs.reset(seed=0, options={"reset_mask": np.array([False, True])})
    assert (batch == [last[0], first[1]]).all()
    assert envs.step([0, 0])[2].tolist() == [True, False]


@every_game
def test_gymnasiums_checker_has_no_complaint(env_id, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(env_id, render_mode="rgb_array"))


@every_game
def test_sb3s_checker_objects_only_to_the_shape_of_labyrinths_tiles(env_id):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env_checker.check_env(gym.make(env_id))
    assert [str(warning.message) for warning in caught if "tiles" not in str(warning.message)] == []


@every_game
def test_observations_stay_in_their_space_and_are_not_overwritten(env_id):
    first, steps = record(env_id, SEED)
    env = gym.make(env_id)
    assert all(step[1] in env.observation_space for step in steps)
    assert same(first, env.reset(seed=SEED)[0])


@every_game
def test_a_restored_state_continues_exactly(env_id):
    def play(venv, batch, steps):
        rng, seen = np.random.default_rng(0), []
        for _ in range(steps):
            actions = np.array([some_action(venv, lane_of(batch, env_index), rng) for env_index in range(LANES)])
            batch, rewards, _, infos = venv.step(actions)
            seen.append((batch, rewards, [info["episode"] | {"t": 0} for info in infos if "episode" in info]))
        return seen

    original, other = (make_vec_env(env_id, LANES, seed, env_kwargs={"max_episode_steps": LIMIT}) for seed in (1, 2))
    batch = play(original, original.reset(), 25)[-1][0]
    state = original.get_state()
    expected = play(original, batch, 70)
    other.set_state(state)
    assert same(play(other, batch, 70), expected)


def test_a_state_of_another_size_is_refused():
    with pytest.raises(ValueError, match=r"has shape \(1, 6\), expected \(2, 6\)"):
        make_vec_env("FlappyBird-v0", 2).set_state(make_vec_env("FlappyBird-v0", 1).get_state())


@every_game
def test_a_deep_copy_plays_on_by_itself(env_id):
    env, rng = gym.make(env_id), np.random.default_rng(0)
    action = some_action(env, env.reset(seed=0)[0], rng)
    twin = copy.deepcopy(env)
    assert same(twin.step(action), env.step(action))


@pytest.mark.parametrize("action", [2, -1, 0.5, None, "1", [0, 1], np.int64(2), 2**70])
def test_an_action_outside_the_space_is_refused_and_not_played(action):
    env = gym.make("FlappyBird-v0")
    env.reset(seed=0)
    before = env.get_state()
    with pytest.raises(ValueError, match=r"Discrete\(2\)"):
        env.step(action)
    assert same(env.get_state(), before)


@pytest.mark.parametrize("action", [1, True, np.True_, np.uint8(1), np.array(1), np.array([1])])
def test_every_usual_spelling_of_an_action_is_played(action):
    env = gym.make("FlappyBird-v0")
    env.reset(seed=0)
    assert env.step(action)[0][2] == np.float32(-0.9)


def test_one_action_is_not_spread_over_many_lanes():
    envs = gym.make_vec("sb3_lab/Reacher-v0", 4)
    envs.reset()
    with pytest.raises(ValueError, match="Expected 4 action"):
        envs.step(np.zeros(4))


def test_stepping_before_a_reset_is_refused():
    with pytest.raises(gym.error.ResetNeeded):
        gym.make("FlappyBird-v0").step(0)


def test_only_games_with_masks_offer_them():
    env, envs = gym.make("Labyrinth5x5-v0"), gym.make_vec("Labyrinth5x5-v0", 2)
    assert (env.reset(seed=0)[0]["action_mask"] == env.action_masks()).all()
    assert (envs.reset(seed=0)[0]["action_mask"] == envs.action_masks()).all()
    assert not gym.make("FlappyBird-v0").has_wrapper_attr("action_masks")


def test_importing_the_games_is_light_and_respects_a_taken_name():
    script = """
import sys, gymnasium as gym
gym.register("FlappyBird-v0", "theirs:Env")
import sb3_lab
assert gym.spec("FlappyBird-v0").entry_point == "theirs:Env"
assert not {"torch", "numba", "pygame"} & set(sys.modules)
env = gym.make("sb3_lab:FlappyBirdPixels-v0", render_mode="rgb_array")
env.reset(), env.step(0)
assert not {"torch", "pygame"} & set(sys.modules)
env.render()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
