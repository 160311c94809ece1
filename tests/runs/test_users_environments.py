"""What a user's environment is given, how its episodes are scored, and what they see when it fails."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib

import sb3_lab
from sb3_lab.config.saved import read_config, write_config
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from sb3_lab.runs.evaluation.scoring import score
from sb3_lab.runs.factory.building import make_env
from tests.runs.commands import command, train

pytestmark = pytest.mark.usefixtures("no_curve")


class Shop(gym.Env):
    """Pays 100 on the last day, if there is one."""

    observation_space = action_space = gym.spaces.Discrete(2)
    goal = None

    def __init__(self, days=3, goal=None, fault=None):
        if days == 0:
            raise ValueError("A shop opens for at least a day.")
        if fault == "constructor":
            len(days)
        self.days, self.fault, Shop.goal = days, fault, goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return 0, {}

    def step(self, action):
        if self.fault == "file":
            Path("absent.csv").read_text()
        self.day += 1
        over = self.day == self.days
        return 0, 100.0 * over, over, False, {"profit": np.float32(2 * self.day), "mood": "fine", "score": 1}


SHOP = f"--algo random --env {__name__}:Shop -n 4 --eval-freq 4 --eval-episodes 2"


def shop(**kwargs):
    return sb3_lab.preset("random", Shop, env_kwargs=kwargs).changed(n_timesteps=1, eval_episodes=2)


def test_a_tuple_stays_one_from_flags_from_python_and_through_the_saved_config():
    goal = (1, [2, (3,)])
    run = train(f"{SHOP} --env-kwargs goal:(1,[2,(3,)])")
    assert Shop.goal == goal
    Shop.goal = None
    assert command(f"evaluate {run} --trust {__name__}") == 0
    assert Shop.goal == goal
    sb3_lab.build(shop(goal=((1, 2),)).changed(seed=1))
    assert Shop.goal == ((1, 2),)


class TestLongEpisodes:
    @pytest.fixture(autouse=True)
    def short_limit(self, monkeypatch):
        monkeypatch.setattr("sb3_lab.runs.factory.env_stack.EVALUATION_STEP_LIMIT", 20)

    @pytest.mark.filterwarnings("error:Evaluation cuts")
    @pytest.mark.parametrize("days", [20, 24, 199])
    def test_one_that_ends_is_played_to_its_end(self, days):
        [evaluation] = sb3_lab.train_run(shop(days=days)).evaluations
        assert (evaluation.mean_return, evaluation.lengths.tolist(), evaluation.cut_episodes) == (100, [days] * 2, 0)

    def test_one_that_does_not_is_reported_as_cut(self, capsys):
        with pytest.warns(UserWarning, match="after 20 steps"):
            run = train(f"{SHOP} --env-kwargs days:-1")
            assert "2 of 2 episodes had not ended after 20 steps" in capsys.readouterr().out
            assert command(f"evaluate {run} --trust {__name__} --json") == 0
        assert json.loads(capsys.readouterr().out)["cut_episodes"] == 2
        assert read_evaluations(run.evaluations)[0].cut_episodes == 2

    def test_the_users_own_limit_is_an_ending(self):
        [evaluation] = sb3_lab.train_run(shop(days=-1, max_episode_steps=30)).evaluations
        assert (evaluation.lengths.tolist(), evaluation.cut_episodes) == ([30, 30], 0)


def test_evaluation_reports_the_users_info_values(capsys):
    run = train(f"{SHOP} -params monitor_kwargs.info_keywords:[profit,mood]")
    assert "  profit 6 (95% t interval 6 to 6)" in capsys.readouterr().out
    assert read_evaluations(run.evaluations)[0].info == {"profit": 6}
    assert command(f"evaluate {run} --trust {__name__} --info-keywords score --json") == 0
    assert json.loads(capsys.readouterr().out)["info/score"] == 1
    assert command(f"evaluate {run} --trust {__name__} --info-keywords proffit") == 2
    assert "Did you mean 'profit'" in capsys.readouterr().err


@pytest.mark.parametrize(("fault", "error"), [("constructor", TypeError), ("file", FileNotFoundError)])
def test_a_bug_in_the_environment_keeps_its_traceback(fault, error):
    with pytest.raises(error):
        command(f"train {SHOP} --env-kwargs fault:{fault}")


def test_a_bug_in_a_worker_keeps_its_traceback():
    with pytest.raises(FileNotFoundError, match=r"Path.*read_text"):
        command(f"train {SHOP} --env-kwargs fault:file --vec-env subproc")


def test_a_bug_in_a_module_keeps_its_traceback(monkeypatch):
    Path("buggy.py").write_text("len(3)")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(TypeError, match="no len"):
        command("train --env buggy:Own-v0")


@pytest.mark.parametrize(("kwargs", "cause"), [("days:0", "at least a day"), ("dais:1", "Did you mean 'days'")])
def test_a_refused_keyword_gets_one_line(kwargs, cause, capsys):
    assert command(f"train {SHOP} --env-kwargs {kwargs}") == 2
    assert cause in capsys.readouterr().err


def test_gymnasiums_episode_statistics_may_be_listed():
    config = shop().changed(env_wrapper=gym.wrappers.RecordEpisodeStatistics, n_timesteps=7)
    assert sb3_lab.train_run(config).evaluations[-1].mean_return == 100


def test_a_recurrent_agent_is_scored_with_its_state():
    config = sb3_lab.preset(sb3_contrib.RecurrentPPO, "Pendulum-v1", env_kwargs={"max_episode_steps": 20})
    config = config.changed(n_envs=1, n_steps=8, batch_size=8, use_sde=False, policy_kwargs={"lstm_hidden_size": 4})
    agent, env, returns = sb3_lab.build(config, seed=0), gym.make("Pendulum-v1", max_episode_steps=20), []
    agent.policy.action_net.weight.data *= 300  # so that the state shows in the actions
    for remembers in (True, False):
        (observation, _), state, total = env.reset(seed=5), None, 0
        for _ in range(20):
            action, state = agent.predict(observation, state if remembers else None, deterministic=True)
            observation, reward, *_ = env.step(action)
            total += reward
        returns.append(total)
    assert score(agent, config, 1, 5).mean_return == pytest.approx(returns[0], rel=1e-5) != returns[1]


class TestBareModels:
    def test_one_is_scored_on_the_environment_that_is_named(self, capsys):
        agent = sb3_lab.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, seed=0)
        agent.save("model")
        Path("config.yml").write_text("something: else")
        assert command("evaluate model.zip --env CartPole-v1 --episodes 3 --seed 5 --json") == 0
        expected, _ = sb3_lab.evaluate_policy(agent, sb3_lab.make_vec_env("CartPole-v1", 3, seed=5), 3)
        assert json.loads(capsys.readouterr().out)["mean_return"] == pytest.approx(expected)

    @pytest.mark.parametrize(("flags", "cause"), [("", "with --env"), ("--env Acrobot-v1", "Acrobot-v1 has Box")])
    def test_no_environment_or_another_gets_one_line(self, flags, cause, capsys):
        sb3_lab.DQN("MlpPolicy", "CartPole-v1", buffer_size=10).save("model")
        assert command(f"evaluate model.zip {flags}") == 2
        [line] = capsys.readouterr().err.splitlines()
        assert cause in line

    def test_its_environment_may_come_from_a_package(self, monkeypatch):
        Path("lakes.py").write_text(
            "import gymnasium\ngymnasium.register('Lake-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv')"
        )
        monkeypatch.syspath_prepend(Path.cwd())
        sb3_lab.RandomAgent("MlpPolicy", "FrozenLake-v1").save("model")
        assert command("evaluate model --env Lake-v0 --gym-packages lakes --episodes 1") == 0
        del gym.registry["Lake-v0"]


class TestAtari:
    @pytest.fixture(autouse=True)
    def needs_atari(self):
        pytest.importorskip("ale_py")

    @staticmethod
    def count_frames_per_step(config):
        env = make_env(config, 1, seed=0)
        env.reset()
        return set(np.diff([env.step(np.array([0]))[3][0]["episode_frame_number"] for _ in range(4)]).tolist())

    @pytest.mark.parametrize(
        ("algo", "env"),
        [("dqn", "ALE/Breakout-v5"), ("ppo", "Pong-v4"), ("a2c", "ALE/Pong-v5"), ("dqn2013", "ALE/Pong-v5")],
    )
    def test_a_step_is_four_frames(self, algo, env):
        assert self.count_frames_per_step(sb3_lab.preset(algo, env)) == {4}

    def test_other_keywords_do_not_bring_the_second_skip_back(self):
        config = sb3_lab.preset("dqn", "ALE/Pong-v5").changed(env_kwargs={"mode": 1})
        assert config.env_kwargs == {"mode": 1, "frameskip": 1}
        assert config.changed(env_wrapper=None).env_kwargs == {"mode": 1}

    def test_a_run_of_the_first_release_keeps_the_environment_that_it_had(self):
        write_config(sb3_lab.preset("dqn", "ALE/Pong-v5").pinned().changed(env_kwargs={}), "config.yml")
        assert read_config("config.yml") == sb3_lab.preset(conf="config.yml")
        assert self.count_frames_per_step(read_config("config.yml")) == {16}


def test_an_environment_with_no_learner_for_its_actions_is_refused():
    class Talking(Shop):
        action_space = gym.spaces.Text(3)

    with pytest.raises(UserError, match=r"action is a Text space"):
        sb3_lab.preset(env=Talking)
