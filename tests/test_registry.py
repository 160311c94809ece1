"""A game and an algorithm from outside the package get every command, and generic code knows none by name."""

import ast
import dataclasses
import functools
import graphlib
import json
import re
import sys
from pathlib import Path

import cloudpickle
import grimp
import gymnasium as gym
import pytest

import sb3_lab
from sb3_lab import AlgorithmSpec, GameSpec, MeasureSpec, registry
from sb3_lab.errors import UserError
from tests.runs.commands import command, latest_run

PACKAGE = Path(sb3_lab.__file__).parent
TOY = """
from pathlib import Path

import gymnasium as gym
import numpy as np
from sb3_lab import DQN, AlgorithmSpec, GameSpec, MeasureSpec, register
from sb3_lab.dqn.policies import DQNPolicy


class Coins(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.turn = self.coins = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.turn, self.coins = self.turn + 1, self.coins + int(action)
        return np.float32([self.turn / 4]), float(action), self.turn == 4, False, {"coins": self.coins}


class CoinPolicy(DQNPolicy):
    pass


class Patient(DQN):
    def __init__(self, *args, patience: int = 2, **kwargs):
        self.patience = patience
        super().__init__(*args, **kwargs)


class Tally:
    def __init__(self, config, episodes):
        self.returns = episodes["r"]

    def describe(self):
        return [f"{len(self.returns)} purses were filled."]

    def draw(self, axes):
        axes.plot(self.returns, label="coins")


gym.register("Coins-v0", Coins)
here = Path(__file__).parent
register(AlgorithmSpec("patient", Patient, presets=here / "presets.yml", search_space=here / "space.yml"))
purse = MeasureSpec("purse", "coins in the purse", "coins")
register(GameSpec("Coins", ("Coins-v0",), "patient", {"CoinPolicy": CoinPolicy}, measures=(purse,), report=Tally))
"""
PRESETS = """
Coins-v0: {policy: CoinPolicy, n_timesteps: 64, learning_starts: 16, buffer_size: 99, eval_freq: 32, patience: 3,
           eval_episodes: 2, final_episodes: 2, policy_kwargs: {net_arch: [8]}}
"""


@pytest.fixture(autouse=True)
def forget(tmp_path, monkeypatch):
    """Call it to be as a new process, in which nothing is registered."""

    def forget():
        monkeypatch.setattr(registry, "_custom_algorithms", {})
        monkeypatch.setattr(registry, "_custom_games", {})
        sys.modules.pop("toy", None)
        gym.registry.pop("Coins-v0", None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    forget()
    yield forget
    sys.modules.pop("toy", None)
    gym.registry.pop("Coins-v0", None)


def test_a_registered_game_and_algorithm_are_trained_resumed_evaluated_tuned_and_compared(forget, capsys):
    Path("toy.py").write_text(TOY)
    Path("presets.yml").write_text(PRESETS)
    Path("space.yml").write_text("default: {patience: {low: 1, high: 9}}")
    toy = "--env Coins-v0 --gym-packages toy"

    def output(line, status=0):
        forget()
        assert command(line) == status, capsys.readouterr().err
        return "".join(capsys.readouterr())

    trained, run = output(f"train {toy}"), latest_run()
    assert "16 purses were filled." in trained
    assert "  coins in the purse " in trained
    assert "--trust toy" in output(f"train --resume {run} -n 96", status=2)
    assert "toy" not in sys.modules
    assert "24 purses were filled." in output(f"train --resume {run} -n 96 --trust toy")
    scores = json.loads(output(f"evaluate {run} --gym-packages toy --json"))
    assert (scores["algo"], scores["purse"]) == ("patient", scores["mean_return"])
    agent = sb3_lab.load(run)
    assert (type(agent).__name__, type(agent.policy).__name__, agent.patience) == ("Patient", "CoinPolicy", 3)

    output(f"tune {toy} --n-trials 3 --workers 1 --finalists 0 --seed 0")
    trials = Path("logs/studies/patient-Coins-v0/trials.csv").read_text()
    assert (trials.count("complete") + trials.count("COMPLETE"), "patience" in trials) == (3, True)
    table = output(f"compare {toy} --algo patient random -n 64 --eval-episodes 2 --seeds 2 --workers 1")
    assert "coins in the purse (IQM)" in table
    assert {"patient", "random"} <= set(re.findall(r"^\d+ +(\S+)", table, re.MULTILINE))


def test_a_pickled_config_brings_the_registrations_along(forget):
    sb3_lab.register(AlgorithmSpec("mine", sb3_lab.TabularQ))
    sb3_lab.register(GameSpec("Lake", ("FrozenLake-v1",), algo="mine"))
    sent = cloudpickle.dumps(sb3_lab.preset(env="FrozenLake-v1"))
    forget()
    config = cloudpickle.loads(sent)
    assert (config.algorithm.name, config.game.name) == ("mine", "Lake")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (AlgorithmSpec("D_Q_N", dict), "cannot be called"),
        (AlgorithmSpec("../mine", dict), "cannot be called"),
        (GameSpec("Mine", ("Reacher-v0",)), "already belongs to Reacher"),
        (GameSpec("Mine", ("Mine-v0",), measures=(MeasureSpec("score", "goals", "goals"),)), "'score' already"),
    ],
)
def test_a_name_that_is_taken_or_unsafe_is_refused(spec, cause):
    with pytest.raises(UserError, match=cause):
        sb3_lab.register(spec)


