import contextlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import sb3_lab
from sb3_lab import train as train_command
from sb3_lab.__main__ import COMMANDS, console_script
from sb3_lab.registry import get_algorithm_names
from sb3_lab.runs.directory.record import Outputs
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.evaluation.evaluations import Evaluation, read_evaluations
from sb3_lab.runs.training import training
from sb3_lab.runs.training.training import train_run
from sb3_lab.storage import atomic
from tests.held_files import held_open
from tests.runs.commands import (
    CARTPOLE,
    CORRIDOR,
    SMALL,
    TOYS,
    command,
    evaluations,
    latest_run,
    merge_params,
    read_monitor_rows,
    split_command,
    train,
    weights,
)

ON_POLICY = "n_envs:2 n_steps:32 batch_size:32 n_epochs:1"
FLAGS_OF = {
    **dict.fromkeys(["dqn", "rainbow", "dqn2013", "qrdqn"], CARTPOLE),
    **dict.fromkeys(["a2c", "trpo"], "--env CartPole-v1 -params n_envs:2 n_steps:64"),
    "ppo-lstm": f"--env CartPole-v1 -params {ON_POLICY} policy_kwargs.lstm_hidden_size:8",
    **dict.fromkeys(["ddpg", "td3", "sac", "tqc", "crossq"], f"--env Pendulum-v1 -params n_envs:1 {SMALL}"),
    **dict.fromkeys(["random", "tabular", "value-iteration", "neural-q"], "--env FrozenLake-v1"),
    "ppo": f"--env CartPole-v1 -params {ON_POLICY}",
    "self-play": "--env Labyrinth5x5-v0 -params n_envs:4 learning_starts:80 batch_size:8 gradient_steps:1",
    "maskable-ppo": f"--env Labyrinth5x5-v0 -params {ON_POLICY}",
}


@pytest.mark.parametrize("algo", get_algorithm_names())
def test_every_algorithm_trains_and_evaluate_repeats_its_closing_score(algo, capsys, no_curve):
    run = train(f"--algo {algo.upper()} {FLAGS_OF[algo]} -n 100 --eval-freq 1000 --eval-episodes 2 --seed 0")
    closing = capsys.readouterr().out
    assert command(f"evaluate {run} --json") == 0
    assert f"  mean return {json.loads(capsys.readouterr().out)['mean_return']:.2f} (" in closing
    assert run.path.parent.name == algo
    assert algo in train_command.make_parser()._option_string_actions["--algo"].help


def test_the_main_job_leaves_a_whole_run_and_says_how_good_it_is_and_what_to_do_next(capsys):
    flags = "-n 200 --eval-freq 100 --eval-episodes 4 --env-kwargs max_turns:6 -params n_envs:4 learning_starts:150"
    assert command(f"train {flags} batch_size:8 gradient_steps:1") == 0
    run, printed = latest_run(), capsys.readouterr()
    assert run.path == Path("logs/dqn/Labyrinth-v0_1")
    assert {path.name for path in run.path.glob("[!.]*")} == {
        *("config.yml", "run.json", "evaluations.npz", "0.monitor.csv"),
        *("final_model.zip", "best_model.zip", "replay_buffer.zip", "curve.png", "game.gif"),
    }
    assert "win rate 0.0% (95% Wilson interval 0.0% to 49.0%)" in printed.out
    assert f"sb3_lab.evaluate {run}" in printed.out
    assert printed.err == ""  # no progress bar where there is no terminal
    with Image.open(run.game) as game, Image.open(run.curve) as curve:
        assert game.n_frames == 7
        assert np.asarray(curve).std() > 10


def test_a_reacher_run_reports_on_the_mean_of_its_arms(capsys):
    run = train("--algo ddpg --env Reacher-v0 -n 3000 --eval-freq 0 -params n_envs:3 learning_starts:9999")
    assert "The 3-arm mean did not reach 30 in 1 episode" in capsys.readouterr().out
    assert run.curve.exists()


