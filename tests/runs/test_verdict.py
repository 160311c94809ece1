"""A run says whether it learned, and ends at its target."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import sb3_lab
from sb3_lab.common.envs.stepping import LeanVecEnv
from sb3_lab.common.evaluation import play_episodes
from sb3_lab.config.presets import build_config
from sb3_lab.runs.evaluation import probing, random_play
from sb3_lab.runs.evaluation.measures import is_clearly_greater
from sb3_lab.runs.evaluation.probing import compute_discounted_returns, probe
from sb3_lab.runs.reporting import curve
from tests.runs.commands import command, evaluations, train, weights

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = "learning_starts:20 batch_size:16 train_freq:2 learning_rate:0.02 buffer_size:999 policy_kwargs.net_arch:[8]"


class Pays(gym.Env):
    """Three steps, each of which pays ``base + gain * action``. It cannot draw, but its constructor hides that."""

    observation_space = spaces.Box(0, 3, (1,))

    def __init__(self, base=0.0, gain=1.0, continuous=False, masked=False, **_):
        self.base, self.gain = base, gain
        self.action_space = spaces.Box(1000, 2000, (1,)) if continuous else spaces.Discrete(2)
        self.info = {"action_mask": np.int8([0, 1])} if masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32([0]), dict(self.info)

    def step(self, action):
        self.age += 1
        return np.float32([self.age]), self.base + self.gain * np.sum(action), self.age == 3, False, dict(self.info)

    def get_state(self):
        return {"age": self.age}

    def set_state(self, state):
        self.age = state["age"]


gym.register("runs/Pays-v0", lambda **kwargs: Pays(**kwargs))


@pytest.fixture
def plain(tmp_path):
    """Flags for the constructors' own defaults, whatever the presets are."""
    (tmp_path / "plain.yml").write_text("default: {n_timesteps: 240, eval_freq: 60, final_episodes: 10}")
    return "--env runs/Pays-v0 -conf plain.yml --seed 0"


def test_a_run_that_learned_says_so_quietly(plain, capsys, recwarn):
    train(f"--algo dqn {plain} -P -params {QUICK} target_update_interval:10")
    out, err = capsys.readouterr()
    assert "Random play, over 32 episodes: mean return 1." in out
    assert "The agent outscores random play." in out
    assert "watch it" not in out
    assert "\r" not in out + err
    assert not [warning for warning in recwarn if "render" in str(warning.message)]


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        (f"--algo dqn --env-kwargs gain:0 -params {QUICK}", "No reward was ever seen: all 80 training episodes"),
        (f"--algo dqn --env-kwargs gain:0 base:-1 -params {QUICK}", "The return was constant: -3 in all 80"),
        (f"--algo dqn --env-kwargs gain:0 base:1e6 -params {QUICK}", "gets 1.987e+06, discounted. Try -params scale_r"),
        ("--algo dqn --env-kwargs gain:0 -params learning_starts:999", "It never updated"),
        (
            "--algo ppo --env-kwargs continuous:True -params n_steps:60 batch_size:60 n_epochs:1",
            "saturated: 1 of 1 are at a bound in 100% of steps. Try -params normalize_actions:true",
        ),
    ],
)
def test_a_run_that_did_not_says_what_was_measured(flags, finding, plain, capsys):
    train(f"{plain} {flags}")
    out = capsys.readouterr().out
    assert "The agent is no better than random play." in out
    assert finding in out
    assert "best so far" not in out


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", {"scale_rewards": True, "target_update_interval": 10, "train_freq": 1, "learning_starts": 20}),
        ("td3", {"normalize": True, "tau": 0.2, "batch_size": 32, "learning_starts": 20}),
        ("ppo", {"normalize": True, "n_steps": 30, "batch_size": 30, "n_epochs": 4, "gae_lambda": 1}),
    ],
)
def test_values_are_compared_in_units_of_reward(algo, settings, monkeypatch):
    monkeypatch.setattr(probing, "SECONDS", np.inf)
    kwargs = {"base": 1e4, "gain": 0, "continuous": algo == "td3"}
    settings |= {"n_timesteps": 600, "eval_freq": 0, "learning_rate": "lin_0.03", "policy_kwargs.net_arch": [16]}
    config = build_config(None, algo, "runs/Pays-v0", settings | {"env_kwargs": kwargs, "gamma": 0.5, "seed": 0})
    seen = probe(sb3_lab.train_run(config).agent, config)
    assert seen.returns.mean() == pytest.approx((1 + 1.5 + 1.75) / 3 * 1e4, rel=1e-4)
    assert seen.values.mean() == pytest.approx(seen.returns.mean(), rel=0.15)


