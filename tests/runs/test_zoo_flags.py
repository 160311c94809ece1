"""RL Zoo's flags. The tracker is the real client, offline or pointed at a closed port of this machine."""

import json
import os
import re
import socket
import sys
import uuid

import numpy as np
import pytest

import sb3_lab
from sb3_lab.runs.evaluation import scoring
from sb3_lab.runs.training import log_writers
from tests.runs.commands import CARTPOLE, CORRIDOR, SMALL, TOYS, command, read_monitor_rows, train, weights

pytestmark = pytest.mark.usefixtures("no_curve")

SHORT = f"{CARTPOLE} -n 96 --eval-freq 0 --seed 0"


def test_log_interval_counts_episodes(capsys):
    train(f"{CORRIDOR} -params {SMALL} n_envs:1 -n 104 --eval-freq 0 --log-interval 3")
    assert re.findall(r"total_timesteps +\| (\d+)", capsys.readouterr().out) == ["30", "60", "90", "104"]


def test_the_bar_is_shown_on_request_where_there_is_no_terminal(capsys):
    train(SHORT)
    assert "steps" not in capsys.readouterr().err
    train(f"{SHORT} -P")
    assert "/96.0 steps" in capsys.readouterr().err


def test_n_eval_envs_is_how_many_play_at_once(monkeypatch):
    counts, play_episodes = [], scoring.play_episodes

    def count_envs(agent, venv, *arguments, **kwargs):
        counts.append(venv.num_envs)
        return play_episodes(agent, venv, *arguments, **kwargs)

    monkeypatch.setattr(scoring, "play_episodes", count_envs)
    train(f"{SHORT} --eval-freq 96 --eval-episodes 6 --n-eval-envs 3")
    assert set(counts) == {3}


def test_a_uuid_follows_the_number_and_numbers_go_on():
    first, second = train(f"{SHORT} --uuid"), train(SHORT)
    assert uuid.UUID(first.path.name.removeprefix("CartPole-v1_1_")).version == 4
    assert second.path.name == "CartPole-v1_2"


def test_a_saved_replay_buffer_loads_and_extends_the_run(capsys):
    run = train(f"{SHORT} --save-replay-buffer")
    assert command(f"train --resume {run} -n 192") == 0
    assert "Refilling" not in capsys.readouterr().out
    agent = sb3_lab.load(run)
    agent.load_replay_buffer(run.path / "replay_buffer.pkl")  # RL Zoo's name
    assert agent.replay_buffer.size() * agent.n_envs == 192


@pytest.mark.parametrize("env", ["CartPole-v1", "FlappyBird-v0"])
def test_the_largest_seed_trains_evaluates_and_extends(env):
    run = train(f"{SHORT} --env {env} --eval-freq 96 --seed {2**32 - 1}")
    assert command(f"train --resume {run} -n 128 --no-gif") == 0
    assert command(f"evaluate {run} --episodes 2 --seed {2**32 - 1}") == 0
    assert sb3_lab.load(run).seed == 2**32 - 1


@pytest.mark.parametrize("flags", [SHORT, "--algo tabular --env FrozenLake-v1 -n 96 --eval-freq 0"])
def test_no_exploration_fraction_means_the_final_epsilon_throughout(flags):
    flags = f"{flags} -params exploration_fraction:0.0 exploration_final_eps:0.25"
    assert sb3_lab.load(train(flags)).exploration_rate == 0.25


def test_a_listed_monitor_needs_trust_only_when_it_writes_a_file():
    monitor = "stable_baselines3.common.monitor.Monitor"
    assert command(f"evaluate {train(f'{SHORT} -params env_wrapper:{monitor}')} --episodes 1") == 0
    assert command(f"evaluate {train(f'{SHORT} -params env_wrapper:[{{{monitor}:{{filename:log}}}}]')}") == 2


def test_evaluating_needs_no_trust_in_the_buffers_class():
    assert (
        command(f"evaluate {train(f'{SHORT} -params replay_buffer_class:{TOYS}.OwnBuffer n_steps:1')} --episodes 1")
        == 0
    )


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """The client, with no account or settings of the user's, no telemetry, and a server that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # held, and never listened on
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        settings = {"BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "API_KEY": "0" * 40, "MODE": "offline"}
        settings |= {"ERROR_REPORTING": "false", "X_DISABLE_STATS": "true", "X_DISABLE_META": "true"}
        settings |= {"X_DISABLE_MACHINE_INFO": "true"}
        settings |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "client"))
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        import wandb

        yield wandb
        wandb.teardown()


def tracked(run):
    """The run and the rows in each file that the client keeps for uploading, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    sessions = []
    for path in sorted(run.path.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        records = [Record.FromString(data) for data in read_leveldb_records(path.read_bytes())]
        rows = [
            {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        sessions.append((next(record.run for record in records if record.HasField("run")), rows))
    return sessions


def read_leveldb_records(content, at=7, block=2**15):
    """After a header come pieces, each with a checksum, a length and whether it ends a record."""
    record = b""
    while at + 7 <= len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def test_a_resumed_run_continues_its_tracked_run(wandb):
    where = "--wandb-project-name poles --wandb-entity team --wandb-group first -tags quick small"
    run = train(f"{SHORT} --eval-freq 48 --keep-checkpoint --track {where}")
    assert command(f"train --resume {run} -n 192") == 0
    sessions = tracked(run)
    for each, _ in sessions:
        assert (each.project, each.entity, each.run_group, each.tags) == ("poles", "team", "first", ["quick", "small"])
        assert each.run_id == json.loads(run.record.read_text())["id"]
    scores = {
        row["global_step"]: row["eval/mean_reward"] for _, rows in sessions for row in rows if "eval/mean_reward" in row
    }
    with np.load(run.evaluations) as arrays:
        assert scores == dict(zip([48, 96, 144, 192], arrays["results"].mean(axis=1), strict=True))


def test_a_tracker_that_is_down_leaves_training_as_it_is_and_the_rows_on_the_disk(wandb, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setattr(log_writers, "TIMEOUT_SECONDS", 1.0)
    run, untracked = train(f"{SHORT} --track"), train(SHORT)
    assert "Tracking offline instead" in capsys.readouterr().err
    assert np.array_equal(weights(run), weights(untracked)) and read_monitor_rows(run) == read_monitor_rows(untracked)
    assert tracked(run)[-1][1][-1]["global_step"] == 96


def test_tracking_without_the_client_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert command(f"train {SHORT} --track") == 2
    assert "sb3-lab[wandb]" in capsys.readouterr().err
