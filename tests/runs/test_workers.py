"""Environments that step in worker processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import sb3_lab
from sb3_lab.common.envs.channels import WorkerLostError
from sb3_lab.common.envs.step_counts import FAILURE_KEY
from sb3_lab.common.utils.cores import use_core_budget
from sb3_lab.runs.evaluation.reference import score_reference
from sb3_lab.runs.factory import placement
from sb3_lab.runs.factory.building import build
from sb3_lab.runs.factory.env_stack import make_env
from sb3_lab.runs.factory.placement import MAX_WAITING_WORKERS
from sb3_lab.runs.training import planning
from sb3_lab.runs.training.planning import plan_run
from tests.kernel_files import ROOT
from tests.runs import worker_tasks
from tests.runs.commands import command, latest_run, weights
from tests.runs.worker_tasks import BusyWalk, LoggingWalk, Walk, WalkController

pytestmark = pytest.mark.usefixtures("no_curve")
TASKS = worker_tasks.__name__
SMALL = {"policy_kwargs.net_arch": [8], "batch_size": 8, "compile": False, "seed": 0, "history_length": 0}
SMALL |= {"n_envs": 3, "vec_env": "pool", "train_freq": 5, "gradient_steps": 1, "learning_starts": 30}


@pytest.fixture(autouse=True)
def use_a_large_machine(monkeypatch):
    monkeypatch.setattr(placement, "get_available_core_count", lambda: 64)


def make_config(env_kwargs=None, **params):
    return sb3_lab.preset("dqn", Walk, params=SMALL | params, env_kwargs=env_kwargs or {})


def read_pids():
    return [int(pid) for path in Path().glob("pids.*") for pid in path.read_text().split()]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def step_legally(env):
    return env.step(np.argmax(env.env_method("action_masks"), axis=1))


def test_the_number_of_workers_changes_no_result_and_every_step_is_counted():
    config = make_config({"log_path": "pids"}, n_timesteps=150, eval_freq=75, eval_episodes=4, reference=WalkController)
    outcomes = [sb3_lab.train_run(config, workers=count) for count in (1, 2)]
    np.testing.assert_array_equal(*(outcome.agent.policy.parameters_to_vector() for outcome in outcomes))
    np.testing.assert_array_equal(*(outcome.evaluations[-1].returns for outcome in outcomes))
    np.testing.assert_array_equal(outcomes[1].evaluations[-1].costs, outcomes[1].evaluations[-1].lengths)
    pids = read_pids()
    assert len(pids) == sum(sum(outcome.env_steps.values()) for outcome in outcomes)
    assert len(set(pids) - {os.getpid()}) == 3 * 2  # for training, evaluation and the reference
    assert not any(map(is_running, set(pids) - {os.getpid()}))


def test_the_reference_scores_the_same_in_workers():
    config = make_config(reference=WalkController)
    with use_core_budget(2):
        scores = [score_reference(config.changed(vec_env=kind), 5).returns for kind in ("dummy", "pool")]
    np.testing.assert_array_equal(*scores)


def test_workers_match_the_main_process_step_for_step():
    def play(vec_env):
        with closing(make_env(sb3_lab.preset("dqn", "CartPole-v1").changed(n_envs=3, vec_env=vec_env), seed=1)) as env:
            steps = [env.reset(), *(env.step(np.array([0, 1, step % 2])) for step in range(30))]
        for *_, infos in steps[1:]:
            for info in infos:
                info.get("episode", {}).pop("t", None)
        return steps

    with use_core_budget(2):
        np.testing.assert_equal(play("pool"), play("dummy"))


def test_resuming_is_exact_with_another_number_of_workers():
    flags = f"--env {TASKS}:Walk --seed 0 --eval-freq 0 --vec-env pool --verbose 0 --keep-checkpoint -params n_envs:3"
    flags += " policy_kwargs.net_arch:[8] compile:false train_freq:5 gradient_steps:1 learning_starts:30 batch_size:8"
    flags += " history_length:0 learning_rate:0.01 exploration_initial_eps:0.1 exploration_final_eps:0.1"
    assert command(f"train {flags} -n 60 --workers 2") == 0
    interrupted = latest_run()
    assert command(f"train --resume {interrupted} -n 120 --workers 1 --trust {TASKS} --verbose 0") == 0
    config = sb3_lab.preset(conf=interrupted.config)
    unbroken = sb3_lab.train_run(config, workers=3).agent.policy.parameters_to_vector()
    np.testing.assert_array_equal(weights(interrupted, trust=[TASKS]), unbroken)


@pytest.mark.parametrize("fatal_call", ["step 1", "reset"])
def test_a_dead_worker_is_replaced(fatal_call, capsys):
    config = make_config({"fatal_call": fatal_call, "fuse": "fuse"}, n_envs=4)
    with use_core_budget(2), closing(make_env(config, seed=0)) as env:
        env.set_attr("label", "kept")
        env.reset()
        results = [step_legally(env) for _ in range(3)]
        assert env.get_attr("label") == ["kept"] * 4
    failures = [[FAILURE_KEY in info and done for done, info in zip(*result[2:], strict=True)] for result in results]
    assert np.sum(failures, axis=1).tolist() == ([0, 0, 0] if fatal_call == "reset" else [0, 2, 0])
    assert capsys.readouterr().err.count("An environment worker died") == 1


def test_persistent_deaths_stop_the_run_with_a_checkpoint():
    config = make_config({"fatal_call": "step 1"}, n_envs=1, vec_env="subproc", step_seconds=0, eval_freq=0)
    with pytest.raises(WorkerLostError, match="died 10 times"):
        sb3_lab.train_run(config, log_folder="logs")
    assert latest_run().checkpoint.exists()


def test_an_environment_that_cannot_be_pickled_stays_in_the_main_process():
    lock = threading.Lock()
    config = sb3_lab.preset("dqn", lambda: Walk("pids", resource=lock), params=SMALL)
    with pytest.warns(UserWarning, match="steps in the main process"), closing(make_env(config, seed=0)) as env:
        env.reset()
        step_legally(env)
    assert read_pids() == [os.getpid()] * 3


def test_a_script_reaches_its_instances_and_its_module_variables(monkeypatch):
    monkeypatch.setattr(worker_tasks, "REWARD_OFFSET", 100.0)
    with use_core_budget(2), closing(make_env(make_config(), seed=0)) as env:
        env.reset()
        assert step_legally(env)[1].min() > 90
        env.envs[2].unwrapped.set_state({"position": 0.5, "time": 4})
        env.envs[1].unwrapped.time = 6
        assert env.get_attr("time", [2, 0, 1]) == [4, 1, 6]
        with pytest.raises(AssertionError):
            env.envs[0].unwrapped.step(1)


@pytest.mark.parametrize(
    ("env", "sleep_seconds", "params", "expected"),
    [
        (Walk, 0, {}, ("dummy", 8)),
        (BusyWalk, 0, {}, ("pool", 8)),
        (Walk, 0.04, {}, ("subproc", MAX_WAITING_WORKERS)),
        (Walk, 0.01, {"n_envs": 3}, ("subproc", 3)),
        (Walk, 0.01, {"max_env_instances": 4}, ("subproc", 3)),
        (Walk, 0.01, {"max_env_instances": 1}, ("dummy", 1)),
        (Walk, 0.01, {"vec_env": "dummy"}, ("dummy", 8)),
        (LoggingWalk, 0.01, {}, ("dummy", 8)),
    ],
)
def test_a_new_run_pins_its_placement(env, sleep_seconds, params, expected):
    config = sb3_lab.preset(
        env=env, params=params | {"n_timesteps": 20_000}, env_kwargs={"sleep_seconds": sleep_seconds}
    )
    planned = plan_run(config, None)
    assert (planned.vec_env, planned.n_envs) == expected


def test_one_tick_of_a_coarse_cpu_clock_does_not_make_a_waiting_step_cpu_bound(monkeypatch):
    readings = iter([0.0] * 5)
    monkeypatch.setattr(planning, "MIN_TIMED_SECONDS", 0.08)  # as on Windows
    clocks = SimpleNamespace(perf_counter=time.perf_counter, process_time=lambda: next(readings, 1 / 64))
    monkeypatch.setattr(planning, "time", clocks)
    config = sb3_lab.preset(env=Walk, params={"n_timesteps": 20_000}, env_kwargs={"sleep_seconds": 0.003})
    assert planning.measure_step(config)[1] == "subproc"


SCRIPT = """
from sb3_lab.common.envs import channels
from tests.runs.worker_tasks import Walk