@pytest.mark.usefixtures("no_curve")
class TestRepeating:
    def test_the_recorded_command_and_the_saved_config_each_repeat_a_run_whose_seed_was_drawn(self):
        run = train(f"{CARTPOLE} -n 200 --eval-freq 0")
        record = json.loads(run.record.read_text())
        assert (record["compile"], record["num_threads"], record["versions"]["torch"][:3]) == (
            False,
            1,
            torch.__version__[:3],
        )
        assert (record["device"], record["back_end"]) == ("cpu", "eager")
        assert train_command.main(split_command(record["command"])[3:]) == 0
        assert np.array_equal(weights(latest_run()), weights(run))
        assert np.array_equal(weights(train(f"-conf {run.config}")), weights(run))
        assert not np.array_equal(weights(train(f"-conf {run.config} --seed {record['seed'] + 1}")), weights(run))

    @pytest.mark.parametrize("algo", ["rainbow", "ddpg", "ppo", "random", "tabular"])
    def test_evaluating_and_logging_change_nothing_that_is_learned(self, algo):
        flags = f"--algo {algo} {FLAGS_OF[algo]} -n 260 --seed 3 --eval-episodes 1"
        left_alone, watched = train(f"{flags} --eval-freq 0"), train(f"{flags} --eval-freq 90 -tb tb --save-freq 110")
        assert read_monitor_rows(watched) == read_monitor_rows(left_alone)
        assert algo == "random" or np.array_equal(weights(watched), weights(left_alone))

    def test_training_without_a_folder_writes_nothing_and_scores_as_the_command_does(self):
        run, seen = train(f"{CARTPOLE} -n 160 --eval-freq 80 --seed 1"), []
        before = set(Path().rglob("*"))
        outcome = training.train_run(sb3_lab.preset(conf=run.config), on_evaluation=seen.append)
        assert set(Path().rglob("*")) == before
        assert [each.returns.tolist() for each in seen] == evaluations(run)["results"]
        assert [each.timesteps for each in outcome.evaluations] == [80, 160]
        assert 0 < seen[0].seconds < seen[1].seconds <= outcome.seconds


