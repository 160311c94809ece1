import gymnasium as gym
import numpy as np
import pytest

from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab_envs.drawing import pygame, to_array
from sb3_lab_envs.reacher.render import picture
from sb3_lab_envs.registry import GAMES


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    yield
    pygame.quit()


def film(name, seed):
    env = gym.make(f"sb3_lab/{name}", render_mode="rgb_array_list")
    env.reset(seed=seed)
    env.action_space.seed(seed)
    for _ in range(3):
        masked = env.has_wrapper_attr("action_masks")
        env.step(env.unwrapped.action_masks().argmax() if masked else env.action_space.sample())
    return np.array(env.render())


@pytest.mark.parametrize("name", GAMES)
def test_pictures_are_not_blank_and_change_and_a_seed_repeats_them(name):
    pygame.display.quit()  # another test may have opened a window
    frames = film(name, seed=0)
    assert frames.dtype == np.uint8 and frames[0].std() > 10
    assert np.diff(frames, axis=0).any(axis=(1, 2, 3)).all()
    assert (film(name, seed=0) == frames).all()
    assert not pygame.display.get_init()


def test_the_goal_lights_up_while_touched():
    observation, _ = gym.make("sb3_lab/Reacher-v0").reset(seed=0)
    greens = []
    for height in (-9.0, -10.0):  # 4 and 3 above the hand.
        observation[26:29] = 0, height, 0
        red, green, blue = picture(observation, 0).astype(int).transpose(2, 0, 1)
        greens.append((green > np.maximum(red, blue) + 40).sum())
    assert greens[0] == 0 and greens[1] > 1000


def test_twenty_arms_are_drawn_five_by_four():
    venv = make_vec_env("Reacher-v0", 20, seed=0)
    venv.reset()
    height, width, _ = venv.render().shape
    assert width * 4 == height * 5 and len(venv.get_images()) == 20


def test_the_window_shows_each_step_until_the_user_closes_it():
    shown, drawn = (gym.make("FlappyBird-v0", render_mode=mode) for mode in ("human", "rgb_array"))
    for env in (shown, drawn):
        env.reset(seed=0)
        env.step(0)
    assert (to_array(pygame.display.get_surface()) == drawn.render()).all()
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert shown.step(0)[1] == shown.step(0)[1] == 0.1
    assert not pygame.display.get_init()


def test_text_is_drawn_by_all_three_adapters():
    env, envs = gym.make("Labyrinth5x5-v0", render_mode="ansi"), gym.make_vec("Labyrinth5x5-v0", 1, render_mode="ansi")
    venv = make_vec_env("Labyrinth5x5-v0", seed=0, env_kwargs={"render_mode": "ansi"})
    env.reset(seed=0), envs.reset(seed=0), venv.reset()
    assert env.render() == envs.render()[0] == venv.render() and env.render().count("\n") >= 5