class StuckWalk(Walk):
    def step(self, action):
        self.sleep_seconds = 600
        return super().step(action)

channels.START_METHOD = "spawn"  # as on Windows and macOS
worker = channels.Worker()
worker.start(StuckWalk, "pids")
worker.submit(StuckWalk.step, 1)
worker.fetch()
"""


def test_a_spawned_worker_of_an_unguarded_script_ends_when_its_parent_is_killed():
    Path("script.py").write_text(SCRIPT)
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    with subprocess.Popen([sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": paths}) as process:
        while not read_pids():
            assert process.poll() is None
            time.sleep(0.05)
        descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
    assert read_pids()[0] in descendants
    while any(map(is_running, descendants)):  # the test's timeout fails it
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform == "win32", reason="signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_worker_outlasts_a_signal_to_the_process_group(number):
    with use_core_budget(2), closing(make_env(make_config({"log_path": "pids"}, n_envs=1), seed=0)) as env:
        env.reset()
        step_legally(env)
        os.kill(read_pids()[0], number)
        step_legally(env)
    assert len(set(read_pids())) == 1


@pytest.mark.skipif(sys.platform != "linux" or os.process_cpu_count() < 2, reason="needs Linux and two cores")
@pytest.mark.parametrize(("vec_env", "reserved_count"), [("pool", 1), ("subproc", 0)])
def test_cpu_bound_workers_avoid_one_core_during_the_updates_only(vec_env, reserved_count):
    cores, core_counts = os.sched_getaffinity(0), set()
    with use_core_budget(2):
        agent = build(make_config(vec_env=vec_env, overlap=True), seed=0)
    with closing(agent.env):
        pids = set(agent.env.unwrapped.map_instances(lambda _: os.getpid()))
        agent.train = lambda **_: core_counts.update(len(os.sched_getaffinity(pid)) for pid in pids)
        agent.learn(90)
        assert core_counts == {len(cores) - reserved_count}
        assert all(os.sched_getaffinity(pid) == cores for pid in pids)
