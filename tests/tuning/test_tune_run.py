import re
import sys
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab import tune
from sb3_lab.errors import UserError
from tests.held_files import held_open

GAMMAS = {"gamma": {"low": 0.1, "high": 0.9}}


@pytest.fixture
def tune_run(tmp_path):
    start = sb3_lab.preset("tabular", "FrozenLake-v1", params={"n_timesteps": 600, "eval_freq": 200})
    usual = {"space": GAMMAS, "n_trials": 2, "workers": 1, "log_folder": tmp_path, "seed": 0, "finalists": 0}
    return lambda config=start, **arguments: sb3_lab.tune_run(config, **usual | arguments)


def test_the_result_holds_the_winner_and_its_score_on_fresh_seeds(tune_run, toy, capsys):
    toy.score = lambda config: config.seed % 10 - 100 * config.gamma
    study = tune_run(n_trials=4, pruner="none", finalists=3, selection_seeds=1, report_seeds=2, verbose=0)
    assert study.best == min(toy.runs[:4], key=lambda run: run.gamma) == sb3_lab.preset(conf=study.files["best.yml"])
    fresh = [toy.score(run) for run in toy.runs[-4:] if run.gamma == study.best.gamma]
    assert study.confirmed and [study.score, sum(study.ci95) / 2] == pytest.approx([sum(fresh) / 2] * 2)
    assert [(row.settings["gamma"], row.seed) for row in study.trials] == [
        (run.gamma, run.seed) for run in toy.runs[:4]
    ]
    assert isinstance(study.folder, Path) and len(repr(study).splitlines()) < 15
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_notebook_gets_a_table_and_plots_in_which_names_stay_text(tune_run):
    page = tune_run(study_name="<script>$a$")._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page
    assert page.count("data:image/png") == 2 and "<td>gamma</td>" in page


