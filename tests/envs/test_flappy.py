import gymnasium as gym
import numpy as np
import pytest

import sb3_lab_envs  # noqa: F401


class NaiveFlappy:
    """The classic game with a list of pipes and rectangles. ``gap_top(n)`` gives the gap of the n-th pipe."""

    def __init__(self, gap_top):
        self.gap_top, self.y, self.velocity, self.score = gap_top, 244, -9, 0
        self.pipe_xs = [488, 632]

    def boxes(self):
        for number, x in enumerate(self.pipe_xs):
            yield x, -1000, x + 52, self.gap_top(number)
            yield x, self.gap_top(number) + 100, x + 52, 1000

    def step(self, flap):
        if flap and self.y > -48:
            self.velocity = -9
        elif self.velocity < 10:
            self.velocity += 1
        self.y += self.velocity
        self.pipe_xs = [x - 4 for x in self.pipe_xs]
        if any(0 < x < 5 for x in self.pipe_xs):
            self.pipe_xs.append(298)
        hits = (
            left < 91 and right > 57 and top < self.y + 24 and bottom > self.y
            for left, top, right, bottom in self.boxes()
        )
        if self.y + 24 >= 403.48 or any(hits):
            return -1.0
        before, self.score = self.score, sum(x + 26 < 57 + 17 for x in self.pipe_xs)
        return 1.0 if self.score > before else 0.1


def steer(observation):
    return int(observation[1] < -0.5)


def gap_tops(observation):
    top = 50 * observation[1] + 200 * observation[5] + 200 - 50
    return round(top), round(top + 100 * observation[3])


def play_beside_the_naive_game(seed, slips):
    """Yield (naive game, its reward, our step) until the episode ends."""
    env, rng = gym.make("FlappyBird-v0", score_limit=8), np.random.default_rng(seed)
    observation, _ = env.reset(seed=seed)
    gaps = list(gap_tops(observation))
    naive, ended = NaiveFlappy(lambda number: gap_tops(observation)[1] if number == len(gaps) else gaps[number]), False
    while not ended:
        action = steer(observation) ^ (rng.random() < slips)
        observation, *_ = step = env.step(action)
        reward, ended = naive.step(action), step[2] or step[3]
        gaps += gap_tops(observation)[1:] * (len(naive.pipe_xs) - len(gaps))
        yield naive, action, reward, step


@pytest.mark.parametrize(("steep", "share_of_outer_gaps"), [(False, 0.31), (True, 0.5)])
def test_steep_deals_the_same_gaps_with_the_outer_ones_more_often(steep, share_of_outer_gaps):
    observations, _ = gym.make_vec("FlappyBird-v0", 4000, steep=steep).reset(seed=0)
    tops = np.array([gap_tops(observation) for observation in observations])
    assert set(tops.ravel()) == set(range(80, 222))
    # A quarter of the draws fall within 3/16 - 2/64 of each end of the range, which is 22 pixels.
    assert ((tops < 102) | (tops > 199)).mean() == pytest.approx(share_of_outer_gaps, abs=0.02)


@pytest.mark.parametrize("slips", [0.0, 0.01, 0.05, 0.6])
def test_games_match_a_naive_model(slips):
    for seed in range(25):
        for naive, _, expected, (observation, reward, terminated, _, info) in play_beside_the_naive_game(seed, slips):
            assert (reward, terminated, info["score"]) == (expected, expected == -1, naive.score)
            first, second = [x for x in naive.pipe_xs if x + 52 >= 57][:2]
            by_hand = [
                (first - 57) / 100,
                naive.velocity / 10,
                (second - first - 148) / 4,
                (min(naive.y, 380) - 188) / 200,
            ]
            assert np.abs(observation[[0, 2, 4, 5]] - by_hand).max() < 1e-6


def test_the_first_point_comes_on_frame_111_and_the_limit_truncates():
    env = gym.make("FlappyBird-v0", gaps="easy", score_limit=1)
    observation, _ = env.reset(seed=0)
    for _ in range(110):
        observation, reward, *_ = env.step(steer(observation))
        assert reward == 0.1
    assert env.step(steer(observation))[1:] == (1.0, False, True, {"score": 1})


def test_a_flap_lifts_45_pixels_in_9_frames():
    env = gym.make("FlappyBird-v0")
    start = env.reset(seed=0)[0][5]
    heights = [env.step(action)[0][5] for action in [1] + [0] * 9]
    assert 200 * (start - min(heights)) == pytest.approx(45, abs=1e-3) and np.argmin(heights) == 8


def test_flapping_for_ever_survives_the_ceiling_but_not_the_first_pipe():
    env = gym.make("FlappyBird-v0")
    env.reset(seed=0)
    steps = [env.step(1) for _ in range(100)]
    assert [step[2] for step in steps] == [False] * 99 + [True]
    assert all(step[0] in env.observation_space for step in steps)


@pytest.mark.parametrize(("gaps", "tops"), [("hard", range(80, 222)), ("easy", range(100, 171, 10))])
def test_gaps_cover_their_range_independently(gaps, tops):
    pairs = np.array([gap_tops(one) for one in gym.make_vec("FlappyBird-v0", 3000, gaps=gaps).reset(seed=0)[0]])
    assert set(pairs.ravel()) == set(tops)
    assert abs(np.corrcoef(pairs.T)[0, 1]) < 0.06


def test_a_frame_is_the_screen_shrunk_by_area():
    env = gym.make("FlappyBirdPixels-v0")
    stack, _ = env.reset(seed=3)
    rows, columns = (np.linspace(0, side, 81) for side in (404.48, 288))
    for naive, action, reward, _ in play_beside_the_naive_game(seed=3, slips=0):
        before, stack, expected = stack, env.step(action)[0], np.zeros((80, 80))
        for shade, (left, top, right, bottom) in [(255, (57, naive.y, 91, naive.y + 24))] + [
            (128, box) for box in naive.boxes()
        ]:
            expected += shade * np.outer(np.diff(rows.clip(top, bottom)), np.diff(columns.clip(left, right)))
        assert reward == -1 or np.abs(stack[3] - expected / (rows[1] * columns[1])).max() <= 1
        assert (stack[:3] == before[1:]).all()
    assert naive.score >= 2


def test_the_first_stack_is_not_blank_and_a_one_pixel_move_shows():
    env = gym.make("FlappyBirdPixels-v0")
    stack, _ = env.reset(seed=0)
    assert stack.max() == 255 and (stack == stack[0]).all()
    for _ in range(9):  # Velocities -8 to 0.
        stack = env.step(0)[0]
    assert (stack[1] != stack[2]).any() and (stack[2] == stack[3]).all()
