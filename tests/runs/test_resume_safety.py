"""A resumed run is the unbroken one or says why not, and nothing that was earned is lost on the way."""

import csv
import json
import signal

import numpy as np
import psutil
import pytest

import sb3_lab
from sb3_lab.runs.directory.monitor import MonitorWriter, read_monitor
from sb3_lab.runs.training import checkpoint
from tests.runs.commands import SMALL, TOYS, command, evaluations, latest_run, read_monitor_rows, train, weights
from tests.runs.toys import Crash, Mishap

pytestmark = pytest.mark.usefixtures("no_curve")

OWN = "tests.runs.stateful"
SHORT = f"--seed 0 --eval-freq 0 -params n_envs:2 {SMALL} learning_rate:0.01"
STEADY = f"{SHORT} exploration_initial_eps:0.3 exploration_final_eps:0.3"
POLE = f"--env CartPole-v1 {STEADY}"
DRAWN = f"--env runs/Drawn-v0 --gym-packages {OWN} {STEADY}"


def resume(run, flags="-n 192"):
    return command(f"train --resume {run} --trust tests.runs --no-gif --verbose 0 {flags}")


def train_halfway(flags):
    return train(f"{flags} -n 96 --keep-checkpoint")


def read_resume_warnings(capsys):
    return capsys.readouterr().out.partition("It may not equal an unbroken run:")[2]


@pytest.mark.parametrize(
    ("flags", "doubt"),
    [
        (POLE, ""),
        (DRAWN, ""),
        (f"{POLE} callback:{OWN}.SavedAnnealing", ""),
        (f"{POLE} env_wrapper:{OWN}.Counter", "state of Counter"),
        (f"{POLE} env_wrapper:{OWN}.Curriculum", "state of Curriculum"),
        (f"{POLE} env_wrapper:{OWN}.Slippery", "state of Slippery"),
        (f"{POLE} policy_kwargs.features_extractor_class:{OWN}.Fading", "state of Fading"),
    ],
)
def test_state_that_can_be_found_is_restored_and_only_what_cannot_be_vouched_for_is_named(flags, doubt, capsys):
    run = train_halfway(flags)
    assert resume(run) == 0
    said = read_resume_warnings(capsys)
    assert doubt in said and bool(said) == bool(doubt)
    assert np.array_equal(weights(run, trust=[OWN]), weights(train(f"{flags} -n 192"), trust=[OWN]))


@pytest.mark.parametrize(
    ("flags", "doubt"),
    [
        (f"{DRAWN} --env-kwargs draw:fresh", "Drawn.bonus cannot be saved"),
        (f"{POLE} callback:{OWN}.Annealing", "Annealing starts from scratch"),
        (f"{POLE} env_wrapper:{OWN}.Hoarder", "a new episode begins"),
        (f"{POLE} env_wrapper:{OWN}.Failing", "a new episode begins"),
        (f"{POLE} env_wrapper:{OWN}.Refusing", "KeyError: 'level'"),
    ],
)
def test_state_that_is_lost_is_named_and_the_run_goes_on(flags, doubt, capsys):
    run = train_halfway(flags)
    assert resume(run) == 0
    assert doubt in read_resume_warnings(capsys)
    assert sb3_lab.load(run).num_timesteps == 192


def test_a_lake_that_the_constructor_drew_is_the_same_after_resuming(capsys):
    def lake():
        return checkpoint.read_checkpoint(run)["agent"]["environment"][-1][1]["lanes"][1][-1][1]["P"]

    run = train_halfway(f"--env FrozenLake-v1 {STEADY} --env-kwargs map_name:None")
    before = lake()
    assert resume(run) == 0
    assert lake() == before
    assert "draws a map" in read_resume_warnings(capsys)


def test_the_other_wrappers_keep_their_numbers_where_one_has_no_state():
    run = train_halfway(f"{POLE} env_wrapper:[{OWN}.Locked,{OWN}.Counter]")
    assert resume(run) == 0
    assert checkpoint.read_checkpoint(run)["agent"]["environment"][-1][1]["lanes"][0][0][1]["steps"] == 96


def test_another_library_version_or_thread_count_is_named(capsys, monkeypatch):
    run, versions = train_halfway(POLE), checkpoint.get_versions()
    monkeypatch.setattr(checkpoint, "get_versions", lambda: versions | {"torch": "99.0"})
    assert resume(run, "-n 192 --num-threads 2") == 0
    assert f"torch was {versions['torch']}, now 99.0; num_threads was 1, now 2" in read_resume_warnings(capsys)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("keep", ["--keep-checkpoint", ""])
def test_an_edited_config_is_refused_and_nothing_changes(version, keep, capsys):
    run = train(f"{POLE} gamma:0.9 -n 96 {keep}")
    if version == 1:
        run.record.write_text(json.dumps(json.loads(run.record.read_text()) | {"version": 1, "settings": None}))
    text = run.config.read_text()
    run.config.write_text(text.replace("gamma: 0.9", "gamma: 0.5"))
    before = {path: path.read_bytes() for path in run.path.iterdir()}
    assert resume(run) == 2
    assert "was edited: the run has gamma 0.9, not 0.5" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.path.iterdir()} == before
    run.config.write_text("# longer\r\n" + text.replace("n_timesteps: 96", "n_timesteps: 192"))
    assert resume(run, "") == 0
    assert sb3_lab.load(run).num_timesteps == 192