def test_files_that_another_program_holds_open_do_not_stop_a_study(tune_run, monkeypatch):
    first = tune_run()
    with held_open(monkeypatch, *first.files.values()):
        second = tune_run(n_trials=3)
    assert [path.name for path in second.files.values()] == [name.replace(".", "-2.") for name in first.files]
    assert [len(study.files["trials.csv"].read_text().splitlines()) for study in (first, second)] == [1 + 2, 1 + 3]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"config": "dqn"}, "config should be a config"),
        ({"n_trials": 0}, "n_trials should be greater"),
        ({"workers": 1.5}, "workers should be a valid integer"),
        ({"pruner": "harsh"}, "pruner should be 'gentle'"),
        ({"space": {"gama": [0.9]}}, "space: .*Did you mean 'gamma'"),
        ({"space": {"gamma": object()}}, "space should hold only"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_nothing_behind(tune_run, tmp_path, arguments, cause):
    with pytest.raises(UserError, match=cause):
        tune_run(**arguments)
    assert not list(tmp_path.iterdir())


def test_a_study_mixes_trials_of_changed_code_only_when_told_to(tune_run, toy, monkeypatch, capsys):
    def run_cell(reward):
        names = {"gym": gym, "__name__": "__main__"}
        exec(f"def lake(**keywords): return gym.make('FrozenLake-v1', reward_schedule=({reward}, 0, 0))", names)
        monkeypatch.setitem(gym.registry, "Lake-v0", gym.envs.registration.EnvSpec("Lake-v0", names["lake"]))
        return sb3_lab.preset("tabular", "Lake-v0", params={"n_timesteps": 600})

    toy.score = lambda config: 1 / 0
    with pytest.raises(ZeroDivisionError):
        tune_run(run_cell(reward=0))
    toy.score = lambda config: 0
    tune_run(run_cell(reward=1), n_trials=1)  # no trial of the first code counts
    tune_run(run_cell(reward=1), n_trials=2)
    with pytest.raises(UserError, match=r"code has changed \(Lake-v0\)"):
        tune_run(run_cell(reward=2), n_trials=3)
    assert len(tune_run(run_cell(reward=2), n_trials=3, allow_code_change=True).trials) == 1 + 3
    assert capsys.readouterr().out.count("code has changed") == 1


@pytest.mark.parametrize(
    ("algo", "params", "not_searched"),
    [
        (
            "ddpg",
            {"replay_buffer_class": "HerReplayBuffer", "n_steps": 1, "prioritized": False},
            {"n_steps", "prioritized", "priority_alpha"},
        ),
        ("dqn", {"v_min": 5, "v_max": 20}, {"v_max"}),
        ("dqn", {"train_freq": [1, "episode"], "policy": "users_policies.Linear"}, {"policy_kwargs.net_arch"}),
    ],
)
def test_our_spaces_leave_out_what_the_start_rules_out(tune_run, toy, monkeypatch, algo, params, not_searched):
    class Linear(sb3_lab.DQN.policy_aliases["MultiInputPolicy"]):
        def __init__(self, *arguments, net_arch=None, **keywords):
            if net_arch and net_arch[0] > 128:
                raise NotImplementedError
            super().__init__(*arguments, net_arch=[], **keywords)

    Linear.__module__, Linear.__qualname__ = "users_policies", "Linear"
    monkeypatch.setitem(sys.modules, "users_policies", types.SimpleNamespace(Linear=Linear, __spec__=None))
    keywords = {"n_bits": 3, "max_steps": 3, "continuous": algo == "ddpg"}
    spec = gym.envs.registration.EnvSpec("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs=keywords)
    monkeypatch.setitem(gym.registry, "Bits-v0", spec)
    toy.score = lambda config: sb3_lab.build(config) and 0
    start = sb3_lab.preset(algo, "Bits-v0", params={"n_timesteps": 100, "buffer_size": 200, "n_envs": 1, **params})
    study = tune_run(start, space=None, n_trials=5, sampler="random", pruner="none")
    drawn = {name for row in study.trials[1:] for name in row.settings}
    assert [row.state for row in study.trials] == ["complete"] * 5
    assert {"learning_rate", "gamma"} <= drawn and not drawn & not_searched


@pytest.mark.parametrize("own_files", [False, True])
def test_a_study_of_version_1_goes_on_with_the_settings_that_it_had(tmp_path, monkeypatch, toy, capsys, own_files):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(Path(__file__).with_name("version_1.zip")) as archive:
        archive.extractall()
    folder = Path("logs/studies/dqn-FrozenLake-v1")
    before, start = (folder / "trials.csv").read_text().splitlines(), sb3_lab.preset(conf=folder / "start.yml")
    settings = f"-conf {folder}/start.yml" if own_files else "--algo dqn --env FrozenLake-v1"  # a preset that differs
    flags = f"{settings} --space {folder}/searched.yml --workers 1 --finalists 0 --n-trials".split()
    assert [tune.main([*flags, total]) for total in "45"] == [0, 0]
    assert (folder / "trials.csv").read_text().splitlines()[:-2] == before
    searched = {name: getattr(start, name) for name in ("gamma", "double", "tau", "seed", "compile")}
    assert [run.changed(searched) for run in toy.runs] == [start, start]
    assert not re.search("may have changed|Starting study", capsys.readouterr().out)
    for changed in ("learning_starts:7", "layer_norm:True"):  # the second did not exist then
        assert tune.main([*flags, "6", "-params", changed]) == 2


class Bandit(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, terminating_actions):
        self.terminating_actions = terminating_actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 0.0, action in self.terminating_actions, False, {}


@pytest.mark.parametrize(
    ("terminating_actions", "fixed", "expected"),
    [([0, 1], (), (10, 500, False)), ([0, 1], ("n_timesteps",), (1, 500, False)), ([1], (), (1, 10, True))],
)
def test_a_one_step_task_gets_shorter_trials_with_more_episodes(tune_run, toy, terminating_actions, fixed, expected):
    start = sb3_lab.preset("tabular", Bandit, env_kwargs={"terminating_actions": terminating_actions})
    study = tune_run(start, space=None, short_trials=True, fixed=fixed)
    trial = toy.runs[1]
    assert (start.n_timesteps / trial.n_timesteps, trial.eval_episodes, "gamma" in study.trials[1].settings) == expected


@pytest.mark.parametrize(
    ("terminating_actions", "seeds", "expected_run_count"),
    [([0, 1], {}, 2 * 1 + 3), ([0, 1], {"selection_seeds": 3, "report_seeds": 2}, 2 * 3 + 2), ([1], {}, 2 * 3 + 5)],
)
def test_a_one_step_task_is_confirmed_on_fewer_seeds(tune_run, toy, terminating_actions, seeds, expected_run_count):
    toy.score = lambda config: 0  # the start wins, so only it has report runs
    start = sb3_lab.preset("tabular", Bandit, env_kwargs={"terminating_actions": terminating_actions})
    study = tune_run(start, space=None, short_trials=True, finalists=1, **seeds)
    assert len(toy.runs) - len(study.trials) == expected_run_count
