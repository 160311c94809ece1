"""A real Dask scheduler and two workers on loopback, each in a working directory of its own."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path, PurePosixPath, PureWindowsPath

import psutil
import pytest

import sb3_lab
from sb3_lab import compare
from sb3_lab.errors import UserError
from sb3_lab.runs.cluster import remote, workspace
from sb3_lab.runs.directory.record import read_record
from sb3_lab.runs.directory.run_directory import RunDirectory
from sb3_lab.runs.fingerprint.user_code import UserCode
from sb3_lab.studies.workers import open_pool
from tests.tuning.processes import wait_until

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SETTINGS = {"n_timesteps": 120, "eval_freq": 40, "eval_episodes": 3, "final_episodes": 5, "n_envs": 1}
SHOP = """
import os
from pathlib import Path

import gymnasium as gym
import psutil

BONUS_FILE = Path(__file__).parent / "assets" / "bonus.txt"

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, prices):
        self.prices, self.step_count = [float(price) for price in Path(prices).read_text().split()], 0
        self.bonus = float(BONUS_FILE.read_text())
        assert ("KILL_REQUEST" in os.environ) == ("dask-scratch-space" in str(BONUS_FILE))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        self.step_count += 1
        if self.step_count == 90 and "KILL_REQUEST" in os.environ:  # only on a worker
            try:
                os.remove(os.environ["KILL_REQUEST"])
                psutil.Process().parent().kill()
                os._exit(1)
            except FileNotFoundError:
                pass
        reward = self.prices[action] + self.bonus + self.np_random.random()
        return 0, reward, self.step_count % 2 == 0, False, {}

def buy_second(observation):
    return 1
"""


@pytest.fixture(scope="module")
def kill_request(tmp_path_factory):
    """While this file exists, the next environment to reach step 90 deletes it and kills its Dask worker."""
    return tmp_path_factory.mktemp("requests") / "kill"


@pytest.fixture(scope="module")
def client(tmp_path_factory, kill_request):
    scheduler_file, processes = tmp_path_factory.mktemp("scheduler") / "scheduler.json", []
    try:
        for role in (["scheduler", "--port", "0"], *[["worker", "--nthreads", "1"]] * 2):
            command = [sys.executable, "-m", "dask", *role, *LOOPBACK, "--scheduler-file", str(scheduler_file)]
            directory = tmp_path_factory.mktemp(role[0])
            variables = os.environ | {"KILL_REQUEST": str(kill_request), "DASK_TEMPORARY_DIRECTORY": str(directory)}
            processes.append(psutil.Popen(command, cwd=directory, env=variables, stderr=subprocess.DEVNULL))
        wait_until(scheduler_file.exists)
        with distributed.Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client
    finally:
        for process in [each for parent in processes for each in (parent, *parent.children(recursive=True))]:
            process.kill()


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The workers can neither import its module nor find its data."""
    for name, text in {"src/shop.py": SHOP, "src/assets/bonus.txt": "10", "data/prices.txt": "0 0.2"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "src")
    monkeypatch.setattr("sb3_lab.studies.comparison.plot.draw_curves", lambda path, standings: path.touch())
    monkeypatch.setattr("sb3_lab.studies.tuning.plots.draw_plots", lambda study: None)
    monkeypatch.setattr("sb3_lab.runs.reporting.curve.draw_curve", lambda *arguments: None)
    yield sb3_lab.preset("tabular", "shop:Shop", params=SETTINGS, env_kwargs={"prices": "data/prices.txt"})
    sys.modules.pop("shop")


def test_compare_gives_the_local_table_although_a_worker_is_killed(client, config, kill_request):
    variants = {"plain": config, "myopic": config.changed(gamma=0.1)}
    source = sb3_lab.train_run(config, log_folder="source").folder.absolute()
    options = {"seeds": 2, "reference": "shop:buy_second", "warm_start": {"myopic": source}}
    local = sb3_lab.compare_runs(variants, workers=1, log_folder="local", **options)
    kill_request.touch()
    clustered = sb3_lab.compare_runs(variants, cluster=client, **options)
    assert not kill_request.exists()
    expected, actual = (
        [(row.name, row.scores, row.ci95, row.difference, row.steps) for row in table.rows]
        for table in (local, clustered)
    )
    assert actual == expected
    for directory in clustered.rows[0].folders:
        assert sb3_lab.load(directory).num_timesteps == 120
        assert str(Path(directory.name, "config.yml")) in read_record(RunDirectory(directory)).command


