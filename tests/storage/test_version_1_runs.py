"""Runs and a study that release 0.1.0 wrote, with the actions that it chose. Never write them anew."""

import csv
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import sb3_lab
from sb3_lab.common.normalization.extractors import is_statistic
from sb3_lab.config.saved import read_config
from sb3_lab.runs.evaluation.scoring import get_periodic_seed, score
from sb3_lab.storage.archive import read_archive
from tests.runs.commands import command

pytestmark = pytest.mark.filterwarnings("ignore:With use_sde")
TASK = "tests.storage.small_images"
RUNS = [
    *("dqn-normalized", "dqn-dict-normalized", "ddpg-normalized", "reacher-normalized"),
    *("ppo-normalized", "ppo-listed-wrapper", "td3", "sac", "sac-sde-normalized"),
    *("cnn-dueling", "cnn-noisy", "images-normalized", "labyrinth"),
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    for name in ("runs", "wrapped_runs"):
        with tarfile.open(Path(__file__).parent / "version_1" / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


def assert_acts_as_it_did(agent, run):
    with np.load(run / "expected.npz") as arrays:
        keyed = {name.removeprefix("observation."): arrays[name] for name in arrays if name.startswith("observation.")}
        observations = keyed or arrays["observation"]
        np.testing.assert_allclose(agent.predict(observations, deterministic=True)[0], arrays["actions"], atol=1e-5)
        if "values" in arrays:
            values = agent.q_net(agent.policy.obs_to_tensor(observations)[0]).detach()
            np.testing.assert_allclose(values, arrays["values"], rtol=1e-4, atol=1e-6)


def assert_goes_on(run, earlier, steps):
    assert command(f"train --resume {run} -n {steps} --no-gif --verbose 0 --trust {TASK}") == 0
    later = sb3_lab.load(run)
    before, after = earlier.policy.state_dict(), later.policy.state_dict()
    assert (later.num_timesteps, before.keys()) == (steps, after.keys())
    assert not all(torch.equal(before[name], after[name]) for name in before if not is_statistic(name))
    return later


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_acts_as_it_did_and_can_be_extended(stored, name, tmp_path):
    run = shutil.copytree(stored / "finished" / name, tmp_path / name)
    agent = sb3_lab.load(run)
    assert_acts_as_it_did(agent, run)
    agent.save(tmp_path / "again")
    assert_acts_as_it_did(type(agent).load(tmp_path / "again"), run)
    started = sb3_lab.build(read_config(run / "config.yml", [TASK]))
    started.warm_start(run / "final_model.zip")
    assert_acts_as_it_did(started, run)
    assert type(assert_goes_on(run, agent, 112)) is type(started)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_acts_as_it_did_and_resumes(stored, name, tmp_path):
    run = shutil.copytree(stored / "stopped" / name, tmp_path / name)
    agent, again = (sb3_lab.build(read_config(run / "config.yml", [TASK])) for _ in range(2))
    assert agent.set_state(read_archive(run / "checkpoint.zip", "checkpoint")["agent"])
    assert again.set_state(agent.get_state())  # as when the run is stopped a second time
    for resumed in (agent, again):
        assert_acts_as_it_did(resumed, run)
    assert_goes_on(run, agent, 96)


@pytest.mark.parametrize("name", ["ppo-normalized", "sac-sde-normalized"])
def test_a_normalised_run_goes_on_from_raw_observations_and_both_its_statistics(stored, name):
    run = stored / "stopped" / name
    agent = sb3_lab.build(read_config(run / "config.yml", [TASK]))
    agent.set_state(read_archive(run / "checkpoint.zip", "checkpoint")["agent"])
    np.testing.assert_allclose(np.hypot(*agent._last_obs[:, :2].T), 1, rtol=1e-6)  # a cosine and a sine
    assert round(agent.env.ret_rms.count) == 48
    assert agent.observation_normalizer.parts[0].table[0].round().tolist() == [50] * 3


@pytest.mark.parametrize("name", ["dqn-inner-wrapper", "ppo-noise-after-wrapper", "ppo-two-wrappers"])
def test_a_run_whose_vec_normalize_is_not_outermost_ends_as_it_did_and_can_be_extended(stored, name, tmp_path, capsys):
    finished, stopped = (shutil.copytree(stored / kind / name, tmp_path / kind) for kind in ("finished", "stopped"))
    assert_acts_as_it_did(agent := sb3_lab.load(finished), finished)
    assert_acts_as_it_did(sb3_lab.load(stopped, best=True), stopped)
    outcome = sb3_lab.resume_run(stopped)
    if name.startswith("ppo"):  # whose arithmetic is SB3's in both releases
        assert_acts_as_it_did(sb3_lab.load(stopped), finished)
    assert outcome.agent.get_vec_normalize_env().obs_rms.count > 96
    saved_score = score(sb3_lab.load(stopped), outcome.config, 1, get_periodic_seed(outcome.config))
    assert outcome.evaluations[-1].mean_return == pytest.approx(saved_score.mean_return, rel=1e-4)
    assert outcome.verdict is not None
    assert_goes_on(finished, agent, 112)
    assert command(f"train -conf {finished}/config.yml -f {tmp_path}/new") != 0
    assert "normalize: true" in capsys.readouterr().err


def test_a_study_goes_on(stored, tmp_path):
    study = shutil.copytree(stored / "studies", tmp_path / "studies") / "old"
    before = list(csv.DictReader((study / "trials.csv").read_text(encoding="utf-8-sig").splitlines()))
    fixed = "compile:False learning_starts:16 buffer_size:200 policy_kwargs.net_arch:[8] n_envs:2 final_episodes:1"
    task = "--algo dqn --env CartPole-v1 -n 96 --eval-freq 48 --eval-episodes 1"
    search = f"--n-trials 4 --workers 1 --finalists 0 --study-name old -f {tmp_path}"
    assert command(f"tune {task} {search} -params {fixed}") == 0
    after = list(csv.DictReader((study / "trials.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert ([row["value"] for row in after[:3]], len(after)) == ([row["value"] for row in before], 4)
