"""Whatever delays a study, it finishes."""

import contextlib
import itertools
import os
import random
import secrets
import signal
import sqlite3
import sys
import threading
import time

import optuna
import pytest
import sqlalchemy
from optuna.storages import RDBStorage
from optuna.trial import TrialState

from sb3_lab.studies.tuning import storage
from tests.tuning.processes import POSTGRES, needs_postgres, start_command, wait_for_status, wait_until

QUICK = "--finalists", 0, "--grace", 3
LONGER_THAN_THE_GRACE = 4.5


def states(lab):
    return [row["state"] for row in lab.table()]


def busy():
    return sqlalchemy.exc.OperationalError("", (), sqlite3.OperationalError("database is locked"))


def test_trials_killed_before_their_first_heartbeat_are_run_again(lab, toy):
    lab("--n-trials", 1, *QUICK)
    lab.study().ask()
    lab.study().ask().set_user_attr("seed", 123)
    assert lab("--n-trials", 3, *QUICK).status == 0
    assert states(lab) == ["complete", "fail", "fail", "complete", "complete"]
    assert 123 in [run.seed for run in toy.runs]


@pytest.mark.parametrize("eval_freq", [200, 600], ids=["found out on the way", "found out at the end"])
def test_a_worker_that_was_given_up_for_dead_goes_on_however_often_that_happens(lab, toy, eval_freq):
    def score(config):
        if len(toy.runs) <= 12:
            lab.study().tell(len(toy.runs) - 1, state=TrialState.FAIL)
        return 0

    toy.score = score
    assert lab("--n-trials", 1, "--eval-freq", eval_freq, *QUICK).status == 0
    assert states(lab) == ["fail"] * 12 + ["complete"]
    assert [len(list(same)) for _, same in itertools.groupby(toy.runs)] == [3, 3, 3, 3, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="uses a fork server and POSIX signals")
def test_a_machine_that_sleeps_past_the_grace_loses_no_trial(lab, toy):
    def score(config, logs=lab.logs):
        (logs / f"began-{os.getpid()}").touch()
        wait_until((logs / "woken").exists)
        time.sleep(1.5)
        return 0

    toy.score = score
    commands = [start_command(lab, toy, "--n-trials", 2, *QUICK) for _ in range(2)]
    wait_until(lambda: len(list(lab.logs.glob("began-*"))) == 2)
    for number, pause in [(signal.SIGSTOP, LONGER_THAN_THE_GRACE), (signal.SIGCONT, 0)]:
        for command in commands:
            os.kill(command.pid, number)
        time.sleep(pause)
    (lab.logs / "woken").touch()
    assert ([wait_for_status(command) for command in commands], states(lab)) == ([0, 0], ["complete"] * 2)


def test_heartbeats_go_on_after_one_fails(lab, toy, monkeypatch):
    record, failures = RDBStorage.record_heartbeat, [busy()]

    def record_heartbeat(self, trial_id):
        if failures:
            raise failures.pop()
        record(self, trial_id)

    monkeypatch.setattr(RDBStorage, "record_heartbeat", record_heartbeat)
    toy.score = lambda config: time.sleep(LONGER_THAN_THE_GRACE + 1) or 0
    assert (lab("--n-trials", 1, *QUICK).status, states(lab), failures) == (0, ["complete"], [])


def test_any_call_to_the_database_may_fail(lab, toy, monkeypatch):
    lab("--n-trials", 1, *QUICK)
    commits = itertools.count()

    def fail_some(connection):
        if next(commits) % 7 == 6:
            raise busy()

    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    sqlalchemy.event.listen(sqlalchemy.Engine, "commit", fail_some)
    try:
        result = lab("--n-trials", 3, "--finalists", 1, "--selection-seeds", 1, "--report-seeds", 2)
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "commit", fail_some)
    assert (result.status, states(lab), next(commits) > 70) == (0, ["complete"] * 3, True)


def test_a_damaged_database_is_not_waited_for(lab):
    lab.folder.mkdir(parents=True)
    (lab.folder / "study.db").write_text("something else" * 100)
    result = lab("--n-trials", 1)
    assert (result.status, "not a database" in result.err) == (2, True)


@contextlib.contextmanager
def own_database():
    """Yields its URL, and a function that cuts it off for a while as a restart of the server does."""
    name, url = f"test_{secrets.token_hex(8)}", sqlalchemy.make_url(POSTGRES).set(drivername="postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)

    def execute(statement):
        with engine.connect() as connection:
            connection.exec_driver_sql(statement)

    def cut_off(seconds):
        execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'")
        threading.Timer(seconds, execute, [f"ALTER DATABASE {name} ALLOW_CONNECTIONS true"]).start()

    execute(f"CREATE DATABASE {name}")
    try:
        yield url.set(database=name).render_as_string(hide_password=False), cut_off
    finally:
        execute(f"DROP DATABASE {name} WITH (FORCE)")


@needs_postgres
def test_a_restart_of_postgres_only_delays_a_study(lab, toy):
    with own_database() as (url, cut_off):
        outages = {2: LONGER_THAN_THE_GRACE, 4: 0.5}  # in a trial, and in the confirmation
        toy.score = lambda config: (len(toy.runs) in outages and cut_off(outages[len(toy.runs)])) or 0
        result = lab("--storage", url, "--n-trials", 3, "--grace", 3, "--finalists", 1, "--selection-seeds", 1)
        assert len(optuna.load_study(study_name="study", storage=url).trials) == 3
    assert (result.status, states(lab), len(toy.runs)) == (0, ["complete"] * 3, 3 + 2 + 5)
    assert "Waiting for postgresql" in result.err and sqlalchemy.make_url(url).password not in result.err


@needs_postgres
def test_a_connection_to_postgres_may_break_at_any_statement(lab, toy, monkeypatch):
    chance, broken = random.Random(0), []

    def break_some(connection, cursor, statement, *_):
        if toy.runs and chance.random() < 0.04:
            broken.append(statement)
            cursor.connection.close()

    monkeypatch.setattr(storage, "RETRY_SECONDS", 0)
    with own_database() as (url, _):
        sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", break_some)
        try:
            result = lab("--storage", url, "--n-trials", 4, *QUICK)
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "before_cursor_execute", break_some)
    assert (result.status, states(lab), len(broken) > 10) == (0, ["complete"] * 4, True)
