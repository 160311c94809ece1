import csv
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from PIL import Image

import sb3_lab
from sb3_lab import compare
from sb3_lab.config.saved import write_config
from sb3_lab.runs.directory.record import Finish, Outputs, RunMetadata, write_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation, write_evaluations
from sb3_lab.runs.evaluation.measures import Measure
from tests.systems import needs_signals

SHORT = ["--env", "CartPole-v1", "-n", "400", "--eval-freq", "200", "--eval-episodes", "2", "--workers", "1"]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_lab.runs.reporting.curve.draw_curve", lambda *arguments: None)  # slow


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def written_run(score, seed, algo="dqn", env="CartPole-v1", finished=True, measure=None, **params):
    config = sb3_lab.preset(algo, env, params={"seed": seed, "n_timesteps": 100, **params})
    folder = RunDirectory.claim("logs", algo, env)
    finish = Finish(budget=100, timesteps=100, seconds=3, evaluation_seconds=1) if finished else None
    write_record(RunMetadata.new(config, [], Outputs()).changed(finish=finish), folder)
    write_config(config, folder.config)
    if score is not None:
        points = [(50, 999.0), (100, score)]
        lengths = np.ones(2, int)
        evaluations = [Evaluation(np.full(2, value), lengths, measure, steps, steps / 50) for steps, value in points]
        write_evaluations(folder.evaluations, evaluations)


def test_existing_runs_are_grouped_by_settings_and_scored_by_their_last_evaluation(capsys):
    for seed, score in enumerate([10, 20, 30, 400]):
        written_run(score, seed, gamma=0.9)
        written_run(score + 5, seed, gamma=0.95)
        written_run(-1 - seed, seed, "ppo")
    assert compare.main(["logs", "logs/ppo/CartPole-v1_1", "-o", "out"]) == 0
    summary = [(row["variant"], float(row["iqm"]), row["seeds"], row["seconds"]) for row in rows("out/summary.csv")]
    assert summary == [("dqn gamma=0.95", 30, "4", "2.0"), ("dqn gamma=0.9", 25, "4", "2.0"), ("ppo", -2.5, "4", "2.0")]
    table = [line for line in capsys.readouterr().out.splitlines() if line[:1].isdigit()]
    assert [line.rpartition(" s")[2].strip() for line in table] == ["2", "1", ""]
    assert np.asarray(Image.open("out/curves.png")).std() > 0


def test_missing_shows_as_missing_and_a_repeated_seed_counts_once(capsys):
    written_run(None, 0, "ppo")
    written_run(-50, 0)
    written_run(-50, 0)
    written_run(500, 1, finished=False)
    assert compare.main(["logs", "-o", "out"]) == 0
    dqn, ppo = rows("out/summary.csv")
    assert (dqn["iqm"], dqn["seeds"], dqn["bootstrap95_low"], ppo["iqm"]) == ("-50.0", "1", "", "")
    assert [row["status"] for row in rows("out/runs.csv")] == ["finished", "repeated", "unfinished", "not evaluated"]
    output = capsys.readouterr().out
    assert "1 of 3" in output and output.count("missing") == 3 and output.count("Not counted") == 3


def test_a_games_own_measure_ranks_in_its_own_direction():
    for algo, turns in {"dqn": 1.4, "random": 60.0}.items():
        written_run(turns, 0, algo, "Labyrinth-v0", measure=Measure("turns_per_target", turns, None))
    for flags, best in [([], "dqn"), (["--by-return"], "random")]:
        assert compare.main(["logs", "-o", "out", *flags]) == 0
        assert rows("out/summary.csv")[0]["variant"] == best


def test_reading_a_run_imports_nothing_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("open('marker', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    written_run(1, 0, env_wrapper="theirs.Wrapper")
    assert compare.main(["logs"]) == 0
    assert not (tmp_path / "marker").exists()


def test_a_second_start_trains_only_what_is_lacking(tmp_path, capsys):
    flags = [*SHORT, "--algo", "tabular", "random", "-o", "out"]
    assert compare.main([*flags, "--seeds", "1"]) == 0
    first = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("final_model.zip")}
    assert compare.main([*flags, "--seeds", "2"]) == 0
    assert "2 of 4 runs are done" in capsys.readouterr().out
    assert len(first) == 2 and all(path.stat().st_mtime_ns == when for path, when in first.items())
    assert sorted(row["seed"] for row in rows("out/runs.csv")) == ["0", "0", "10000", "10000"]


def test_the_final_agent_is_scored_at_length_also_if_that_was_interrupted(tmp_path, capsys):
    flags = ["--env", "CartPole-v1", "--algo", "random", "-n", "200", "--seeds", "1", "-o", "out"]
    assert compare.main(flags) == 0
    first = rows("out/runs.csv")
    next(tmp_path.rglob("final_score.npz")).unlink()
    assert compare.main(flags) == 0
    assert capsys.readouterr().out.count("score in 100 episodes") == 2
    assert rows("out/runs.csv") == first


