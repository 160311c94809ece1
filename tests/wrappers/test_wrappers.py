import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab.errors import UserError
from sb3_lab.wrappers import (
    Blur,
    ClipReward,
    FrameSkip,
    ObservationNoise,
    ShuffleFrames,
    StackDepth,
    TerminationPenalty,
)
from sb3_lab.wrappers.frames import stacked_frames

PIXELS, STATE = "FlappyBirdPixels-v0", "FlappyBird-v0"
FALL = 31  # The frames that a bird lasts without a flap.


def fall(venv, steps=FALL):
    venv.reset()
    return [venv.step(np.zeros(venv.num_envs, int)) for _ in range(steps)]


class Dot(gym.Env):
    """One red pixel in a channels-last image, beside a mask and a count."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (9, 9, 3), np.uint8),
        action_mask=gym.spaces.Box(0, 1, (2,), np.float32),
        count=gym.spaces.Box(0, 9, (1,), np.int64),
    )

    def reset(self, **kwargs):
        image = np.zeros((9, 9, 3), np.uint8)
        image[4, 4, 0] = 255
        return {"image": image, "action_mask": np.array([1, 0], np.float32), "count": np.array([3])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_noise_has_its_spread_and_reaches_last_observations():
    clean = fall(make_vec_env(STATE, 400, seed=0))[-1]
    noisy = fall(ObservationNoise(make_vec_env(STATE, 400, seed=0), std=0.02))[-1]
    last_clean, last_noisy = (np.array([info["terminal_observation"] for info in step[3]]) for step in (clean, noisy))
    for error in (noisy[0] - clean[0], last_noisy - last_clean):
        assert error[:, 0].std() == pytest.approx(0.02, rel=0.1) and abs(error[:, 0].mean()) < 0.003


def test_noise_on_an_image_saturates_and_leaves_masks_and_counts():
    venv = ObservationNoise(DummyVecEnv([Dot]), std=10, seed=0)
    for seen in (venv.reset(), venv.step([0])[3][0]["terminal_observation"]):
        assert seen["image"].dtype == np.uint8 and 10 < np.sort(seen["image"], axis=None)[-2] < 60
        assert seen["action_mask"].ravel().tolist() == [1, 0] and seen["count"] == 3


@pytest.mark.parametrize("wrap", [lambda venv: ObservationNoise(venv, 5), ShuffleFrames])
def test_chance_follows_the_environments_seed_and_can_be_restored(wrap):
    first, twin, other = (wrap(make_vec_env(PIXELS, 4, seed=seed)) for seed in (0, 0, 1))
    expected = fall(first, 4)[-1][0]
    assert (fall(twin, 4)[-1][0] == expected).all() and (fall(other, 4)[-1][0] != expected).any()
    other.seed(0)
    assert (fall(other, 4)[-1][0] == expected).all()
    state = first.get_state()
    shown = first.transform(expected)
    first.set_state(state)
    assert (first.transform(expected) == shown).all()


def test_blur_spreads_a_dot_as_a_gaussian_within_its_channel():
    image = Blur(DummyVecEnv([Dot]), sigma=1).reset()["image"][0]
    assert image[4, 4:7, 0].tolist() == [round(255 / (2 * np.pi) * np.exp(-x * x / 2)) for x in range(3)]
    assert not image[..., 1:].any()


def test_blur_keeps_stacked_frames_apart():
    stacks = [step[0][0] for step in fall(Blur(make_vec_env(PIXELS, seed=0), sigma=2), 3)]
    assert (stacks[2][:3] == stacks[1][1:]).all() and 0 < stacks[2].max() < 255


def test_shuffling_reorders_whole_frames_for_each_lane():
    ordered = fall(make_vec_env(PIXELS, seed=0), 4)[-1][0][0]
    shuffled = fall(ShuffleFrames(make_vec_env(PIXELS, 200, seed=0)), 4)[-1][0]
    numbers = {frame.tobytes(): number for number, frame in enumerate(ordered)}
    orders = {tuple(numbers[frame.tobytes()] for frame in stack) for stack in shuffled}
    assert len(orders) == 24 and all(sorted(order) == [0, 1, 2, 3] for order in orders)


@pytest.mark.parametrize("depth", [1, 2, 4, 6])
@pytest.mark.parametrize(("env_id", "channels"), [(PIXELS, 1), (STATE, 6)])
def test_stack_depth_shows_the_last_frames_of_the_same_episode(env_id, channels, depth):
    plain, deep = make_vec_env(env_id, seed=0), StackDepth(make_vec_env(env_id, seed=0), depth)
    history = [plain.reset()[0, -channels:]] * depth
    assert (deep.reset()[0] == np.concatenate(history)).all()
    for _ in range(FALL + 3):
        (frames, _, done, (info,)), (stack, _, _, (deep_info,)) = plain.step([0]), deep.step([0])
        if done[0]:
            last = np.concatenate([*history[1:], info["terminal_observation"][-channels:]])
            assert (deep_info["terminal_observation"] == last).all()
        history = [frames[0, -channels:]] * depth if done[0] else [*history[1:], frames[0, -channels:]]
        assert (stack[0] == np.concatenate(history)).all() and stack[0] in deep.observation_space


def test_a_restored_stack_goes_on_where_it_was():
    first, second = (StackDepth(make_vec_env(STATE, seed=0), 3) for _ in range(2))
    fall(first, 5)
    second.set_state(first.get_state())
    second.venv.set_state(first.venv.get_state())
    assert (second.step([1])[0] == first.step([1])[0]).all()


def test_frames_are_counted_through_other_wrappers():
    assert stacked_frames(VecNormalize(StackDepth(make_vec_env(PIXELS), 2))) == 2
    assert stacked_frames(make_vec_env(PIXELS, wrapper_class=FrameSkip, wrapper_kwargs={"skip": 2})) == 4
    assert stacked_frames(VecFrameStack(make_vec_env("CartPole-v1"), 3)) == 3


def test_frame_skip_sums_rewards_and_stops_at_the_end():
    steps = fall(make_vec_env(STATE, wrapper_class=FrameSkip, wrapper_kwargs={"skip": 4}), 8)
    assert [step[1][0] for step in steps] == pytest.approx([0.4] * 7 + [0.1 + 0.1 - 1])
    assert steps[-1][3][0]["episode"]["l"] == FALL


@pytest.mark.parametrize(
    ("wrapper", "kwargs", "flying", "crashing"),
    [
        (ClipReward, {"sign": True}, 1, -1),
        (ClipReward, {"low": -0.5, "high": 0.05}, 0.05, -0.5),
        (TerminationPenalty, {"penalty": 9}, 0.1, -10),
    ],
)
def test_shaped_rewards_leave_the_reported_return_true(wrapper, kwargs, flying, crashing):
    steps = fall(wrapper(make_vec_env(STATE), **kwargs))
    assert [step[1][0] for step in steps] == pytest.approx([flying] * (FALL - 1) + [crashing])
    assert steps[-1][3][0]["episode"]["r"] == 2.0 and wrapper.training_only


def test_a_time_limit_is_not_penalised():
    _, rewards, dones, _ = fall(TerminationPenalty(make_vec_env(STATE, env_kwargs={"max_episode_steps": 5})), 5)[-1]
    assert dones[0] and rewards[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("env_id", "wrapper", "kwargs", "complaint"),
    [
        (STATE, Blur, {"sigma": 1}, "needs an image"),
        (STATE, ShuffleFrames, {}, "Put StackDepth before it"),
        (STATE, ObservationNoise, {"std": float("nan")}, "std must be a finite number"),
        (STATE, StackDepth, {"depth": 0}, "depth must be a whole number"),
        (STATE, ClipReward, {"low": 1, "high": -1}, "low <= high"),
        (STATE, TerminationPenalty, {"penalty": -1}, "is subtracted"),
        ("FrozenLake-v1", ObservationNoise, {"std": 1}, "needs real numbers"),
        ("FrozenLake-v1", StackDepth, {"depth": 2}, "needs a Box"),
    ],
)
def test_a_wrapper_that_cannot_work_says_why(env_id, wrapper, kwargs, complaint):
    with pytest.raises(UserError, match=complaint):
        wrapper(make_vec_env(env_id), **kwargs)
