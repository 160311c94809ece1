import csv
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import get_monitor_files
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_lab.common.envs.vec_env import SimulatorVecEnv, make_vec_env
from sb3_lab.errors import UserError
from sb3_lab.masks import MaskInInfo


@pytest.mark.parametrize("env_id", ["Reacher-v0", "sb3_lab/Reacher-v0", "sb3_lab:Reacher-v0"])
def test_every_spelling_of_our_ids_is_batched(env_id):
    assert isinstance(make_vec_env(env_id, 2), SimulatorVecEnv)


def test_asking_for_single_environments_gives_the_same_episodes():
    batched, looped = (make_vec_env("Reacher-v0", 3, seed=5, vec_env_cls=cls) for cls in (None, DummyVecEnv))
    assert isinstance(looped, DummyVecEnv)
    assert (batched.reset() == looped.reset()).all()


def test_a_second_reset_deals_new_episodes_until_it_is_seeded_again():
    venv = make_vec_env("Reacher-v0", 2, seed=0)
    first = venv.reset()
    assert (venv.reset() != first).any()
    venv.seed(0)
    assert (venv.reset() == first).all()


def test_other_environments_get_sb3s_vec_env_and_can_be_drawn():
    venv = make_vec_env("CartPole-v1", 2, seed=3)
    assert (venv.reset()[1] == gym.make("CartPole-v1").reset(seed=4)[0]).all()
    assert venv.render_mode == "rgb_array"


def test_another_environments_masks_are_copied_into_info():
    class Masked(gym.Wrapper):
        def action_masks(self):
            return np.array([True, False])

    venv = make_vec_env("CartPole-v1", wrapper_class=Masked)
    venv.reset()
    assert is_wrapped(venv.envs[0], MaskInInfo)
    assert venv.step([0])[3][0]["action_mask"].tolist() == [True, False]


def test_maskable_ppo_finds_the_masks():
    venv = make_vec_env("Labyrinth5x5-v0", 3, seed=0)
    assert (venv.reset()["action_mask"] == get_action_masks(venv)).all()
    assert is_masking_supported(venv) and not is_masking_supported(make_vec_env("FlappyBird-v0"))


def test_options_reach_their_own_lane():
    position = make_vec_env("Labyrinth5x5-v0", seed=9).reset()
    position = {key: position[key][0] for key in ("tiles", "spare", "pawns", "target")}
    venv = make_vec_env("Labyrinth5x5-v0", 2, seed=0)
    venv.set_options([{}, {"position": position}])
    assert [(tiles == position["tiles"]).all() for tiles in venv.reset()["tiles"]] == [False, True]


def test_episodes_are_logged_in_monitors_format(tmp_path):
    venv = make_vec_env("FlappyBird-v0", 2, monitor_dir=tmp_path / "new", monitor_kwargs={"info_keywords": ["score"]})
    venv.reset()
    for _ in range(31):  # 36 pixels up in 8 frames, then 172 down in 23.
        venv.step([0, 0])
    venv.close()
    (path,) = get_monitor_files(tmp_path / "new")
    header, *lines = Path(path).read_text().splitlines()
    assert json.loads(header.removeprefix("#"))["env_id"] == "sb3_lab/FlappyBird-v0"
    assert [(row["r"], row["l"], row["score"]) for row in csv.DictReader(lines)] == [("2.0", "31", "0")] * 2


@pytest.mark.parametrize(
    ("kwargs", "complaint"),
    [
        ({"gap": "easy"}, "no keyword 'gap'.*score_limit, gaps"),
        ({"gaps": "medium"}, "'hard' or 'easy'"),
        ({"score_limit": 0}, "score_limit must be a whole number"),
        ({"render_mode": "ansi"}, "no render mode 'ansi'"),
    ],
)
def test_a_bad_keyword_is_named(kwargs, complaint):
    with pytest.raises(UserError, match=complaint):
        make_vec_env("FlappyBird-v0", env_kwargs=kwargs)


def test_batched_lanes_take_monitors_other_keywords(tmp_path):
    make_vec_env("FlappyBird-v0", monitor_dir=tmp_path, monitor_kwargs={"allow_early_resets": True}).close()
    assert len(get_monitor_files(tmp_path)) == 1
