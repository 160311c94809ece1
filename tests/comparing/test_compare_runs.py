import os
import sys
import time
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab import compare
from sb3_lab.errors import UserError
from tests.held_files import held_open

SHORT = {"n_timesteps": 20, "eval_freq": 10, "eval_episodes": 1, "final_episodes": 2}
PAYING = """
import gymnasium as gym
import pay

class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, pay.WAGE, True, False, {}

gym.register("Paying-v0", Paying)
"""


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_lab.runs.reporting.curve.draw_curve", lambda *arguments: None)  # slow


@pytest.fixture
def paying(tmp_path, monkeypatch):
    """Sets the reward of the user's environment, in a module that it imports, and compares on it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("sb3_lab.studies.comparison.plot.draw_curves", lambda path, standings: path.touch())
    Path("paying.py").write_text(PAYING)

    def forget():
        for table, name in [(sys.modules, "paying"), (sys.modules, "pay"), (gym.registry, "Paying-v0")]:
            table.pop(name, None)

    def score(wage=None, restart=True):
        if wage:
            Path("pay.py").write_text(f"WAGE = {wage}")
        if restart:
            forget()
        config = sb3_lab.preset("random", "paying:Paying-v0", params=SHORT)
        return sb3_lab.compare_runs({"random": config}, seeds=1, workers=1).rows[0].score

    yield score
    forget()


def runs():
    return len(list(Path("logs").rglob("final_model.zip")))


def test_the_result_has_typed_rows_prints_briefly_and_shows_in_a_notebook(monkeypatch, capsys):
    plain = sb3_lab.preset("random", "CartPole-v1", params=SHORT)
    variants = {"<b>$1$": plain.changed({"env_kwargs.sutton_barto_reward": True}), "plain": plain}
    table = sb3_lab.compare_runs(variants, seeds=2, workers=1, verbose=0)
    best, worst = table.rows
    assert (worst.name, worst.score, worst.ci95, worst.scores) == ("<b>$1$", -1, (-1, -1), {0: -1, 10_000: -1})
    assert best.score == pytest.approx(sum(best.scores.values()) / 2)
    assert all((folder / "final_model.zip").exists() for folder in best.folders)
    assert len(repr(table).splitlines()) < 12 and not capsys.readouterr().out
    assert "<b>" not in (page := table._repr_html_()) and "<td>&lt;b&gt;$1$</td>" in page and "data:image/png" in page
    with held_open(monkeypatch, *table.files.values()):
        again = sb3_lab.compare_runs(variants, seeds=2)
    assert again.rows == table.rows
    assert [path.name for path in again.files.values()] == ["summary-2.csv", "runs-2.csv", "curves-2.png"]


def test_results_are_of_the_code_as_it_is_now(paying, capsys):
    assert [paying(1), paying(2), paying(1), runs()] == [1, 2, 1, 2]
    assert capsys.readouterr().out.count("since module pay has changed") == 1
    assert [row.score for row in sb3_lab.compare_runs("logs").rows] == [2, 1]
    assert paying(3, restart=False) == 3


@pytest.mark.parametrize(("edited_since", "n_runs"), [(False, 1), (True, 2)])
def test_runs_with_no_record_of_their_code_count_if_it_is_older_than_they(paying, edited_since, n_runs):
    paying(1)
    next(Path("logs").rglob("code.json")).unlink()
    if edited_since:
        Path("pay.py").write_text("WAGE = 2")
        os.utime("pay.py", (time.time() + 1,) * 2)
    assert (paying(), runs()) == (n_runs, n_runs)


def test_a_comparison_of_version_1_goes_on(capsys):
    with zipfile.ZipFile(Path(__file__).with_name("version_1.zip")) as archive:
        archive.extractall()
    assert compare.main(["-conf", "settings.yml", "--seeds", "2", "--workers", "1"]) == 0
    assert "1 of 2 runs are done" in capsys.readouterr().out
    assert compare.main(["-conf", "settings.yml", "--seeds", "1", "-params", "gamma:0.5"]) == 0
    assert "0 of 1 runs are done" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (lambda config: {}, {}, "a dict from names to configs"),
        (lambda config: [config], {}, "a dict from names to configs"),
        (lambda config: {"a": "dqn"}, {}, "a dict from names to configs"),
        (lambda config: {"a": config}, {"reference": "math:missing"}, "reference='math:missing'"),
        (lambda config: {"a": config}, {"seeds": 0}, "seeds should be greater"),
        (lambda config: {"a": config}, {"warm_start": {"b": "run"}}, "no variant 'b'"),
        (lambda config: {"a": config, "b": config.changed(seed=3)}, {}, "same settings"),
        (lambda config: {"a": config, "b": sb3_lab.preset("random", "Acrobot-v1")}, {}, "do not compare"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_nothing_behind(tmp_path, make, arguments, cause):
    with pytest.raises(UserError, match=cause):
        sb3_lab.compare_runs(make(sb3_lab.preset("random", "CartPole-v1")), **arguments)
    assert not list(tmp_path.iterdir())


class NoisyBandit(gym.Env):
    """Action 1 pays 1 more than action 0, on top of noise that depends on the episode alone."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action) + self.np_random.normal(scale=10), True, False, {}


def select_first_action(observation):
    return 0


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_reference_plays_the_same_episodes_and_trains_nothing_again(seeds):
    variants = {"best": sb3_lab.preset("tabular", NoisyBandit, params=SHORT | {"final_episodes": 5})}
    first = sb3_lab.compare_runs(variants, seeds=seeds, workers=1).rows[0]
    actions = [sb3_lab.load(folder, trust=[NoisyBandit]).predict(0, deterministic=True)[0] for folder in first.folders]
    table = sb3_lab.compare_runs(variants, seeds=seeds, workers=1, reference=lambda observation: 1)
    expected = [action - 1 for action in actions]  # the noise cancels
    assert (first.difference, runs(), table.rows[0].difference) == (
        None,
        seeds,
        pytest.approx(sum(expected) / seeds, abs=1e-5),
    )
    assert table.rows[0].difference_ci95 == pytest.approx((min(expected), max(expected)), abs=1e-5)
    assert "minus reference" in str(table) and "difference95_low" in table.files["summary.csv"].read_text()
    read = sb3_lab.compare_runs("logs", reference=f"{__name__}:select_first_action")
    assert read.rows[0].difference == pytest.approx(sum(actions) / seeds, abs=1e-5)
