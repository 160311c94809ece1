import json
import pickle

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image, ImageSequence

import sb3_lab
from scripts.ship_agent import ship
from tests.runs.commands import CARTPOLE, CORRIDOR, SMALL, TOYS, command, merge_params, train

pytestmark = pytest.mark.usefixtures("no_curve")


def evaluate(flags, capsys):
    capsys.readouterr()
    assert command(f"evaluate {flags} --json") == 0
    return json.loads(capsys.readouterr().out)


def play_by_hand(agent, env, seed):
    observation, _ = env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(agent.predict(observation, deterministic=True)[0])
        total, over = total + reward, terminated or truncated
    return total


def test_the_score_is_that_of_a_plain_loop_over_raw_observations(capsys):
    run = train(f"--algo ddpg --env Pendulum-v1 -n 100 --eval-freq 0 -params {SMALL} n_envs:1 normalize:True")
    returns = [play_by_hand(sb3_lab.load(run), gym.make("Pendulum-v1"), seed) for seed in (5, 6, 7)]
    summary = evaluate(f"{run} --episodes 3 --seed 5", capsys)
    assert summary["mean_return"] == pytest.approx(np.mean(returns), rel=1e-4)
    assert summary["ci95"][0] < summary["mean_return"] < summary["ci95"][1]
    assert summary["episodes"] == 3


@pytest.mark.parametrize(
    ("env", "kwargs", "measure", "expected"),
    [
        ("Labyrinth5x5-v0", "", "win_rate", pytest.approx(0, abs=0.1)),
        ("Labyrinth5x5-v0", "--env-kwargs players:1", "turns_per_target", pytest.approx(31, rel=0.3)),
        ("FlappyBird-v0", "", "score", 0),
    ],
)
def test_a_random_agent_gets_its_known_score_in_the_games_own_measure(env, kwargs, measure, expected, capsys):
    run = train(f"--algo random --env {env} {kwargs} -n 10 --eval-freq 0 --seed 0")
    assert evaluate(f"{run} --episodes 30", capsys)[measure] == expected


def test_labyrinth_weights_are_scored_on_a_board_of_another_size(capsys):
    run = train("--env Labyrinth5x5-v0 -n 8 --eval-freq 0 -params n_envs:2 policy:LabyrinthPolicy")
    assert evaluate(f"{run} --episodes 2 --env-kwargs size:9 max_turns:3", capsys)["mean_length"] == 3


class TestFilming:
    @pytest.fixture
    def flags(self):
        return f"{train(f'--algo random {CORRIDOR} -n 10 --eval-freq 0')} --trust {TOYS}"

    def test_a_gif_shows_the_whole_episode_of_anybodys_environment(self, flags):
        assert command(f"evaluate {flags} --video films/game.GIF") == 0
        with Image.open("films/game.GIF") as film:
            lit = [np.count_nonzero(np.asarray(frame.convert("L"))[0]) for frame in ImageSequence.Iterator(film)]
        assert lit == list(range(0, 31, 3))

    def test_a_video_shows_it_too(self, flags):
        assert command(f"evaluate {flags} --video game.mp4") == 0
        brightness = [frame.mean() for frame in imageio.mimread("game.mp4")]
        assert len(brightness) == 11
        assert brightness == sorted(brightness)

    def test_the_lunar_lander_is_filmed_although_it_trains_with_no_render_mode(self):
        pytest.importorskip("Box2D")
        run = train("--algo random --env LunarLander-v3 -n 10 --eval-freq 0")
        assert command(f"evaluate {run} --episodes 1 --env-kwargs max_episode_steps:5 --video lander.gif") == 0
        with Image.open("lander.gif") as film:
            assert film.n_frames == 6

    def test_an_unknown_format_is_refused(self, flags, capsys):
        assert command(f"evaluate {flags} --video game.txt") == 2
        assert ".gif" in capsys.readouterr().err

    def test_an_environment_that_draws_nothing_is_refused(self, capsys):
        run = train(f"--algo random --env runs/Blind-v0 --gym-packages {TOYS} -n 10 --eval-freq 0")
        assert command(f"evaluate {run} --trust {TOYS} --video game.gif") == 2
        assert "cannot be recorded" in capsys.readouterr().err


def test_a_run_that_names_the_users_module_is_not_opened_without_trust(capsys):
    run = train(f"--algo random {CORRIDOR} -n 10 --eval-freq 0")
    assert command(f"evaluate {run}") == 2
    assert f"--trust {TOYS}" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [CARTPOLE, "--algo ppo --env CartPole-v1 -params n_steps:32 n_envs:2 batch_size:32"])
def test_a_run_is_evaluated_and_extended_with_unpickling_forbidden(flags, monkeypatch, capsys):
    run = train(f"{flags} normalize:True -n 64 --eval-freq 0 --keep-checkpoint")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, lambda *arguments, **kwargs: pytest.fail("Something was unpickled."))
    assert evaluate(f"{run} --episodes 2", capsys)["episodes"] == 2
    assert command(f"train --resume {run} -n 128") == 0


def test_a_shipped_agent_is_smaller_than_its_run_and_plays_the_same(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sb3_lab.runs.directory.loading.AGENTS", tmp_path / "agents")
    settings = merge_params(SMALL, "n_envs:1 policy_kwargs.net_arch:[128,128]")
    run = train(f"--env FlappyBird-v0 -n 99 --eval-freq 0 -params {settings}")
    shipped = ship(run.path, tmp_path / "agents")
    assert shipped.final_model.stat().st_size < 0.4 * run.final_model.stat().st_size
    assert "--seed" in (shipped.path / "provenance.yml").read_text()
    assert sb3_lab.pretrained("sb3_lab/FlappyBird-v0").num_timesteps == 104
    assert evaluate("FlappyBird-v0 --episodes 3", capsys)["ci95"] == evaluate(f"{run} --episodes 3", capsys)["ci95"]
    with pytest.raises(ValueError, match="Did you mean 'FlappyBird-v0'"):
        sb3_lab.pretrained("Flappybird")