def test_final_episodes_among_the_params_go_over_eval_episodes_as_in_train(capsys):
    assert compare.main([*SHORT, "--algo", "random", "--seeds", "1", "-params", "final_episodes:7"]) == 0
    assert "score in 7 episodes" in capsys.readouterr().out


def test_a_warm_start_is_a_variant_of_its_own_in_training_and_in_reading():
    flags = ["--env", "FlappyBird-v0", "-n", "1", "--eval-episodes", "2", "--env-kwargs", "score_limit:3", "-o", "out"]
    variants = ["--variant", "scratch", "--variant", "shipped", "trained_agent:FlappyBird-v0"]
    assert compare.main([*flags, *variants, "--seeds", "1", "--workers", "1", "-params", "buffer_size:1000"]) == 0
    assert [(row["variant"], row["iqm"]) for row in rows("out/summary.csv")] == [("shipped", "3.0"), ("scratch", "0.0")]
    assert compare.main(["logs", "-o", "out"]) == 0
    assert [row["variant"] for row in rows("out/summary.csv")] == [
        "dqn exploration_initial_eps=0.05 warm-started",
        "dqn exploration_initial_eps=1.0",
    ]


def test_variants_cross_and_names_stay_text(tmp_path):
    name = "=cmd|../../$\\frac$"
    flags = ["--algo", "random", "--variant", name, "--vary", "env_kwargs.sutton_barto_reward", "True", "False"]
    assert compare.main([*SHORT, *flags, "--seeds", "1"]) == 0
    (summary,) = tmp_path.glob("logs/compare/CartPole-v1/*/summary.csv")
    plain, sutton = rows(summary)
    assert (sutton["variant"], sutton["iqm"]) == (f"'{name} sutton_barto_reward=True", "-1.0")
    assert float(plain["iqm"]) > 5
    assert len(list(tmp_path.glob("logs/compare/CartPole-v1/runs/cmd-frac-*/random/*/config.yml"))) == 2


@pytest.mark.filterwarnings("ignore:.*reward is a NaN")
def test_a_diverged_run_is_reported_and_not_tried_again(monkeypatch, capsys):
    def poisoned(**keywords):
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: np.nan)

    monkeypatch.setitem(gym.registry, "Poison-v0", gym.envs.registration.EnvSpec("Poison-v0", poisoned))
    for _ in range(2):
        assert compare.main([*SHORT, "--env", "Poison-v0", "--seeds", "1", "-o", "out"]) == 0
    assert "nothing to train" in capsys.readouterr().out
    assert [(row["status"], row["score"]) for row in rows("out/runs.csv")] == [("diverged", "")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say what to compare"),
        ([*SHORT, "--algo", "dqn", "ddpg"], "ddpg: ddpg needs Box actions"),
        ([*SHORT, "--vary", "gama", "0.9"], "Did you mean 'gamma'"),
        ([*SHORT, "--vary", "gamma:0.9,0.99"], "--vary gamma 0.9 0.99"),
        ([*SHORT, "--vary", "gamma", "0.9", "0.90"], "same settings"),
        ([*SHORT, "--vary", "seed", "1", "2"], "--seeds"),
        ([*SHORT, "--vary", "batch_size", *map(str, range(1, 100))], "99 variants"),
        (["absent"], "does not exist"),
        (["absent", "--seeds", "3"], "is for training"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(flags, message, tmp_path, capsys):
    assert compare.main(flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_runs_of_different_environments_are_refused(capsys):
    written_run(1, 0)
    written_run(1, 0, env="Acrobot-v1")
    assert compare.main(["logs"]) == 2
    assert "do not compare" in capsys.readouterr().err


@needs_signals
def test_ctrl_c_leaves_no_process_and_the_same_command_resumes(tmp_path, capsys):
    flags = [
        "--env",
        "CartPole-v1",
        "--algo",
        "random",
        "-n",
        "30000",
        "--eval-episodes",
        "2",
        "--seeds",
        "2",
        "-o",
        "out",
    ]
    command = [sys.executable, "-m", "sb3_lab.compare", *flags, "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while process.poll() is None and not any(tmp_path.rglob("evaluations.npz")):
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert "Run the same command again" in process.communicate()[1]
    survivors = psutil.wait_procs(workers, timeout=2)[1]
    assert process.returncode == 130 and len(workers) >= 2
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in survivors)
    assert compare.main([*flags, "--workers", "1"]) == 0
    assert "Resuming from step" in capsys.readouterr().out
    assert [row["status"] for row in rows("out/runs.csv")] == ["finished", "finished"]


def test_a_run_in_the_middle_of_an_extension_is_not_counted_as_finished():
    written_run(20, 0, n_timesteps=200)
    assert compare.main(["logs", "-o", "out"]) == 0
    assert [row["status"] for row in rows("out/runs.csv")] == ["unfinished"]
