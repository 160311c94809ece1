import functools
import gc
import operator
import os
import threading
import time
from pathlib import Path

import pytest

from sb3_lab.errors import UserError
from sb3_lab.studies import workers
from sb3_lab.studies.workers import WorkerPool


def test_a_dead_workers_job_is_run_again_and_a_bug_comes_back_with_its_traceback(tmp_path):
    with WorkerPool(2) as pool:
        pool.run([os.getpid])
        for worker in pool.processes.values():
            worker.process.kill()
        pool.run([functools.partial(Path.touch, tmp_path / "done")])
        assert (tmp_path / "done").exists()
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ZeroDivisionError"):
            pool.run([functools.partial(operator.truediv, 1, 0)])


def test_workers_that_keep_dying_are_given_up_on(monkeypatch):
    monkeypatch.setattr(workers, "RESTARTS_PER_WORKER", 0)
    with WorkerPool(2) as pool, pytest.raises(UserError, match="exit code 7"):
        pool.run([functools.partial(os._exit, 7)])


def test_a_job_that_cannot_travel_is_refused_with_the_cure():
    lock = threading.Lock()
    with WorkerPool(2) as pool, pytest.raises(UserError, match=r"_thread\.lock.*one worker"):
        pool.run([lambda: lock])


def test_stopping_interrupts_a_job_with_no_signal_from_outside(tmp_path, monkeypatch):
    def work():
        try:
            (tmp_path / "began").touch()
            while True:
                time.sleep(0.01)
        except KeyboardInterrupt:
            (tmp_path / "saved").touch()

    def fail():
        while not (tmp_path / "began").exists():
            time.sleep(0.01)
        raise UserError("Stop.")

    monkeypatch.setattr("multiprocessing.process.BaseProcess.terminate", None)
    with pytest.raises(UserError, match="Stop"), WorkerPool(2) as pool:
        pool.run([work, fail])
    assert (tmp_path / "saved").exists()


def test_a_worker_that_is_stopped_while_it_frees_a_run_prints_nothing(tmp_path, capfd):
    def leave_garbage():
        class SlowToFree:
            def __del__(self):
                (tmp_path / "freeing").touch()
                for _ in range(300):
                    time.sleep(0.01)

        gc.disable()
        garbage = SlowToFree()
        garbage.itself = garbage

    with WorkerPool(1, fresh=True) as workers:
        workers.run([leave_garbage])
        while not (tmp_path / "freeing").exists():
            time.sleep(0.01)
    assert capfd.readouterr().err == ""
