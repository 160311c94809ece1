"""The user's controller, and the episode cost."""

import json

import gymnasium as gym
import numpy as np
import pytest
from scipy import stats

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations
from sb3_lab.runs.evaluation.reference import compute_paired_difference, score_reference
from sb3_lab.runs.evaluation.scoring import score
from sb3_lab.runs.reporting import curve
from sb3_lab.runs.reporting.verdict import format_comparison
from tests.runs.commands import SMALL, command, train

CONTROLLER = f"{__name__}:Controller"


class Guess(gym.Env):
    """The reward is 1 for the hidden bit. The first observation gives the episode's length, and each step costs 2."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, uses_global_rng=False):
        self.uses_global_rng = uses_global_rng

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = np.random.randint(3, 10) if self.uses_global_rng else int(self.np_random.integers(3, 10))
        self.bit = 0
        return np.float32([self.remaining]), {}

    def step(self, action):
        reward, self.remaining = float(action == self.bit), self.remaining - 1
        self.bit = self.np_random.integers(2, size=1 + action)[0]  # the number of draws depends on the action
        return np.float32([self.remaining]), reward, not self.remaining, False, {"cost": 2}


class Controller:
    def __init__(self, env):
        self.env = env.unwrapped

    def __call__(self, observation):
        assert observation.tolist() == [self.env.remaining]
        return self.env.bit


def compute_lengths(seed, count):
    return [Guess().reset(seed=seed + index)[0].item() for index in range(count)]


@pytest.mark.parametrize("uses_global_rng", [False, True])
def test_the_agent_and_the_reference_play_the_same_episodes_in_order(uses_global_rng):
    params = {"reference": Controller, "n_eval_envs": 3}
    config = sb3_lab.preset("random", Guess, params=params, env_kwargs={"uses_global_rng": uses_global_rng})
    evaluation, reference = score(sb3_lab.build(config), config, 11, 40), score_reference(config, 11, 40)
    assert evaluation.lengths.tolist() == reference.lengths.tolist() == reference.returns.tolist()
    assert uses_global_rng or reference.lengths.tolist() == compute_lengths(40, 11)
    assert evaluation.costs.tolist() == reference.costs.tolist() == (2 * reference.lengths).tolist()
    expected = stats.ttest_rel(evaluation.returns, reference.returns).confidence_interval()
    assert compute_paired_difference(evaluation, reference).ci95 == pytest.approx(tuple(expected))


def test_the_reference_gets_the_tasks_wrappers_and_not_the_agents_preprocessing():
    wrappers = [
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 2}},
        {"gymnasium.wrappers.FrameStackObservation": {"stack_size": 2}},
    ]
    params = {"env_wrapper": wrappers, "frame_stack": 2, "normalize": True, "reference": Controller}
    assert score_reference(sb3_lab.preset("dqn", Guess, params=params), 3).returns.tolist() == [2, 2, 2]


def test_a_built_in_game_pairs_episodes_beyond_the_first_of_each_environment():
    config = sb3_lab.preset("random", "FlappyBird-v0", params={"reference": lambda observation: 0, "n_eval_envs": 2})
    agent = sb3_lab.build(config)
    agent.predict = lambda observations, **kwargs: (np.zeros(len(observations), np.int64), None)
    assert compute_paired_difference(score(agent, config, 5), score_reference(config, 5)).ci95 == (0, 0)


def test_train_and_evaluate_report_the_gap_and_diagnose_a_loss(capsys, monkeypatch):
    panels = []
    monkeypatch.setattr(curve.Figure, "savefig", lambda figure, *_, **__: panels.extend(figure.axes))
    flags = f"--reference {CONTROLLER} -n 80 --seed 0 --eval-freq 40 --eval-episodes 4"
    run = train(f"--env {__name__}:Guess {flags} -params n_envs:1 {SMALL} monitor_kwargs.info_keywords:[cost]")
    output = capsys.readouterr().out
    assert "The agent is worse than the reference.\n  - " in output
    assert "The agent is better" not in output

    lengths, evaluations = np.array(compute_lengths(700_000_000, 4)), read_evaluations(run.evaluations)
    assert evaluations[-1].costs.tolist() == (2 * lengths).tolist()
    assert evaluations[-1].info == {"cost": 2 * lengths.mean()}
    assert list(panels[1].lines[0].get_ydata()) == [row.mean_return - lengths.mean() for row in evaluations]

    assert command(f"evaluate {run} --reference {CONTROLLER} --trust {__name__} --json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["reference"].pop("name") == CONTROLLER
    assert summary["reference"] == json.loads(run.record.read_text())["finish"]["reference"]
    assert summary["reference"]["mean_return"] == np.mean(compute_lengths(1_400_000_000, 4))
    assert summary["reference"]["difference"] == summary["mean_return"] - summary["reference"]["mean_return"]


def test_the_outcome_holds_the_reference():
    config = sb3_lab.preset("random", Guess, params={"n_timesteps": 20, "eval_freq": 20, "seed": 0})
    outcome = sb3_lab.train_run(config, reference=Controller)
    assert outcome.reference.returns.tolist() == compute_lengths(700_000_000, config.eval_episodes)
    assert outcome.verdict.difference.value == pytest.approx(
        outcome.evaluations[-1].mean_return - outcome.reference.mean_return
    )
    assert "worse than the reference" in repr(outcome)


@pytest.mark.parametrize(
    ("offsets", "conclusion"),
    [([1, 1.1, 0.9], "better than"), ([1, -1, 0.5], "not clearly different from"), ([-1, -1, -1], "worse than")],
)
def test_the_conclusion_follows_the_paired_interval(offsets, conclusion):
    returns, lengths = np.array([0.0, 100, 200]), np.ones(3)
    lines = format_comparison(Evaluation(returns + offsets, lengths), Evaluation(returns, lengths))
    assert lines[-1] == f"The agent is {conclusion} the reference."


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"reference": lambda env, observation: 0}, "reference=.* cannot be called with one argument, observation"),
        ({"reference": lambda observation: None}, "reference=.* returned None"),
        ({"reference": f"{__name__}:Absent"}, "reference=.*Absent"),
        ({"reference": CONTROLLER, "eval_freq": 0}, "reference=.* needs evaluations, but eval_freq=0"),
    ],
)
def test_an_invalid_reference_is_refused_before_anything_is_written(params, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sb3_lab.train_run(sb3_lab.preset("random", Guess, params=params), log_folder="logs")
    assert not (tmp_path / "logs").exists()