@pytest.mark.usefixtures("no_curve")
class TestFiles:
    def test_the_monitor_has_a_row_for_every_episode_however_many_end_in_one_rollout(self):
        run = train(f"{CORRIDOR} -n 300 --eval-freq 0 --env-kwargs length:1 -params n_envs:1 train_freq:300")
        assert [row[2] for row in read_monitor_rows(run)] == list(range(1, 301))

    def test_the_best_model_is_the_one_that_scored_best(self):
        scripted = "--eval-env-kwargs fault:peak fault_at:25 --eval-episodes 1"  # the third evaluation is best
        run = train(f"{CORRIDOR} {scripted} -n 400 --eval-freq 80 --save-freq 80 -params {SMALL} n_envs:1")
        assert np.array_equal(weights(run, best=True), weights(run.snapshot(240)))
        assert not np.array_equal(weights(run, best=True), weights(run))

    def test_a_run_that_was_never_evaluated_shows_no_score(self, capsys):
        run = train(f"{CARTPOLE} -n 50 --eval-freq -1")
        assert "mean return" not in capsys.readouterr().out
        assert command(f"evaluate {run} --best") == 2
        assert "never evaluated" in capsys.readouterr().err

    def test_an_evaluation_ends_where_episodes_never_do(self, monkeypatch):
        monkeypatch.setattr("sb3_lab.runs.factory.env_stack.EVALUATION_STEP_LIMIT", 50)
        run = train(f"--algo random {CORRIDOR} -n 10 --eval-freq 10 --env-kwargs length:-1")
        assert evaluations(run)["ep_lengths"] == [[50, 50]]

    def test_a_warm_start_is_a_new_run_from_the_old_weights(self):
        first = train(f"{CARTPOLE} -n 160 --eval-freq 0 --seed 0")
        second = train(f"{CARTPOLE} -n 16 --eval-freq 0 --seed 1 -i {first}")  # ends before its first update
        assert second.path != first.path
        assert np.array_equal(weights(second)[:80], weights(first)[:80])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--algo dqnn", "Did you mean 'dqn'?"),
        ("--env Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("--sed 1", "Did you mean '--seed'?"),
        ("-n lots", "whole number"),
        ("--env CartPole-v1 -n 0", "n_timesteps"),
        ("--env CartPole-v1 -params gamma:9.9", "gamma"),
        ("--env CartPole-v1 -params gama:0.9", "Did you mean 'gamma'?"),
        ("--env CartPole-v1 -params gamma", "gamma"),
        ("--env CartPole-v1 --env-kwargs colour:1", "colour"),
        ("--env CartPole-v1 --eval-env-kwargs colour:1", "colour"),
        ("--algo dqn --env Pendulum-v1", "ddpg"),
        ("--algo ddpg --env CartPole-v1", "needs Box actions"),
        ("--env CartPole-v1 -conf absent.yml", "absent.yml"),
        ("--env CartPole-v1 -i absent", "absent does not exist"),
        ("--env CartPole-v1 -i FlappyBird-v0", "--layers NAME"),
        ("--env CartPole-v1 --layers cnn", "Name one with -i"),
        ("--resume absent", "absent does not exist"),
        (f"--env CartPole-v1 -f '{__file__}/logs'", "Cannot write to"),
        (f"--env CartPole-v1 -tb '{__file__}/tb'", "Cannot write to"),
        ("""--env CartPole-v1 -params "gamma:open('marker','w')" """, "gamma"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_writes_nothing(flags, cause, capsys):
    assert command(f"train {flags}") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(Path().iterdir())


def test_an_unknown_command_gets_a_suggestion(capsys):
    assert command("trian") == 2
    assert "Did you mean 'train'?" in capsys.readouterr().err


def test_help_needs_no_heavy_import():
    script = f"""
import contextlib, sys
from sb3_lab.__main__ import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit(" ".join({{"torch", "numba", "pygame", "optuna", "matplotlib"}} & set(sys.modules)) or None)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("usage: sb3-lab") == len(COMMANDS)


@pytest.mark.parametrize("field", ["observation", "reward"])
@pytest.mark.parametrize("algo", ["dqn", "qrdqn", "ppo", "sac"])
def test_a_non_finite_value_stops_the_run_by_name_and_leaves_the_last_good_checkpoint(algo, field, capsys):
    settings = merge_params(ON_POLICY if algo == "ppo" else SMALL, "n_envs:1")
    fault = f"--env-kwargs fault:{field} continuous:{algo == 'sac'}"
    assert (
        command(f"train --algo {algo} {CORRIDOR} {fault} -n 400 --eval-freq 0 --save-freq 64 -params {settings}") == 1
    )
    [line], run = capsys.readouterr().err.splitlines(), latest_run()
    assert field in line
    assert "step 150" in line
    assert run.checkpoint.exists()
    assert not run.final_model.exists()
    assert np.isfinite(weights(run.snapshot(128))).all()


@pytest.mark.parametrize("algo", ["td3", "ppo", "ddpg"])
def test_a_loss_that_overflows_stops_the_run(algo, capsys):
    settings = merge_params(ON_POLICY if algo == "ppo" else SMALL, "n_envs:1 normalize:false")
    settings += "" if algo == "ppo" else " scale_rewards:false distributional:false"
    fault = "--env-kwargs fault:loss fault_at:1 continuous:True"
    assert command(f"train --algo {algo} {CORRIDOR} {fault} -n 200 --eval-freq 0 -params {settings}") == 1
    assert "loss" in capsys.readouterr().err
    assert not latest_run().final_model.exists()


@pytest.mark.parametrize(("fault", "cause"), [("shape", "entr"), ("empty", "no legal action")])
@pytest.mark.parametrize("algo", ["dqn", "maskable-ppo"])
def test_a_broken_mask_stops_the_run_with_its_cause(algo, fault, cause, capsys):
    flags = f"--env runs/Masked-v0 --gym-packages {TOYS} --env-kwargs fault:{fault} fault_at:5 --eval-freq 0 -n 50"
    assert command(f"train --algo {algo} {flags}") == 2
    assert cause in capsys.readouterr().err


def test_the_agent_of_a_finished_run_learns_on_and_leaves_the_folder_alone(no_curve):
    config = sb3_lab.preset("dqn", "CartPole-v1", params={"n_timesteps": 40, "n_envs": 1, "eval_freq": 0, "seed": 0})
    config = config.changed(train_freq=1, learning_starts=1000, buffer_size=500)
    outcome = training.train_run(config, log_folder="logs", outputs=Outputs(tensorboard_log="tb"))
    rows = read_monitor_rows(RunDirectory(outcome.folder))
    assert outcome.agent.learn(200, log_interval=1, reset_num_timesteps=False).num_timesteps == 240
    assert read_monitor_rows(RunDirectory(outcome.folder)) == rows


def test_a_tilde_that_the_shell_left_alone_means_the_home_folder(no_curve, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path("home").resolve()))
    assert command(f"train {CARTPOLE} -n 16 --eval-freq 0 --log-folder=~/logs --tensorboard-log=~/tb") == 0
    assert {"logs", "tb"} <= {path.name for path in Path("home").iterdir()}
    assert not Path("~").exists()


def test_the_package_exports_training_under_a_name_that_the_command_does_not_hide():
    assert (sb3_lab.train_run, sb3_lab.train) == (training.train_run, train_command)


def test_the_console_script_imports_the_users_modules_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "game_beside_me.py").write_text(
        "import gymnasium\ngymnasium.register('Beside-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv')"
    )
    flags = "train --algo tabular --env Beside-v0 --gym-packages game_beside_me -n 20 --eval-episodes 2"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "argv", ["sb3-lab", *flags.split()])
    with pytest.raises(SystemExit, match=r"^0$"):
        console_script()


def test_pictures_that_are_held_open_do_not_end_a_run(monkeypatch):
    assert command("train --algo random --env FlappyBird-v0 -n 100 --eval-freq 0") == 0
    run = latest_run()
    with held_open(monkeypatch, run.curve, run.game):
        assert command(f"train --resume {run} -n 200") == 0
    assert {"curve-2.png", "game-2.gif"} <= {path.name for path in run.path.iterdir()}


@pytest.mark.parametrize("let_go_at", [80, None])
def test_evaluations_and_a_best_model_that_are_held_open_do_not_end_a_run(let_go_at, monkeypatch):
    """``np.load`` in a notebook is enough to hold one."""
    monkeypatch.setattr(atomic, "_RETRY_DELAYS", ())
    monkeypatch.setattr(Evaluation, "mean_return", property(lambda self: self.timesteps))
    config = sb3_lab.preset("tabular", "FrozenLake-v1").changed(n_timesteps=80, n_envs=1, eval_freq=20, eval_episodes=1)

    def toggle_file_lock(evaluation):
        if evaluation.timesteps == 20:
            holding.enter_context(held_open(monkeypatch, latest_run().evaluations, latest_run().best_model))
        if evaluation.timesteps == let_go_at:
            holding.close()

    with contextlib.ExitStack() as holding:
        train_run(config, log_folder="logs", on_evaluation=toggle_file_lock)
    folder, number = latest_run().path, "" if let_go_at else "-2"
    assert read_evaluations(folder / f"evaluations{number}.npz")[-1].timesteps == 80
    assert sb3_lab.load(folder / f"best_model{number}.zip").num_timesteps == 80
    assert len([*folder.glob("*-2.*")]) == (0 if let_go_at else 2)