class TestDefaultPreset:
    @pytest.fixture(autouse=True)
    def fitting(self):
        def fit(task):
            steps = task.n_timesteps or 1000
            sizes = {"policy_kwargs.net_arch": [task.observation_space.shape[0]], "n_steps": task.episode_limit}
            return {"n_timesteps": steps, "buffer_size": steps // 2, "learning_starts": steps // 10, **sizes}

        sb3_lab.register(
            dataclasses.replace(registry.get_algorithm_spec("dqn"), name="fit", presets="dqn", default_preset=fit)
        )

    def test_it_follows_the_task_and_the_steps_however_they_are_given(self):
        config = sb3_lab.preset("fit", "CartPole-v0")
        assert (config.n_timesteps, config.buffer_size, config.n_steps) == (1000, 500, 200)
        assert config.changed(n_timesteps=80).buffer_size == 40
        assert config.changed(n_timesteps=80) == sb3_lab.preset("fit", "CartPole-v0", params={"n_timesteps": "8e1"})
        assert cloudpickle.loads(cloudpickle.dumps(config)).changed(n_timesteps=80).buffer_size == 40
        wrapped = config.changed(
            env_wrapper="gymnasium.wrappers.TimeAwareObservation", env_kwargs={"max_episode_steps": 7}
        )
        assert (wrapped.policy_kwargs["net_arch"], wrapped.n_steps) == ([5], 7)

    def test_what_the_user_set_stays_and_a_pinned_config_follows_nothing(self):
        config = sb3_lab.preset("fit", "CartPole-v0", params={"buffer_size": 9})
        assert (config.changed(n_timesteps=80).buffer_size, config.changed(n_timesteps=80).learning_starts) == (9, 8)
        assert config.changed(learning_starts=100).changed(n_timesteps=80).learning_starts == 100
        assert config.pinned().changed(n_timesteps=80).learning_starts == 100

    def test_an_entry_for_the_task_or_the_users_file_replaces_it(self):
        assert sb3_lab.preset("fit", "Labyrinth-v0").buffer_size == sb3_lab.preset("dqn", "Labyrinth-v0").buffer_size
        Path("own.yml").write_text("default: {gamma: 0.5}")
        assert sb3_lab.preset("fit", "CartPole-v0", conf="own.yml").buffer_size == 1_000_000


def without_help(source):
    """A command's text, less its docstring, its examples and the help of its flags."""
    tree = ast.parse(source)
    helps = [node.value for node in ast.walk(tree) if isinstance(node, ast.keyword) and node.arg == "help"]
    examples = [node for node in tree.body if re.match("(EXAMPLES|COMMANDS) =", ast.unparse(node))]
    texts = [ast.get_source_segment(source, node) for node in [tree.body[0], *helps, *examples]]
    return functools.reduce(lambda rest, text: rest.replace(text, ""), texts, source)


def test_only_a_games_own_folder_names_it():
    shown_in_the_manual = {"policies/labyrinth_cnn.py", "__init__.py"}
    tables = {"registry.py", "storage/migrations/renames.py"}
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    naming = [
        name
        for name, source in sources.items()
        if not name.startswith("games/") and name not in shown_in_the_manual | tables
        if re.search("labyrinth|flappy|reacher", source if "/" in name else without_help(source), re.IGNORECASE)
    ]
    assert naming == []


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("sb3_lab", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()
    assert imports["sb3_lab.registry"] == {"sb3_lab.errors"}


def test_package_has_at_most_30_top_level_entries():
    # A directory that Git has emptied may remain, with only bytecode in it.
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert len({path.relative_to(PACKAGE).parts[0] for path in files}) <= 30


def test_dqn_has_at_most_five_ancestors_in_the_package():
    ancestors = [cls.__name__ for cls in sb3_lab.DQN.__mro__[1:] if cls.__module__.startswith("sb3_lab.")]
    assert len(ancestors) <= 5, ancestors
