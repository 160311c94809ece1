from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sb3_lab.errors import UserError
from sb3_lab.runs.directory.run_directory import RunDirectory


def test_runs_started_together_each_claim_their_own_folder():
    with ThreadPoolExecutor(8) as pool:
        claimed = list(pool.map(lambda _: RunDirectory.claim("logs", "dqn", "CartPole-v1").path.name, range(40)))
    assert sorted(claimed) == sorted(f"CartPole-v1_{number}" for number in range(1, 41))


def test_a_new_run_is_numbered_above_all_others_even_after_some_were_deleted():
    Path("logs/dqn/CartPole-v1_7").mkdir(parents=True)
    assert RunDirectory.claim("logs", "dqn", "CartPole-v1").path.name == "CartPole-v1_8"


@pytest.mark.parametrize(
    ("env_id", "name"),
    [("ALE/Pong-v5", "ALE-Pong-v5_1"), ("sb3_lab/Reacher-v0", "Reacher-v0_1"), ("mine:../Up-v0", "..-Up-v0_1")],
)
def test_an_environment_id_is_one_part_of_the_path(env_id, name):
    assert RunDirectory.claim("logs", "dqn", env_id).path == Path("logs/dqn", name)


def test_the_parent_of_runs_points_to_the_latest_of_them():
    RunDirectory.claim("logs", "dqn", "CartPole-v1").config.touch()
    with pytest.raises(UserError, match=r"latest run in it is logs[/\\]dqn[/\\]CartPole-v1_1"):
        RunDirectory.existing("logs")
