import functools
import importlib
import os
import sys
import textwrap
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.runs.fingerprint import data_files
from sb3_lab.runs.fingerprint.objects import ObjectDigest
from sb3_lab.runs.fingerprint.user_code import UserCode

PROJECT = {
    "lab/__init__.py": "",
    "lab/task.py": """
        import importlib
        import gymnasium as gym
        from gymnasium.envs.toy_text import FrozenLakeEnv
        from . import rewards
        import lab_constants

        class Task(FrozenLakeEnv):
            def never_called(self):
                from lab.deep.late import VALUE
                importlib.import_module("lab_plugin")

        gym.register("LabTask-v0", Task)
        """,
    "lab/rewards.py": "from .deep import maths",
    "lab/deep/maths.py": "",
    "lab/deep/late.py": "",
    "lab/unused.py": "",
    "lab_constants.py": "",
    "lab_plugin.py": "",
    "lab_wrappers.py": "import gymnasium\nclass Same(gymnasium.Wrapper): pass",
    "lab_networks.py": """
        import os, sys, torch
        sys.path.append(os.path.join(os.path.dirname(__file__), "elsewhere"))
        import lab_hidden
        class Act(torch.nn.ReLU): pass
        """,
    "elsewhere/lab_hidden.py": "",
}
CELL = """
import dataclasses, enum, functools, threading
import gymnasium as gym, numpy as np, torch
SCALE, TABLE, WEIGHTS, NAMES, LOCK = 2, np.arange(3), torch.ones(2), {"a", "b"}, threading.Lock()
SETTINGS, RNG, unrelated = {"wind": 3}, np.random.default_rng(), 100
class Move(enum.Enum):
    LEFT = 4
@dataclasses.dataclass
class Body:
    mass: float = 5.0
BODY = Body(6.0)
@functools.cache
def bonus(x, power=7):
    return bonus(x - 1) if x else SCALE
def scaled(by):
    return lambda x: x * by
shaping = scaled(8)
class Base(gym.Env):
    action_space = gym.spaces.Discrete(9)
    @property
    def limit(self):
        return 10
class Task(Base):
    @torch.no_grad()
    def step(self, action):
        self.unrelated = LOCK, RNG, Move, BODY, NAMES, WEIGHTS, [SETTINGS[key] for key in "ab"]
        return super().step(shaping(bonus(action)) + TABLE[0] + 11)
"""


def digest_of(cell):
    names = {"__name__": "__main__"}
    exec(cell, names)
    return ObjectDigest(names["Task"]).text


@pytest.mark.parametrize(
    "edit",
    [
        *("= 2,>= 1,", "arange(3)>arange(4)", "ones(2)>zeros(2)", '"a", "b">"a", "c"', '"wind": 3>"wind": 0'),
        *("LEFT = 4>LEFT = 0", "5.0>0.5", "6.0>0.6", "power=7>power=0", "scaled(8)>scaled(0)", "x * by>x + by"),
        *("Discrete(9)>Discrete(2)", "return 10>return 0", "+ 11>+ 12", "super().step>super().reset"),
    ],
)
def test_an_edit_to_anything_that_a_class_in_a_cell_uses_is_noticed(edit):
    assert digest_of(CELL.replace(*edit.split(">"))) != digest_of(CELL)


def test_running_a_cell_again_or_editing_around_it_changes_nothing():
    edited = "\n\n# A comment\n" + CELL.replace("100", "200").replace('{"a", "b"}', '{"b", "a"}')
    assert digest_of(edited) == digest_of(CELL)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text) + "\nVALUE = 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    params = {"env_wrapper": "lab_wrappers.Same", "policy_kwargs.activation_fn": "lab_networks.Act"}
    yield sb3_lab.preset("dqn", "lab.task:LabTask-v0", params=params)
    del gym.registry["LabTask-v0"]
    for name in [name for name in sys.modules if name.partition(".")[0].partition("_")[0] == "lab"]:
        del sys.modules[name]


