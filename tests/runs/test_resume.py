import errno
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import sb3_lab
from sb3_lab.runs.evaluation import scoring
from sb3_lab.runs.training import checkpoint, run_callback
from tests.runs.commands import (
    CARTPOLE,
    CORRIDOR,
    SMALL,
    TOYS,
    command,
    evaluations,
    latest_run,
    read_monitor_rows,
    train,
    weights,
)
from tests.runs.toys import Crash, Mishap
from tests.systems import needs_links

pytestmark = pytest.mark.usefixtures("no_curve")

WATCHED = f"-n 480 --seed 0 --eval-freq 96 --eval-episodes 2 -tb tb -params callback:{TOYS}.Mishap"
NOISE = "noise_type:ornstein-uhlenbeck normalize:True"
RUNS = {
    "rainbow": f"--algo rainbow --env FlappyBird-v0 {WATCHED} {SMALL} n_envs:2 learning_rate:lin_0.01",
    "ddpg": f"--algo ddpg --env Reacher-v0 --env-kwargs max_episode_steps:30 {WATCHED} {SMALL} n_envs:2 {NOISE}",
    "ppo": f"--algo ppo --env CartPole-v1 {WATCHED} n_envs:2 n_steps:16 batch_size:32 n_epochs:1",
    "dqn": f"{CARTPOLE} {WATCHED} exploration_fraction:0.9 exploration_duration:5",
}


def read_tensorboard_rows(run):
    [folder] = Path("tb").glob(f"*/*_{run.path.name.rpartition('_')[2]}")
    events = [event for file in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(file)).Load()]
    rows = [(value.tag, event.step, value.simple_value) for event in events for value in event.summary.value]
    return sorted(row for row in rows if row[0] != "time/fps")


def resume(run, flags=""):
    return command(f"train --resume {run} --trust {TOYS} --no-gif {flags}")


def train_until_interrupt(flags, step, signal_number=None):
    Mishap.planned = (step, signal_number)
    if signal_number:
        assert command(f"train {flags}") == 128 + signal_number
    else:
        with pytest.raises(Crash):
            command(f"train {flags}")
    return latest_run()


def assert_equal_runs(run, unbroken):
    assert np.array_equal(weights(run), weights(unbroken))
    assert np.array_equal(weights(run, best=True), weights(unbroken, best=True))
    assert evaluations(run) == evaluations(unbroken)
    assert read_monitor_rows(run) == read_monitor_rows(unbroken)
    assert read_tensorboard_rows(run) == read_tensorboard_rows(unbroken) != []


@pytest.mark.parametrize("algo", RUNS)
def test_a_run_that_crashes_long_after_its_checkpoint_resumes_to_the_unbroken_run(algo, capsys):
    unbroken = train(RUNS[algo])
    run = train_until_interrupt(f"{RUNS[algo]} --save-freq 256", step=440)
    assert resume(run) == 0
    assert "Resuming from step 256" in capsys.readouterr().out
    assert_equal_runs(run, unbroken)
    assert not run.checkpoint.exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_prints_the_resume_command_and_sets_the_status(signal_number, capsys, monkeypatch):
    monkeypatch.setattr(run_callback, "TICK_SECONDS", 0)
    unbroken, handler = train(RUNS["dqn"]), signal.getsignal(signal_number)
    run = train_until_interrupt(RUNS["dqn"], 200, signal_number)
    assert capsys.readouterr().err.endswith(f"-m sb3_lab.train --resume {run} --trust {TOYS}\n")
    assert signal.getsignal(signal_number) is handler
    assert resume(run) == 0
    assert "Resuming from step 208" in capsys.readouterr().out
    assert_equal_runs(run, unbroken)


