"""Runs, a study and a comparison in format version 2, written by commit a237ca7. Never regenerate them.

``stopped/NAME`` was interrupted at step 64 of 128. ``finished/NAME`` is the same run after that commit resumed it, with
its actions and the first 64 elements of each weight tensor in ``expected.npz``.
"""

import csv
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import sb3_lab
from sb3_lab.config.saved import read_config
from sb3_lab.storage.archive import read_archive
from sb3_lab.storage.attributes import get_unstored_names
from tests.runs.commands import command
from tests.storage.agents import find_undeclared_names

RUNS = [
    *("dqn", "dqn-compiled", "dqn-wrappers", "dqn-labyrinth", "dqn-flappy", "rainbow", "dqn2013", "neural-q"),
    *("self-play", "self-play-pettingzoo", "sac", "td3", "ddpg", "ddpg-reacher", "random", "tabular"),
    *("value-iteration", "ppo", "maskable-ppo", "qrdqn", "a2c", "trpo", "ppo-lstm", "tqc", "crossq"),
]
TASK_FLAGS = "--env CartPole-v1 -n 64 --eval-freq 32 --eval-episodes 1 --workers 1"
SETTINGS = (
    "compile:False learning_starts:16 buffer_size:128 policy_kwargs.net_arch:[8] n_envs:2 final_episodes:1 "
    "train_freq:4 gradient_steps:1 batch_size:8"
)


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version_2")
    with tarfile.open(Path(__file__).parent / "version_2" / "runs.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_expected(run, prefix):
    with np.load(run / "expected.npz") as arrays:
        return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def read_episodes(run):
    rows = list(csv.DictReader((run / "0.monitor.csv").read_text().splitlines()[1:]))
    return [(int(row["l"]), int(row["timesteps"])) for row in rows]


@pytest.mark.parametrize("name", [name for name in RUNS if name != "random"])
def test_a_model_predicts_the_same_actions_after_loading_and_saving_again(fixtures, name, tmp_path):
    run = fixtures / "finished" / name
    expected = read_expected(run, "")
    observations = read_expected(run, "observation.") or expected["observation"]
    agent = sb3_lab.load(run)
    assert not find_undeclared_names(agent, vars(agent).keys() - get_unstored_names(agent))
    agent.save(tmp_path / "again")
    for loaded in (agent, sb3_lab.load(tmp_path / "again.zip")):
        actions, _ = loaded.predict(observations, deterministic=True)
        np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_same_weights(fixtures, name, tmp_path, capsys):
    run, finished = shutil.copytree(fixtures / "stopped" / name, tmp_path / name), fixtures / "finished" / name
    agent = sb3_lab.resume_run(run).agent
    assert "cannot be saved" not in capsys.readouterr().out
    assert (agent.num_timesteps, read_episodes(run)) == (128, read_episodes(finished))
    # The agent now has its attributes after training, and any that the checkpoint holds under an outdated name.
    assert not find_undeclared_names(agent, vars(agent).keys() - get_unstored_names(agent))
    weights = agent.policy.state_dict()
    for key, expected in read_expected(finished, "weights.").items():
        # The tolerance covers other processors' rounding. One missed update moves a weight by the learning rate.
        np.testing.assert_allclose(weights[key].flatten()[: len(expected)], expected, rtol=1e-3, atol=5e-5, err_msg=key)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_a_saved_replay_buffer_loads_and_its_run_can_be_extended(fixtures, name, tmp_path):
    run = shutil.copytree(fixtures / "finished" / name, tmp_path / name)
    agent = sb3_lab.build(read_config(run / "config.yml"))
    agent.load_replay_buffer(run / "replay_buffer.zip")
    attributes = read_archive(fixtures / "stopped" / name / "checkpoint.zip", "checkpoint")["agent"]["attributes"]
    assert agent.replay_buffer.size() == 64
    np.testing.assert_array_equal(agent.replay_buffer.observations[32], attributes["_last_obs"])
    assert sb3_lab.resume_run(run, changes={"n_timesteps": 144}).agent.num_timesteps == 144


def test_a_study_continues(fixtures, tmp_path):
    study = shutil.copytree(fixtures / "studies", tmp_path / "studies") / "old"
    values = [row["value"] for row in read_rows(study / "trials.csv")]
    search_flags = f"--n-trials 4 --finalists 0 --study-name old -f {tmp_path}"
    assert command(f"tune --algo dqn {TASK_FLAGS} {search_flags} -params {SETTINGS}") == 0
    rows = read_rows(study / "trials.csv")
    assert ([row["value"] for row in rows[:3]], len(rows)) == (values, 4)


def test_a_comparison_reuses_its_runs(fixtures, tmp_path):
    directory = shutil.copytree(fixtures / "compare", tmp_path / "compare")
    (summary,) = directory.rglob("summary.csv")
    expected, models = read_rows(summary), sorted(directory.rglob("final_model.zip"))
    variant_flags = f"--algo dqn --vary double False True --seeds 2 -f {tmp_path}"
    assert command(f"compare {TASK_FLAGS} {variant_flags} -params {SETTINGS} n_atoms:8") == 0
    assert sorted(directory.rglob("final_model.zip")) == models
    assert read_rows(summary) == expected