@pytest.mark.parametrize("kept", [0, 20, 75, -4])
def test_a_cut_monitor_file_loses_only_its_rows(kept, capsys):
    unbroken, run = train(f"{POLE} -n 192"), train_halfway(POLE)
    first_half = len(read_monitor_rows(run))
    run.monitor.write_bytes(run.monitor.read_bytes()[:kept])
    assert resume(run) == 0
    assert "cut short" in capsys.readouterr().out
    rows, expected = read_monitor_rows(run), read_monitor_rows(unbroken)
    assert rows == expected[: first_half - 1] * (kept < 0) + expected[first_half:]
    assert json.loads(run.monitor.read_text().splitlines()[0].removeprefix("#"))["env_id"] == "CartPole-v1"


def test_a_cut_file_of_evaluations_stops_no_extension_and_costs_no_best_model():
    run = train(f"{POLE} -n 96 --eval-freq 48 --eval-episodes 1")
    best = run.best_model.read_bytes()
    run.evaluations.write_bytes(run.evaluations.read_bytes()[:99])
    assert resume(run) == 0
    assert evaluations(run)["timesteps"][-1] == 192
    assert (run.path / "best_model_in_earlier_steps.zip").read_bytes() == best


def test_the_monitor_has_the_episodes_that_a_wrapper_ends():
    limit = "{gymnasium.wrappers.TimeLimit:{max_episode_steps:6}}"
    run = train(f"{POLE} env_wrapper:[{limit}] -n 96")
    assert [row[:2] for row in read_monitor_rows(run)] == [(6, 6)] * 16


@pytest.mark.parametrize(
    ("env", "keyword", "value"),
    [("FrozenLake-v1", "prob", 1 / 3), ("FlappyBird-v0 --env-kwargs max_episode_steps:9", "score", 0)],
)
def test_the_monitor_has_its_info_keywords(env, keyword, value):
    run = train_halfway(f"--env {env} {STEADY} monitor_kwargs.info_keywords:[{keyword}]")
    assert resume(run) == 0
    column = [float(row[keyword]) for row in csv.DictReader(run.monitor.read_text().splitlines()[1:])]
    np.testing.assert_allclose(column, [value] * max(len(read_monitor_rows(run)), 1))


def test_text_in_the_monitor_stays_text_on_one_line(tmp_path):
    writer = MonitorWriter(tmp_path / "log", "Toy-v0", ["note", "l"])
    writer.write({"r": 1, "l": 2, "note": '=1,"a"\nb'}, 3, 4)
    writer.close()
    assert list(csv.reader((tmp_path / "log").read_text().splitlines()[2:])) == [["1", "2", "3.000", "4", '\'=1,"a" b']]
    assert read_monitor(tmp_path / "log")["timesteps"].tolist() == [4]


def test_a_best_model_that_is_newer_than_the_checkpoint_is_kept_each_time():
    peaking = f"--env runs/Corridor-v0 --gym-packages {TOYS} --env-kwargs fault:peak fault_at:999 --eval-episodes 1"
    Mishap.planned, bests = (150, None), []
    with pytest.raises(Crash):
        command(f"train {peaking} {SHORT} callback:{TOYS}.Mishap -n 480 --eval-freq 48 --save-freq 80")
    run = latest_run()
    for _ in range(2):
        bests.append(run.best_model.read_bytes())
        Mishap.planned = (150, None)
        with pytest.raises(Crash):
            resume(run, "")
    assert [(run.path / f"best_model_in_144_steps{end}.zip").read_bytes() for end in ("", "_2")] == bests


def test_a_moment_of_low_memory_stops_neither_a_checkpoint_nor_a_resume(capsys, monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    run, low = (
        train_halfway(POLE.replace("buffer_size:500", "buffer_size:1e6")),
        psutil.virtual_memory()._replace(available=0),
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low)
    monkeypatch.setattr(checkpoint, "write_archive", raise_memory_error)
    assert resume(run, "-n 192 --save-freq 48") == 0
    assert "Cannot write a checkpoint (MemoryError)" in capsys.readouterr().err
    assert sb3_lab.load(run).num_timesteps == 192


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_build_trains_nothing(number, capsys, monkeypatch):
    def building(agent):
        signal.raise_signal(number)
        pytest.fail("The build went on.")

    with monkeypatch.context() as patch:
        patch.setattr(sb3_lab.DQN, "prepare", building, raising=False)
        assert command(f"train {POLE} -n 96") == 128 + number
    assert "Stopped at step 0" in capsys.readouterr().err
    assert resume(run := latest_run(), "") == 0
    assert np.array_equal(weights(run), weights(train(f"{POLE} -n 96")))