def test_an_edit_to_any_module_that_the_settings_reach_is_noticed_and_a_comment_is_not(project, tmp_path):
    for name in PROJECT:
        before, path = UserCode(project).digests, tmp_path / name
        path.write_text(f"# A comment\n\n{path.read_text()}")
        assert UserCode(project).digests == before
        path.write_text(path.read_text().replace("VALUE = 0", "VALUE = 1"))
        module = name.removeprefix("elsewhere/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        assert UserCode(project).get_changes(before) == ([] if "unused" in name else [f"module {module}"])
    assert "lab.deep.late" not in sys.modules


def test_a_module_that_was_edited_and_not_reloaded_needs_a_fresh_process(project, tmp_path):
    assert not UserCode(project).needs_fresh_process
    (tmp_path / "lab_constants.py").write_text("VALUE = 1234")
    assert UserCode(project).needs_fresh_process
    importlib.reload(sys.modules["lab_constants"])
    assert not UserCode(project).needs_fresh_process


def test_a_worker_imports_the_code_at_once_or_not_at_all(project, tmp_path):
    early, late = UserCode(project), UserCode(project.changed(env_wrapper=None))
    sys.modules.pop("lab_wrappers", None)
    early.worker_preparations[0]()
    assert "lab_wrappers" in sys.modules
    (tmp_path / "lab_constants.py").write_text("VALUE = 1234")
    early.worker_preparations[0]()
    with pytest.raises(UserError, match=r"lab_constants\.py was edited"):
        late.worker_preparations[0]()


def test_a_cell_reaches_the_modules_that_it_uses_and_what_it_counts_is_no_edit(project, tmp_path, monkeypatch):
    names = {"__name__": "__main__", "calls": [], "constants": sys.modules["lab_constants"]}
    exec("def make():\n  import lab_plugin\n  calls.append(constants.VALUE)", names)
    monkeypatch.setitem(gym.registry, "Cell-v0", gym.envs.registration.EnvSpec("Cell-v0", names["make"]))
    config = sb3_lab.preset("dqn", "CartPole-v1").changed(env="Cell-v0")
    with (code := UserCode(config)).track_training():
        names["make"]()
    assert UserCode(config).digests == code.digests
    assert code.digests.keys() == {"Cell-v0", "module lab_constants", "module lab_plugin"}


def test_libraries_are_not_the_users_code():
    params = {"env_wrapper": "gymnasium.wrappers.ClipReward", "policy_kwargs.activation_fn": "nn.Tanh"}
    assert UserCode(sb3_lab.preset("dqn", "FlappyBird-v0", params=params)).digests == {}


@pytest.mark.parametrize(
    "source",
    [
        "class Task:\n  size: Undefined = 5",
        "import typing\nclass Task(typing.NamedTuple):\n  size: int = 5",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Task[T]:\n  size: Undefined = 5",
        "def Task():\n  class Local:\n    size: Undefined = 5\n    def step(self): pass\n  return Local()",
    ],
)
@pytest.mark.parametrize("line_count", [1, 300])
def test_a_class_digest_depends_on_its_values_and_not_on_its_line_number(source, line_count):
    assert digest_of("# comment\n" * line_count + source) == digest_of(source) != digest_of(source.replace("5", "6"))


class DataEnv(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, **kwargs):
        pass


@pytest.fixture
def data_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    Path("data/2020").mkdir(parents=True)
    Path("data/2020/prices.csv").write_text("1,2")
    return Path("data/2020/prices.csv")


@pytest.mark.parametrize(
    ("env", "params"),
    [
        (DataEnv, {"env_kwargs.path": "data/2020/prices.csv"}),
        (DataEnv, {"env_kwargs.sources": {"market": [Path("data")]}}),
        (DataEnv, {"eval_env_kwargs.pattern": "data/*/*.csv"}),
        (DataEnv, {"env_kwargs.data_dir": "."}),
        (DataEnv, {"env_wrapper": {"my_wrappers.prices": {"path": "data/2020"}}}),
        (functools.partial(DataEnv, path=Path("data")), {}),
        ("Data-v0", {}),
    ],
)
def test_a_data_file_counts_by_its_content(data_file, monkeypatch, env, params):
    spec = gym.envs.registration.EnvSpec("Data-v0", DataEnv, kwargs={"path": "data"})
    monkeypatch.setitem(gym.registry, "Data-v0", spec)
    config = sb3_lab.preset("random", env, params=params)
    with (code := UserCode(config)).track_training():
        Path("logs/result.csv").touch()
    original = data_file.stat()
    data_file.write_text("1,3")
    os.utime(data_file, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert [name.split()[0] for name in UserCode(config).get_changes(code.digests)] == ["file"]
    data_file.write_text("1,2")
    assert UserCode(config).digests == code.digests


def test_separators_and_files_that_training_writes_are_not_data(data_file):
    config = sb3_lab.preset("random", DataEnv, env_kwargs={"output": "data", "decimal": ".", "separator": "/"})
    with (code := UserCode(config)).track_training():
        Path("data/episodes.log").write_text("1")
    assert UserCode(config).digests == code.digests and "file ." not in code.digests
    Path("data/episodes.log").write_text("edited")
    assert UserCode(config).get_changes(code.digests) == ["file data"]


def test_a_data_file_that_is_edited_during_training_counts_as_changed(data_file):
    config = sb3_lab.preset("random", DataEnv, env_kwargs={"path": "data"})
    with (code := UserCode(config)).track_training():
        data_file.write_text("1,2,3")
    assert UserCode(config).get_changes(code.digests) == ["file data"]


def test_a_later_command_does_not_read_an_unchanged_file_again(data_file, monkeypatch):
    monkeypatch.setattr(data_files, "_TIMESTAMP_RESOLUTION", 0)
    config = sb3_lab.preset("random", DataEnv, env_kwargs={"path": "data"})
    with (code := UserCode(config)).track_training():
        monkeypatch.setattr(data_files, "_hash_file_once", lambda path, signature: "read again")
    assert UserCode(config).digests == code.digests