def test_tune_finishes_its_trials_although_a_worker_is_killed(client, config, kill_request):
    options = {"n_trials": 9, "space": {"gamma": {"low": 0.1, "high": 0.9}}, "pruner": "halving", "seed": 0}
    kill_request.touch()
    study = sb3_lab.tune_run(config, cluster=client.scheduler.address, finalists=1, selection_seeds=1, **options)
    [failed] = [trial for trial in study.trials if trial.state == "fail"]
    finished = [trial for trial in study.trials if trial.state != "fail"]
    assert len(finished) == 9 and failed.seed in [trial.seed for trial in finished]
    assert {trial.state for trial in finished} == {"complete", "pruned"}
    assert study.confirmed and (study.folder / "study.db").exists()


def test_train_steps_on_the_cluster_and_replaces_a_killed_worker(client, config, kill_request):
    kill_request.touch()
    outcome = sb3_lab.train_run(config.changed(n_timesteps=240, n_envs=2, eval_episodes=1), cluster=client)
    assert not kill_request.exists()
    assert (outcome.agent.num_timesteps, outcome.config.vec_env) == (240, "pool")
    assert outcome.step_counts.failure_count >= 1 and 20 < outcome.evaluations[-1].mean_return < 22.4
    wait_until(lambda: not any(client.processing().values()))


def test_ctrl_c_ends_the_remote_process_and_keeps_finished_results(client):
    def sleep_forever():
        time.sleep(1000)

    results = []
    with pytest.raises(KeyboardInterrupt), open_pool(1, [], client) as pool:
        for pid in pool.as_completed([os.getpid, sleep_forever]):
            results.append(pid)
            time.sleep(0.3)  # until the second job runs
            signal.raise_signal(signal.SIGINT)
    [pid] = results
    wait_until(lambda: not psutil.pid_exists(pid))


def test_errors_name_what_a_worker_lacks(client, config, monkeypatch):
    data = Path("data/prices.txt").absolute()
    with closing(remote.Cluster(client, [UserCode(config.changed({"env_kwargs.prices": str(data)}))])) as cluster:
        data.unlink()
        with pytest.raises(UserError, match=r"On the worker tcp://127.*prices\.txt is missing"):
            remote.RemoteProcess(cluster)
        versions = remote.get_versions() | {"torch": "1.0"}
        monkeypatch.setattr(remote, "get_versions", lambda: versions)
        with pytest.raises(UserError, match=r"has torch 2\.\d+\.\d+, but the client has 1\.0"):
            remote.RemoteProcess(cluster)


@pytest.mark.parametrize("root", [PureWindowsPath(r"C:\Users\José\copy"), PurePosixPath("/scratch/copy")])
def test_a_windows_clients_paths_are_restored(root, monkeypatch):
    monkeypatch.setattr(workspace, "_root", root)
    monkeypatch.setattr(workspace, "_client_drive", "D:")
    copy, original = root / "shop" / "prices.txt", r"D:\shop\prices.txt"
    restored = json.loads(workspace.restore_client_paths(json.dumps(str(copy)).encode()))
    assert PureWindowsPath(restored) == PureWindowsPath(original)
    assert workspace.matches_client_value([str(copy), Path(copy.as_posix())], [original, Path("D:/shop/prices.txt")])
    assert not workspace.matches_client_value(str(copy), r"D:\shop\other.txt")


def test_a_pickled_path_names_no_class_of_one_platform():
    workspace.Workspace([])
    pickled = pickle.dumps(Path("data", "prices.txt"))
    assert type(Path()).__name__.encode() not in pickled and b"data/prices.txt" in pickled


def test_errors_of_connecting(monkeypatch, tmp_path, capsys):
    def get_error(address):
        assert (
            compare.main(["--algo", "random", "--env", "CartPole-v1", "-f", str(tmp_path), "--cluster", address]) == 2
        )
        return capsys.readouterr().err

    empty = distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False}
    )
    with empty, socket.socket() as refusing, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        refusing.bind(("127.0.0.1", 0))
        assert "Cannot reach a Dask scheduler" in get_error(f"127.0.0.1:{refusing.getsockname()[1]}")
        assert "has had no workers for 1 s" in get_error(empty.scheduler_address)
    assert "cluster takes an address" in get_error(" ")
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "sb3-lab[cluster]" in get_error(" ")
    assert not list(tmp_path.iterdir())
