import random
import sys

import pytest

if sys.platform == "win32":
    pytest.skip("Windows has no fork", allow_module_level=True)

from scripts.kill_runs import SETUPS, generate_kills, run_uninterrupted


@pytest.mark.parametrize("setup", SETUPS)
def test_a_run_killed_without_warning_resumes_to_the_unbroken_runs_weights_and_logs(setup, tmp_path):
    reference = run_uninterrupted(setup, tmp_path / "unbroken")
    verdict = next(generate_kills(reference, tmp_path, random.Random(0), save_first=setup != "labyrinth"))
    assert verdict.killed and verdict.equal
