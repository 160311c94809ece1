import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import psutil
import pytest
import sqlalchemy
from optuna.trial import TrialState

from tests.tuning.processes import POSTGRES, needs_postgres, start_command, wait_for_status, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses a fork server and POSIX signals")
GATED = "--env", "GatedLake-v0", "--gym-packages", "tests.tuning.gated_env", "--eval-episodes", 2
QUICK = "--finalists", 0, "--grace", 3


@pytest.fixture
def command(lab):
    """Starts the real command. With `gate_step`, each worker halts at that step and leaves its pid in `lab.gate`."""
    started = []
    lab.gate = lab.logs / "gate"
    lab.gate.mkdir()

    def start(*flags, gate_step=None):
        gate = {"GATE": str(lab.gate), "GATE_STEP": str(gate_step)} if gate_step else {}
        words = [sys.executable, "-m", "sb3_lab.tune", *lab.flags, *map(str, (*GATED, *QUICK, *flags))]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        root = Path(__file__).parents[2]
        started.append(subprocess.Popen(words, cwd=root, env=os.environ | gate, start_new_session=True, **output))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_eight_commands_started_together_with_one_seed_all_finish_with_distinct_trials(lab, toy):
    toy.score = lambda config: time.sleep(0.1) or 0
    processes = [start_command(lab, toy, "--n-trials", 16, "--finalists", 0) for _ in range(8)]
    assert [wait_for_status(process) for process in processes] == [0] * 8
    trials = lab.trials()
    assert [trial.state for trial in trials] == [TrialState.COMPLETE] * 16
    assert len({str(trial.params) for trial in trials}) == len({trial.user_attrs["seed"] for trial in trials}) == 16


def test_after_kill_9_a_rerun_retries_the_dead_trial_and_completes_the_total(lab, toy):
    toy.score = lambda config: os.kill(os.getpid(), signal.SIGKILL) if len(toy.runs) == 2 else 0
    assert wait_for_status(start_command(lab, toy, "--n-trials", 3, *QUICK)) == -signal.SIGKILL
    toy.score = lambda config: 0
    assert lab("--n-trials", 3, *QUICK).status == 0
    _, dead, *later = lab.trials()
    assert (dead.state, [trial.state for trial in later]) == (TrialState.FAIL, [TrialState.COMPLETE] * 2)
    assert (dead.params, dead.user_attrs) in [(trial.params, trial.user_attrs) for trial in later]
    assert lab.table()[1]["failure"] == "its worker died"


def test_workers_outlive_their_trials_and_ctrl_c_leaves_none_behind(lab, command):
    process = command(
        "--workers", 2, "--n-trials", 50, "--grace", 60, gate_step=900
    )  # within each worker's second trial
    wait_until(lambda: len(list(lab.gate.iterdir())) == 2 or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output, _ = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in output) == (130, False)
    assert (
        sorted((row["state"], row["failure"]) for row in lab.table())
        == [("complete", "")] * 2 + [("fail", "interrupted")] * 2
    )
    assert "GatedLake-v0:" in (lab.folder / "best.yml").read_text()
    wait_until(lambda: not any(map(is_alive, family)))


@needs_postgres
def test_two_commands_share_a_postgres_study_and_it_survives_a_kill(lab, command):
    name, url = secrets.token_hex(8), sqlalchemy.make_url(POSTGRES)
    shared = "--storage", POSTGRES, "--study-name", name, "--n-trials", 6
    victim = command(*shared, gate_step=100)
    wait_until(lambda: any(lab.gate.iterdir()) or victim.poll() is not None)
    survivor = command(*shared)
    address = url.set(drivername="postgresql+psycopg").render_as_string(hide_password=False)
    study = optuna.load_study(study_name=name, storage=address)
    wait_until(lambda: study.get_trials(states=[TrialState.COMPLETE]) or survivor.poll() is not None)
    assert study.trials[0].state == TrialState.RUNNING
    victim.kill()
    output = survivor.communicate(timeout=120)[0] + victim.communicate()[0]
    assert survivor.returncode == 0, output
    dead, *others = study.trials
    assert dead.state == TrialState.FAIL
    assert [trial.state in (TrialState.COMPLETE, TrialState.PRUNED) for trial in others] == [True] * 6
    assert sum(trial.user_attrs == dead.user_attrs for trial in others) == 1
    written = [path.read_bytes() for path in lab.logs.rglob("*") if path.is_file()]
    assert not url.password or all(url.password.encode() not in text for text in [output.encode(), *written])
    optuna.delete_study(study_name=name, storage=address)


@needs_postgres
def test_a_wrong_password_is_refused_without_being_repeated(lab):
    url = sqlalchemy.make_url(POSTGRES).set(password="s3cret{0}")
    result = lab("--storage", url.render_as_string(hide_password=False))
    assert (result.status, "authentication failed" in result.err, "s3cret" in result.out + result.err) == (
        2,
        True,
        False,
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--storage postgresql://me:s3cret@/db?host={folder}",
        "--storage=postgres://me@/db?host={folder}&password=s3cret",
        "--storage postgresql://me:a@s3cret@/db?host={folder}",
        "--storage postgresql://me:s3cret",
        "--storage postgresql:/me:s3cret@/db",
        "--storage nonsense://me:s3cret@/db",
        "--storag=postgresql://me:s3cret@/db",
        "postgresql://me:s3cret@/db",
    ],
)
def test_a_password_reaches_no_message_and_no_file(lab, flags):
    """The only address that is ever tried is a socket in the test's own empty folder."""
    result = lab(*flags.format(folder=lab.logs).split())
    assert (result.status, list(lab.logs.iterdir())) == (2, [])
    assert "s3cret" not in result.out + result.err
