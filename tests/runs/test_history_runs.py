"""``history_length: auto`` in a run: pinning, resuming, and the restart with a recurrent policy."""

from pathlib import Path

import numpy as np
import pytest

import sb3_lab
from sb3_lab.config.saved import read_config
from sb3_lab.studies.comparison.load_runs import read_groups
from tests.runs.commands import SMALL, TOYS, command, latest_run, merge_params, train, weights
from tests.runs.toys import Crash, Mishap

pytestmark = pytest.mark.usefixtures("no_curve")

TASKS = "tests.learners.test_history"
CUE = f"--env {TASKS}:Cue --seed 0 --eval-freq 0"


def test_auto_is_reported_and_pinned_and_resumes_exactly(capsys):
    settings = merge_params(
        SMALL, f"learning_starts:800 n_envs:2 buffer_size:1000 compile:False callback:{TOYS}.Mishap"
    )
    flags = f"{CUE} -n 960 --save-freq 288 -params {settings}"
    unbroken = train(flags)
    assert "Memory: 4 past steps reduce the unexplained variance of the reward" in capsys.readouterr().out
    for step in (600, 900):  # just after a checkpoint, before and after the decision
        Mishap.planned = (step, None)
        with pytest.raises(Crash):
            command(f"train {flags}")
        assert command(f"train --resume {latest_run()} --trust {TASKS} {TOYS} --no-gif --verbose 0") == 0
        np.testing.assert_array_equal(weights(latest_run().path), weights(unbroken.path))
        assert read_config(latest_run().config, None).history_length == 5
    assert len(read_groups(["logs"])) == 1


def test_long_memory_restarts_with_a_recurrent_policy_that_requires_its_state(monkeypatch):
    monkeypatch.setattr("sb3_lab.common.history.selection.MAX_WINDOW_LENGTH", 3)
    monkeypatch.setattr("sb3_lab.ppo.ppo.RecurrentPPO.train", lambda agent: None)
    monkeypatch.setattr("sb3_lab.ppo.ppo.RecurrentPPO.will_compile", lambda agent, steps: False)
    run = train(f"{CUE} -n 4000 -params n_envs:4")
    assert list(Path("logs").glob("*/*")) == [run.path]
    config, agent = read_config(run.config, None), sb3_lab.load(run.path)
    assert (config.algo, config.n_timesteps) == ("ppo-lstm", 4000 - 400)
    agent.predict(1)
    with pytest.raises(sb3_lab.UserError, match="state=None"):
        agent.predict(0)


@pytest.mark.parametrize(("algo", "params"), [("dqn", {}), (None, {"batch_size": 8})])
def test_an_algorithm_that_the_user_chose_or_configured_is_not_replaced(algo, params):
    assert sb3_lab.preset(algo, f"{TASKS}:Cue", params=params).replace_default_algorithm("ppo-lstm", 0) is None