def test_a_return_is_discounted_to_its_end_or_to_the_last_value():
    rewards, values = np.array([[1.0], [2], [4], [8], [16]]), np.full((5, 1), 100.0)
    dones, is_cut = np.array([[0], [1], [0], [1], [0]], bool), np.array([[0], [0], [0], [1], [0]], bool)
    returns, unseen = compute_discounted_returns(rewards, values, dones, is_cut, gamma=0.5)
    assert (returns.ravel().tolist(), unseen.ravel().tolist()) == ([2, 2, 54, 100, 100], [0, 0, 0.5, 1, 1])


def test_clearly_greater_is_welchs_test():
    rng = np.random.default_rng(0)
    for _ in range(100):
        values, others = rng.normal(1, 3, rng.integers(2, 30)), rng.normal(0, 1, 8)
        chance = stats.ttest_ind(values, others, equal_var=False, alternative="greater").pvalue
        assert is_clearly_greater(values, others) == (chance < 0.05)


def test_random_play_is_legal_repeatable_and_bounded_in_time(monkeypatch):
    config = build_config(None, "dqn", "runs/Pays-v0", {"buffer_size": 10, "seed": 0})
    agent = sb3_lab.build(config)
    assert random_play.score_random_play(agent, config.changed({"env_kwargs.masked": True})).mean_return == 3
    first, again = (random_play.score_random_play(agent, config).returns.tolist() for _ in range(2))
    assert first == again
    assert len(set(first)) > 1
    monkeypatch.setattr(random_play, "SECONDS", -1)
    assert random_play.score_random_play(agent, config, seconds=-1) is None


def test_the_outcome_and_its_curve_show_random_play(monkeypatch):
    settings = {"n_timesteps": 30, "eval_freq": 30, "buffer_size": 99, "env_kwargs": {"gain": 0, "base": 2}}
    outcome, drawn = sb3_lab.train_run(build_config(None, "dqn", "runs/Pays-v0", settings)), []
    assert (outcome.random.mean_return, outcome.verdict.learned) == (6, False)
    assert "no better than random" in repr(outcome)
    monkeypatch.setattr(curve.Figure, "savefig", lambda figure, *_, **__: drawn.extend(figure.axes[0].lines))
    outcome._repr_png_()
    assert [line.get_ydata()[0] for line in drawn if line.get_label() == "random play: 6.00"] == [6]


def test_a_target_ends_the_run_and_resuming_goes_past_it(plain, capsys):
    flags = f"--algo dqn {plain} --keep-checkpoint -params {QUICK} target_update_interval:10"
    unbroken, run = train(flags), train(f"{flags} --target 3")
    whole = evaluations(unbroken)
    first = next(step for step, returns in zip(whole["timesteps"], whole["results"], strict=True) if min(returns) == 3)
    assert first < 240
    assert evaluations(run)["timesteps"][-1] == sb3_lab.load(run).num_timesteps == first
    assert json.loads(run.record.read_text())["finish"]["timesteps"] == first
    assert f"It reached the target of 3 at step {first}." in capsys.readouterr().out

    for same in ("", "--target 2"):
        assert command(f"train --resume {run} {same}") == 0
        assert "is finished" in capsys.readouterr().out
    assert command(f"train --resume {run} --target 4") == 0
    assert "ended short of the target of 4" in capsys.readouterr().out
    assert np.array_equal(weights(run), weights(unbroken))


def test_a_target_from_python_and_a_new_total_after_it():
    config = build_config(None, "dqn", "runs/Pays-v0", {"n_timesteps": 80, "eval_freq": 20, "buffer_size": 99})
    outcome = sb3_lab.train_run(config, target=-1, log_folder="logs")
    assert (outcome.reached_target, outcome.agent.num_timesteps) == (True, 20)
    assert sb3_lab.resume_run(outcome.folder, changes={"n_timesteps": 80}).agent.num_timesteps == 80


@pytest.mark.parametrize("flags", ["--target 1 --eval-freq 0", "--target nan"])
def test_a_target_that_cannot_be_checked_is_refused(flags, plain, tmp_path):
    assert command(f"train --algo dqn {plain} {flags}") == 2
    assert not (tmp_path / "logs").exists()


def test_an_environment_that_has_played_its_share_is_not_stepped():
    steps, envs = [], [gym.make("MountainCar-v0", max_episode_steps=limit) for limit in (2, 50)]
    envs = [gym.wrappers.TransformReward(env, lambda reward: steps.append(1) or reward) for env in envs]
    venv = LeanVecEnv([lambda env=env: env for env in envs])
    assert [episode.length for episode in play_episodes(sb3_lab.RandomAgent(env=venv), venv, 4)] == [2, 50, 2, 50]
    assert venv.envs == envs
    assert len(steps) == 104


def test_a_missing_info_keyword_is_one_line(plain, capsys):
    assert command(f"train --algo dqn {plain} -params buffer_size:99 monitor_kwargs.info_keywords:[nope]") == 2
    assert "last info has no 'nope'" in capsys.readouterr().err