@pytest.mark.parametrize("step", [192, 480])
def test_a_signal_cuts_an_evaluation_short_and_the_resumed_run_makes_it_up(step, capsys, monkeypatch):
    unbroken, play_episodes = train(RUNS["dqn"]), scoring.play_episodes

    def interrupted(agent, *arguments, **kwargs):
        if agent.num_timesteps == step:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("The evaluation went on.")
        return play_episodes(agent, *arguments, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(scoring, "play_episodes", interrupted)
        assert command(f"train {RUNS['dqn']}") == 143
    run = latest_run()
    assert resume(run) == 0
    assert f"Resuming from step {step}" in capsys.readouterr().out
    assert_equal_runs(run, unbroken)


def test_a_warm_started_run_with_no_checkpoint_yet_starts_over_from_the_same_weights():
    flags = f"{RUNS['dqn']} -i {train(f'{CARTPOLE} -n 100 --eval-freq 0', 'earlier')}"
    unbroken, run = train(flags), train_until_interrupt(flags, step=300)
    assert resume(run) == 0
    assert_equal_runs(run, unbroken)


def test_starting_over_for_want_of_a_checkpoint_keeps_the_best_model_so_far():
    run = train_until_interrupt(RUNS["dqn"], step=300)
    best = run.best_model.read_bytes()
    Mishap.planned = (10, None)
    with pytest.raises(Crash):
        resume(run)
    assert (run.path / "best_model_in_288_steps.zip").read_bytes() == best


def test_checkpoints_come_with_time_without_being_asked_for(monkeypatch):
    monkeypatch.setattr(run_callback, "CHECKPOINT_SECONDS", 0)
    assert train_until_interrupt(RUNS["dqn"], step=100).checkpoint.exists()


def test_a_disk_too_full_for_a_checkpoint_keeps_the_last_one_and_training_goes_on(capsys, monkeypatch):
    write_archive = checkpoint.write_archive

    def write_until_disk_full(path, kind, tree):
        if tree["timesteps"] > 96:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_archive(path, kind, tree)

    monkeypatch.setattr(checkpoint, "write_archive", write_until_disk_full)
    run = train_until_interrupt(f"{RUNS['dqn']} --save-freq 96", step=300)
    assert "No space left on device" in capsys.readouterr().err
    assert resume(run) == 0
    assert "Resuming from step 96" in capsys.readouterr().out


def test_an_environment_whose_state_cannot_be_saved_begins_a_new_episode_and_says_so(capsys):
    run = train_until_interrupt(f"{CORRIDOR} {WATCHED} {SMALL} n_envs:1 --save-freq 104", step=150)
    assert resume(run) == 0
    assert "a new episode begins" in capsys.readouterr().out
    assert [row[2] for row in read_monitor_rows(run)] == [*range(10, 101, 10), *range(114, 481, 10)]


def test_a_finished_run_says_so_and_is_left_alone(capsys):
    run = train(f"{CARTPOLE} -n 100 --eval-freq 0")
    before = run.final_model.stat().st_mtime_ns
    assert resume(run) == 0
    assert "is finished" in capsys.readouterr().out
    assert run.final_model.stat().st_mtime_ns == before


def test_a_kept_checkpoint_extends_a_run_exactly():
    flags = (
        f"{CARTPOLE} exploration_initial_eps:0.3 exploration_final_eps:0.3 learning_rate:0.01 --seed 0 --eval-freq 96"
    )
    unbroken, run = train(f"{flags} -n 384"), train(f"{flags} -n 192 --keep-checkpoint")
    assert resume(run, "-n 384") == 0
    assert np.array_equal(weights(run), weights(unbroken))
    assert (evaluations(run), read_monitor_rows(run)) == (evaluations(unbroken), read_monitor_rows(unbroken))
    assert run.checkpoint.exists()


@pytest.mark.parametrize("algo", RUNS)
def test_without_its_checkpoint_a_run_is_extended_from_its_final_model_and_says_so(algo, capsys):
    run = train(f"{RUNS[algo]} -n 192")
    rows, gradient_steps = read_monitor_rows(run), getattr(sb3_lab.load(run), "gradient_steps", None)
    Mishap.planned = (400, None)
    with pytest.raises(Crash):
        resume(run, "-n 480")
    assert "goes on from the final model" in capsys.readouterr().out
    assert resume(run) == 0
    assert evaluations(run)["timesteps"] == [96, 192, 288, 384, 480]
    assert read_monitor_rows(run)[: len(rows)] == rows
    assert getattr(sb3_lab.load(run), "gradient_steps", None) == gradient_steps


class TestRefusals:
    @pytest.fixture
    def run(self):
        return train_until_interrupt(f"{RUNS['dqn']} --save-freq 96", step=100)

    def test_a_second_process_is_refused_on_a_live_run(self, run, capsys):
        with run.locked():
            assert resume(run) == 2
        assert "in use by another process" in capsys.readouterr().err

    def test_the_users_own_classes_need_trust(self, run, capsys):
        assert command(f"train --resume {run}") == 2
        assert f"--trust {TOYS}" in capsys.readouterr().err

    def test_flags_may_repeat_the_runs_settings_but_not_change_them(self, run, capsys):
        assert resume(run, "-params gamma:0.5") == 2
        assert "gamma" in capsys.readouterr().err
        assert resume(run, RUNS["dqn"]) == 0

    def test_a_total_below_the_steps_done_is_refused(self, run, capsys):
        assert resume(run, "-n 50") == 2
        assert "96" in capsys.readouterr().err
        assert run.checkpoint.exists()

    @pytest.mark.parametrize("name", ["checkpoint.zip", "run.json"])
    def test_a_damaged_file_is_named_and_nothing_is_overwritten(self, run, name, capsys):
        (run.path / name).write_bytes((run.path / name).read_bytes()[:200])
        before = {path: path.read_bytes() for path in run.path.iterdir()}
        assert resume(run) == 2
        assert f"{name} is" in capsys.readouterr().err
        assert {path: path.read_bytes() for path in run.path.iterdir()} == before

    @needs_links
    def test_a_run_from_elsewhere_cannot_write_through_a_link(self, run, capsys):
        Path("thesis.txt").write_text("chapter\n" * 999)
        run.monitor.unlink()
        run.monitor.symlink_to(Path("thesis.txt").resolve())
        assert resume(run) == 2
        assert "is a link" in capsys.readouterr().err
        assert Path("thesis.txt").read_text() == "chapter\n" * 999

    def test_a_moved_run_does_not_make_its_old_tensorboard_folder_again(self, run, capsys):
        shutil.rmtree("tb")
        assert resume(run) == 0
        assert "is gone" in capsys.readouterr().out
        assert not Path("tb").exists()

    def test_an_unfinished_run_has_a_best_model_but_no_final_one(self, run):
        assert sb3_lab.load(run, best=True).num_timesteps == 96
        with pytest.raises(ValueError, match="has not finished"):
            sb3_lab.load(run)
