import os
import pickle

import pytest

import sb3_lab
from sb3_lab.common.utils import cores
from sb3_lab.config.saved import format_config
from sb3_lab.studies.workers import WorkerPool

V1 = "3:cpuset:/other\n1:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "variables", "expected"),
    [
        ("0::/job/task\n", {"job/task/cpu.max": "max 100000"}, {}, 16),
        ("0::/job/task\n", {"job/task/cpu.max": "800000 100000", "job/cpu.max": "250000 100000"}, {}, 3),
        ("0::/outside/the/container\n", {"cpu.max": "50000 100000"}, {}, 1),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, {}, 16),
        (V1, {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, {}, 4),
        ("0::/\n", {}, {"SLURM_CPUS_PER_TASK": "6", "SLURM_CPUS_ON_NODE": "12"}, 6),
    ],
)
def test_core_count_is_the_lowest_limit(tmp_path, monkeypatch, membership, files, variables, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cores.get_available_core_count() == expected


def test_workers_survives_changes_but_is_not_stored():
    default = sb3_lab.preset("dqn", "CartPole-v1").changed(seed=1).pinned()
    config = pickle.loads(pickle.dumps(default.changed(workers=3).changed(seed=1)))
    assert config.core_budget == 3
    assert format_config(config) == format_config(default)
    assert "workers" not in config.get_learner_arguments()


def test_an_algorithm_keeps_its_own_workers_keyword():
    class ParallelDQN(sb3_lab.DQN):
        def __init__(self, *args, workers="many", **kwargs):
            super().__init__(*args, **kwargs)

    config = sb3_lab.preset(ParallelDQN, "CartPole-v1").changed(workers="few")
    assert config.get_learner_arguments()["workers"] == config.as_dict()["workers"] == "few"
    assert config.core_budget is None


def test_a_run_has_the_budget_of_its_workers_setting():
    budgets = set()
    config = sb3_lab.preset("random", "CartPole-v1").changed(n_timesteps=5, eval_freq=0)
    sb3_lab.train_run(config, workers=7, callback=lambda *_: budgets.add(cores.get_core_budget()) or True)
    assert budgets == {7}
    assert cores.get_core_budget() == cores.get_available_core_count()


def test_pool_divides_the_budget():
    with cores.use_core_budget(7), WorkerPool(2) as pool:
        assert pool.run([cores.get_core_budget]) == [3]
