"""Reading datasets from each source, and the errors that name a row and a column."""

import json
import re
import tracemalloc

import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

from sb3_lab import UserError, read_dataset

COLUMNS = {"observation": "level,flow", "action": "valve"}
CLEAN = """\
episode,level,flow,valve,reward,terminated
a,1.5,1000.25,0.5,-1.0,0
a,2.5,1001.5,0.25,-2.0,0
a,3.5,1002.5,0.75,-4.0,0
b,4.5,1003.5,1.0,-8.0,0
b,5.5,1004.5,0.0,-16.0,1
"""
LINES = CLEAN.splitlines(keepends=True)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def read_text(tmp_path, content, columns=COLUMNS):
    (path := tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dataset(path, columns)


def assert_clean_values(dataset):
    assert dataset.observations.tolist() == [[1.5, 1000.25], [2.5, 1001.5], [4.5, 1003.5], [5.5, 1004.5]]
    assert dataset.next_observations[:, 0].tolist() == [2.5, 3.5, 5.5, 5.5]
    assert dataset.actions.ravel().tolist() == [0.5, 0.25, 1.0, 0.0]
    assert dataset.rewards.tolist() == [-1, -2, -8, -16]
    assert (dataset.ends.tolist(), dataset.terminated.tolist()) == ([0, 1, 0, 1], [0, 0, 0, 1])
    assert dataset.episode_returns.tolist() == [-7, -24]


EXPORTS = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": SEMICOLONS,
    "thousands separators": re.sub(r";1(\d{3})", r";1.\1", SEMICOLONS),
    "title in cp1252": f"Kessel 3, 20 °C\n\n{CLEAN}".encode("cp1252"),
    "letter case and padding": CLEAN.upper().replace(",", " , "),
    "empty rows": "".join([*LINES[:2], "\n,,,,,\n", *LINES[2:], "\n"]),
    "booleans": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "interleaved episodes": "".join(LINES[index] for index in (0, 1, 4, 2, 5, 3)),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exported_table_gives_the_clean_values(tmp_path, name):
    assert_clean_values(read_text(tmp_path, EXPORTS[name]))


def test_reading_a_csv_file_holds_few_copies_of_its_text(tmp_path):
    content = (LINES[0] + LINES[1].replace("a", "a" * 500) * 10_000).encode()
    read_text(tmp_path, content)  # the imports are not traced
    tracemalloc.start()
    read_text(tmp_path, content)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 4 * len(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.5,1001.5", "2.5,"), "row 3, column 'flow': the cell is empty"),
        ("Title\n\n" + CLEAN.replace("\nb,4.5", "\n\nb,inf"), "row 8, column 'level': the observation is inf"),
        (CLEAN.replace("-8.0", "n/a"), "row 5, column 'reward': 'n/a' is not a number"),
        (CLEAN.replace("0.25,-2", "0,25,-2"), "row 3: it has more fields"),
        (CLEAN.replace("-16.0,1", "-16.0,2"), "row 6, column 'terminated': terminated is 2"),
        (CLEAN.replace("valve", "valves"), "no columns named 'valve'. Did you mean 'valves'"),
        (CLEAN.replace("terminated", "done"), "column 'done' is ambiguous"),
        ("level;flow;valve;reward\n1;1,234;0;1\n2;3;1;1\n", "row 2, column 'flow': '1,234' has a decimal comma or"),
        (SEMICOLONS.replace("2,5;", "2.5;", 1), "row 2, column 'level': '1,5' is not a number"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_row_and_column(tmp_path, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_text(tmp_path, content)


def test_an_action_out_of_bounds_is_rejected_with_its_row_and_column(tmp_path):
    dataset, observation_space = read_text(tmp_path, CLEAN), spaces.Box(-np.inf, np.inf, (2,))
    with pytest.raises(UserError, match=r"row 5, column 'valve': the action is 1\.0"):
        dataset.conform(observation_space, spaces.Box(0.0, 0.9, (1,)))
    with pytest.raises(UserError, match=r"row 2, column 'valve': the action is 0\.5"):
        dataset.conform(observation_space, spaces.Discrete(2))


def test_a_discontinuity_is_an_episode_boundary_only_without_episode_markers(tmp_path):
    content = "obs,action,reward,next_obs,{}\n1,3,1,2,0\n2,4,1,3,0\n7,5,1,8,0\n"
    dataset = read_text(tmp_path, content.format("comment"), None)
    assert dataset.episode_returns.tolist() == [2, 1]
    assert dataset.infer_action_space() == spaces.Discrete(3, start=3)
    with pytest.raises(UserError, match=r"row 4, column 'obs': it differs .* row 3, column 'next_obs'"):
        read_text(tmp_path, content.format("truncated"), None)


def test_parquet_and_npz_give_the_values_of_the_csv(tmp_path):
    frame = pl.read_csv(CLEAN.encode()).rename({"valve": "action"})
    frame.with_columns(observation=pl.concat_list("level", "flow")).write_parquet(tmp_path / "log.parquet")
    arrays = {name: frame[name].to_list() for name in ("episode", "action", "reward", "terminated")}
    np.savez(tmp_path / "log.npz", observations=frame["level", "flow"].to_numpy(), **arrays)
    assert_clean_values(read_dataset(tmp_path / "log.parquet"))
    assert_clean_values(read_dataset(tmp_path / "log.npz"))


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "log.npz", obs=np.array([{}, {}]), action=[0, 1], reward=[0, 1])
    with pytest.raises(UserError, match="allow_pickle=False"):
        read_dataset(tmp_path / "log.npz")


def test_a_minari_dataset_is_read_by_id_and_its_env_spec_is_never_imported(tmp_path, monkeypatch):
    storage_module = pytest.importorskip("minari.dataset.minari_storage")
    from minari.data_collector import EpisodeBuffer

    (path := tmp_path / "plant/log-v0").mkdir(parents=True)
    action_space = spaces.Box(-2.0, 2.0, (1,))
    storage = storage_module.MinariStorage.new(path / "data", spaces.Box(0, 9, (1,)), action_space, data_format="arrow")
    steps = {"actions": np.float32([[1], [-1]]), "rewards": [1.0, 2.0], "truncations": [False, False], "infos": {}}
    storage.update_episodes(
        [EpisodeBuffer(observations=np.float32([[0], [1], [2]]), terminations=[False, True], **steps)]
    )
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = read_dataset("plant/log-v0")
    assert (dataset.next_observations.tolist(), dataset.terminated.tolist()) == ([[1], [2]], [False, True])
    assert (dataset.episode_returns.tolist(), dataset.infer_action_space()) == ([3], action_space)

    metadata = {
        "data_format": "arrow",
        "env_spec": json.dumps({"id": "Plant-v0", "entry_point": "absent_module:Plant"}),
    }
    (path / "data/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="lacks observation_space"):
        read_dataset(path)
