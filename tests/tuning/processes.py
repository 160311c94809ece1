import multiprocessing
import os
import pickle
import time

import cloudpickle
import pytest

from sb3_lab import tune
from sb3_lab.common.utils.processes import prepare_spawn
from tests.tuning.conftest import replace_training

POSTGRES = os.environ.get("SB3_LAB_TEST_POSTGRES")
needs_postgres = pytest.mark.skipif(
    not POSTGRES, reason="needs a PostgreSQL server: set SB3_LAB_TEST_POSTGRES, as `. .ci/postgres` does"
)


def start_command(lab, toy, *flags):
    """`tune` in another process, with a copy of `toy`. A fork of this one would inherit other tests' native state."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sb3_lab.runs.training.training", "sb3_lab.studies.tuning.plots"])
    process = context.Process(target=run_command, args=([*lab.flags, *map(str, flags)], cloudpickle.dumps(toy)))
    with prepare_spawn():
        process.start()
    return process


def run_command(flags, pickled_toy):
    replace_training(pickle.loads(pickled_toy), pytest.MonkeyPatch())
    os._exit(tune.main(flags))


def wait_for_status(process):
    process.join(120)
    process.kill()
    return process.exitcode


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("gave up waiting")
