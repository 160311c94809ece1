import contextlib
import errno
import io
import json
import os
import pickle
import signal
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sb3_lab.storage import tensors
from sb3_lab.storage.archive import (
    ARRAYS,
    MANIFEST,
    VERSION,
    UnreadableFileError,
    UnstorableError,
    read_archive,
    write_archive,
)
from sb3_lab.storage.atomic import atomic_path, remove_unfinished
from tests.storage.agents import assert_same

ARRAY = arrays(st.sampled_from(["?", "u1", "i2", "u8", "f2", "f8"]), array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.none() | st.booleans() | st.integers(-(2**130), 2**130) | st.floats() | st.text(max_size=4) | ARRAY
KEYS = st.sampled_from(["$", "@", "a", "a/0", "", "__metadata__"]) | st.integers(0, 2)
TREES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner))


def archived(tree):
    file = io.BytesIO()
    write_archive(file, "test", tree)
    return file


def handmade(tree="null", version=1, content=None, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr(MANIFEST, f'{{"kind": "test", "version": {version}, "tree": {tree}}}')
        archive.writestr(ARRAYS, content or safetensors.numpy.save({"x": np.arange(3), "y": np.ones(2, "f4")}))
    return file


@given(TREES)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_any_tree_comes_back_equal(tree):
    assert_same(read_archive(archived(tree), "test"), tree)


@given(st.lists(TREES, min_size=1, max_size=4))
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
def test_a_long_list_of_any_items_comes_back_equal(items):
    tree = [*items, np.float32(1), [1, "a"], {}, ()] * 64
    assert_same(read_archive(archived(tree), "test"), tree)


def test_long_lists_take_no_room_in_the_manifest():
    infos = [
        {"cost": step / 7, "phase": "easy", **({"last": np.zeros(2)} if step % 3 else {})} for step in range(30_000)
    ]
    file = archived({"infos": infos, "rewards": [0.1] * 30_000, "seen": [np.ones(4)] * 30_000})
    assert zipfile.ZipFile(file).getinfo(MANIFEST).file_size < 2000
    assert_same(read_archive(file, "test")["infos"][-300:], infos[-300:])


def nested(depth):
    return [nested(depth - 1)] if depth else 0


UNREADABLE = {
    "text": lambda: "x" * 2**24,
    "names of arrays": lambda: {"x" * 2**19: {str(number): np.zeros(1) for number in range(33)}},
    "nesting": lambda: nested(60),
    "size": lambda: np.broadcast_to(np.zeros(1), 2**44),
    "code": lambda: [print],
    "complex tensor": lambda: torch.zeros(1, dtype=torch.complex64),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_what_could_not_be_read_never_replaces_a_good_file(name, tmp_path):
    write_archive(tmp_path / "file", "test", "good")
    with pytest.raises(UnstorableError):
        write_archive(tmp_path / "file", "test", UNREADABLE[name]())
    assert read_archive(tmp_path / "file", "test") == "good"


@pytest.mark.parametrize("depth", range(40, 52))
def test_the_writer_accepts_no_nesting_that_the_reader_refuses(depth):
    tree = [{1: (np.zeros(1), float("inf"))}, [0.5]] * 128
    for _ in range(depth - 6):
        tree = [tree]
    with contextlib.suppress(UnstorableError):
        assert_same(read_archive(archived(tree), "test"), tree)


def test_mapped_arrays_take_no_memory_and_are_still_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "MAPPED_BYTES", 2**20)
    path, tree = tmp_path / "file.zip", [np.ones(3, bool), np.arange(2**21).reshape(2, -1), np.ones(5)]
    write_archive(path, "test", tree)
    tracemalloc.start()
    read = read_archive(path, "test", mapped=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(read, tree)
    assert peak < tree[1].nbytes / 4
    (tmp_path / "bad.zip").write_bytes(flipped(path.read_bytes(), 2**22).getvalue())
    with pytest.raises(UnreadableFileError, match="damaged"):
        read_archive(tmp_path / "bad.zip", "test", mapped=True)


def test_tensors_scalars_and_strided_views_come_back_equal():
    grid = np.arange(2**21, dtype=np.int32).reshape(1, 2**10, -1)
    tree = [torch.rand(2, 3).T, torch.rand(3).bfloat16(), np.float32("inf"), np.uint64(2**63), grid[..., ::2], grid.T]
    assert_same(read_archive(archived(tree), "test"), tree)


def test_the_safetensors_library_reads_our_arrays_and_we_read_its():
    with zipfile.ZipFile(archived({"weights": np.eye(2), "flags": np.ones(3, bool)})) as archive:
        theirs = safetensors.numpy.load(archive.read(ARRAYS))
        assert json.loads(archive.read(MANIFEST))["version"] == VERSION
    assert_same([theirs["/weights"], theirs["/flags"]], [np.eye(2), np.ones(3, bool)])
    assert_same(read_archive(handmade('{"$": ["array", "y"]}'), "test"), np.ones(2, "f4"))


def test_a_large_array_is_written_and_read_without_a_second_copy(tmp_path):
    large = np.zeros((2**10, 2**15), np.uint8)
    tracemalloc.start()
    write_archive(tmp_path / "large", "test", large)
    writing = tracemalloc.get_traced_memory()[1]
    read_archive(tmp_path / "large", "test")
    reading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert writing < 0.1 * large.nbytes and reading < 1.2 * large.nbytes


def test_paths_follow_the_conventions_of_stable_baselines(tmp_path):
    (tmp_path / "agent").mkdir()
    for name in ("agent", "new/folder/agent", "agent.v2"):
        write_archive(str(tmp_path / name), "test", name)
        assert read_archive(tmp_path / name, "test") == name
    assert {path.name for path in tmp_path.iterdir()} == {"agent", "agent.zip", "agent.v2", "new"}
    with pytest.raises(FileNotFoundError, match="no file"):
        read_archive(tmp_path / "absent", "test")


def test_a_full_disk_leaves_the_last_good_file_and_no_draft(tmp_path):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    write_archive(tmp_path / "state", "test", "good")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            write_archive(tmp_path / "state", "test", np.zeros(2**20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert failure.value.errno == errno.EFBIG
    assert read_archive(tmp_path / "state", "test") == "good"
    assert os.listdir(tmp_path) == ["state.zip"]  # noqa: PTH208


def test_the_drafts_of_killed_writers_are_removed_and_nothing_else(tmp_path):
    with atomic_path(tmp_path / "kept.txt") as draft:
        draft.write_text("whole")
    draft.write_text("half")
    remove_unfinished(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["kept.txt"]


def flipped(content, position):
    return io.BytesIO(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])


GOOD = archived(np.arange(1000)).getvalue()
LYING_HEADER = b'{"x":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}'
BAD_FILES = {
    "empty": (lambda: io.BytesIO(), "truncated"),
    "cut": (lambda: io.BytesIO(GOOD[:-100]), "truncated"),
    "one bit": (lambda: flipped(GOOD, 4000), "damaged"),
    "text": (lambda: io.BytesIO(b"<html>"), "not a zip"),
    "pickle": (lambda: io.BytesIO(pickle.dumps([])), "is a pickle"),
    "newer": (lambda: handmade(version=VERSION + 1), "newer.*Upgrade"),
    "nested": (lambda: handmade("[" * 100 + "]" * 100), "nested more than"),
    "nested beyond the parser": (lambda: handmade("[" * 10**6), "nested more than"),
    "zip bomb": (lambda: handmade(content=bytes(40 * 2**20), compression=zipfile.ZIP_DEFLATED), "too large"),
    "long manifest": (lambda: handmade(" " * 2**25 + "0"), "too large"),
    "lying header": (lambda: handmade(content=len(LYING_HEADER).to_bytes(8, "little") + LYING_HEADER), "stated size"),
    "one array used twice": (lambda: handmade('[{"$": ["array", "x"]}, {"$": ["array", "x"]}]'), "damaged"),
    "object scalar": (lambda: handmade('{"$": ["scalar", ["O", 1]]}'), "damaged"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_as_what_it_is(name):
    make, message = BAD_FILES[name]
    with pytest.raises(UnreadableFileError, match=message):
        read_archive(make(), "test")


def test_a_file_of_another_kind_is_named():
    with pytest.raises(UnreadableFileError, match="holds a 'test', where a 'model' is needed"):
        read_archive(archived(None), "model")


def test_no_flipped_bit_gives_other_contents():
    tree = {"weights": np.arange(4.0), "gamma": 0.99}
    content = archived(tree).getvalue()
    for position in range(len(content)):
        try:
            assert_same(read_archive(flipped(content, position), "test"), tree)
        except UnreadableFileError as error:
            assert "\n" not in str(error)


def test_no_flipped_bit_gives_other_contents_when_mapped(tmp_path):
    tree = {"large": np.arange(tensors.MAPPED_BYTES // 8), "small": np.ones(3, np.float32)}
    content = archived(tree).getvalue()
    for position in [*range(0, 500, 3), *range(len(content) - 220, len(content), 3)]:
        (path := tmp_path / f"{position}.zip").write_bytes(flipped(content, position).getvalue())
        with contextlib.suppress(UnreadableFileError):
            assert_same(read_archive(path, "test", mapped=True), tree)
