"""Users' own algorithms and environments, by name, from a module, and as live objects."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.torch_layers import FlattenExtractor

import sb3_lab
from sb3_lab.config.imports import get_trust
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.runs.directory.record import Outputs
from sb3_lab.runs.directory.run_directory import RunDirectory
from tests.runs.commands import CARTPOLE, SMALL, command, latest_run, train, weights
from tests.runs.toys import Corridor, Crash, Mishap

pytestmark = pytest.mark.usefixtures("no_curve")

MODULE = """
import pathlib
import gymnasium as gym
import sb3_lab
from os import getcwd
from tests.runs.toys import Corridor

pathlib.Path("imported").touch()

class MyDQN(sb3_lab.DQN):
    def __init__(self, *args, bonus: float = 0.5, widths=(1, 2), **kwargs):
        self.bonus, self.widths = bonus, widths
        super().__init__(*args, **kwargs)

class Hall(Corridor):
    pass

def make_hall(length=3):
    return gym.wrappers.TimeLimit(Corridor(length=-1), length)
"""
TINY = {"n_timesteps": 64, "n_envs": 1, "eval_episodes": 1, "eval_freq": 64, "seed": 0}
TINY_DQN = TINY | {"learning_starts": 16, "buffer_size": 100, "batch_size": 8, "train_freq": 8, "gradient_steps": 1}


@pytest.fixture
def user_module(monkeypatch):
    """Call it to forget the module ``mine``, as a new process would."""
    Path("mine.py").write_text(MODULE)
    monkeypatch.syspath_prepend(Path.cwd())

    def forget():
        sys.modules.pop("mine", None)
        Path("imported").unlink(missing_ok=True)

    yield forget
    forget()


def test_a_class_in_a_module_trains_with_its_own_keywords_and_opens_only_with_trust(user_module, capsys):
    run = train(f"--algo mine:MyDQN {CARTPOLE} bonus:2 widths:(3,4) -n 64 --eval-freq 64")
    assert run.path == Path("logs/MyDQN/CartPole-v1_1")
    assert f"evaluate {run} --trust mine" in capsys.readouterr().out
    user_module()
    for refused in (f"evaluate {run}", f"train --resume {run} -n 99"):
        assert command(refused) == 2
        assert "--trust mine" in capsys.readouterr().err
    assert read_config(run.config, trust=None).as_dict()["bonus"] == 2
    assert not Path("imported").exists()
    assert command(f"evaluate {run} --trust mine") == command(f"train --resume {run} -n 96 --algo mine:MyDQN") == 0
    agent = sb3_lab.load(run, trust=["mine"])
    assert (type(agent).__name__, agent.bonus, agent.widths, agent.num_timesteps) == ("MyDQN", 2, (3, 4), 96)


def test_a_class_starts_from_the_presets_of_its_base_and_keeps_their_ranges(user_module):
    config = sb3_lab.preset("mine:MyDQN", "CartPole-v1")
    assert config.as_dict() == sb3_lab.preset("dqn", "CartPole-v1").as_dict() | {
        "algo": "mine:MyDQN",
        "bonus": 0.5,
        "widths": (1, 2),
    }
    for change, cause in [({"gamma": 2}, "less than or equal to 1"), ({"bonu": 1}, "'bonus'"), ({"bonus": "x"}, "num")]:
        with pytest.raises(UserError, match=cause):
            config.changed(change)


def test_sb3s_own_class_is_what_runs_with_those_of_our_presets_that_it_takes():
    config = sb3_lab.preset(sb3.DQN, "CartPole-v1").changed(TINY_DQN)
    assert config.gamma == sb3_lab.preset("dqn", "CartPole-v1").gamma
    outcome = sb3_lab.train_run(config, log_folder="logs")
    agent = sb3_lab.load(outcome.folder)
    assert isinstance(agent, sb3.DQN)
    assert not isinstance(agent, sb3_lab.DQN)
    assert command(f"evaluate {outcome.folder} --episodes 1") == 0


def test_only_a_deterministic_actor_gets_noise():
    noises = [sb3_lab.preset(algo, "Pendulum-v1").noise_type for algo in (sb3.TD3, sb3.SAC, sb3_contrib.TQC)]
    assert [noise is not None for noise in noises] == [True, False, False]


def test_a_library_class_is_the_same_algorithm_by_any_name():
    names = sb3_contrib.TQC, "sb3_contrib:TQC", "sb3_contrib.tqc.tqc:TQC", "TQC"
    assert {sb3_lab.preset(name, "Pendulum-v1").algo for name in names} == {"tqc"}


def test_a_subclass_may_fix_a_setting_of_its_base():
    class Dueling(sb3_lab.DQN):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, dueling=True, **kwargs)

    with pytest.warns(UserWarning, match="Dueling sets dueling itself"):
        assert sb3_lab.build(sb3_lab.preset(Dueling, "CartPole-v1").changed(TINY_DQN, dueling=False)).dueling


def test_a_keyword_gets_a_class_as_a_class_and_a_word_as_a_word():
    class Own(sb3_lab.DQN):
        def __init__(self, *args, loss_fn="huber", head_class=FlattenExtractor, head=None, **kwargs):
            self.given = loss_fn, head_class
            super().__init__(*args, **kwargs)

    config = sb3_lab.preset(Own, "CartPole-v1").changed(TINY_DQN)
    assert sb3_lab.build(config).given == ("huber", FlattenExtractor)
    assert sb3_lab.build(config.changed(head_class=Own)).given == ("huber", Own)
    for stray in ("head", "env_kwargs.render_mode"):
        with pytest.raises(UserError, match="could not tell from text"):
            sb3_lab.build(config.changed({stray: Own}))
    with pytest.raises(UserError, match="only what a file can"):
        config.changed(head=sys.stdin)


class Closed(sb3_lab.DQN):
    def __init__(self, policy, env):
        super().__init__(policy, env)


class Demanding(sb3_lab.DQN):
    def __init__(self, *args, alpha, **kwargs):
        super().__init__(*args, **kwargs)


class Clashing(sb3_lab.DQN):
    def __init__(self, *args, normalize=True, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize(
    ("algo", "env", "cause"),
    [
        (Closed, "CartPole-v1", r"\*\*kwargs"),
        (Demanding, "CartPole-v1", "'alpha' a default"),
        (Clashing, "CartPole-v1", "'normalize' is already a setting"),
        (dict, "CartPole-v1", "is no algorithm"),
        ("mine:MyDqn", "CartPole-v1", "Did you mean 'MyDQN'"),
        ("absent:MyDQN", "CartPole-v1", "Cannot import 'absent'"),
        ("dqn", Corridor(), "wrap yours in a function"),
        ("dqn", "mine:MyDQN", "an Env class or a function"),
        ("dqn", "mine:getcwd", "part of Python"),
    ],
)
def test_what_cannot_serve_is_refused_with_the_cure(user_module, algo, env, cause):
    with pytest.raises(UserError, match=cause):
        sb3_lab.preset(algo, env)


@pytest.mark.parametrize(("env", "length"), [("mine:Hall", 10), ("mine:make_hall", 3)])
def test_a_class_or_function_in_a_module_serves_as_an_environment(user_module, env, length, capsys):
    run = train(f"--env {env} -n 64 --eval-freq 0 -params n_envs:1 {SMALL}")
    assert run.path == Path("logs/dqn", f"{env[5:]}_1")
    user_module()
    assert command(f"evaluate {run}") == 2
    assert not Path("imported").exists()
    capsys.readouterr()
    assert command(f"evaluate {run} --trust mine --json --episodes 2") == 0
    assert json.loads(capsys.readouterr().out)["mean_length"] == length


def test_a_file_alone_never_has_a_function_called(user_module):
    Path("own.yml").write_text("mine:make_hall: {algo: random}")
    with pytest.raises(UserError, match="add --env mine:make_hall"):
        sb3_lab.preset(conf="own.yml")
    assert sb3_lab.preset(env="mine:make_hall", conf="own.yml").algo == "random"
    Path("own.yml").write_text("mine:getcwd: {algo: random}")
    with pytest.raises(UserError, match="needs the module"):
        read_config("own.yml", trust=["mine"])


@pytest.mark.parametrize(
    ("env", "kwargs", "algo"),
    [
        ("CartPole-v1", {}, "dqn"),
        ("Pendulum-v1", {}, "sac"),
        (Corridor, {"continuous": True}, "sac"),
        (None, {}, "dqn"),
    ],
)
def test_the_action_space_chooses_the_algorithm(env, kwargs, algo):
    assert {sb3_lab.preset(auto, env, env_kwargs=kwargs).algo for auto in (None, "Auto")} == {algo}


def test_the_action_space_that_chooses_is_the_wrapped_one():
    wrapper = {gym.wrappers.DiscretizeAction: {"bins": 5}}
    assert sb3_lab.preset("auto", "Pendulum-v1", params={"env_wrapper": wrapper}).algo == "dqn"


def define_notebook_classes():
    """A config whose algorithm, environment, wrapper and extractor no module holds."""

    class Local(sb3_lab.DQN):
        def __init__(self, *args, bonus=0.5, **kwargs):
            self.bonus = bonus
            super().__init__(*args, **kwargs)

    class Doubled(gym.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    class Extractor(FlattenExtractor):
        pass

    config = sb3_lab.preset(Local, functools.partial(lambda name: gym.make(name), "CartPole-v1"))
    extractor = {"policy_kwargs.features_extractor_class": Extractor}
    return config.changed(TINY_DQN | extractor, env_wrapper=Doubled).changed(bonus=3)


def test_live_objects_train_and_resume_exactly_and_no_file_holds_them():
    config = define_notebook_classes().changed(callback=Mishap, eval_freq=0)
    unbroken = sb3_lab.train_run(config, log_folder="logs")
    Mishap.planned = 40, None
    with pytest.raises(Crash):
        sb3_lab.train_run(config, log_folder="more", outputs=Outputs(save_freq=32))
    run, trust = latest_run("more"), get_trust(config)
    with pytest.raises(UserError, match="trust"):
        sb3_lab.load(unbroken.folder)
    assert sb3_lab.resume_run(run.path, trust=trust).agent.bonus == 3
    assert np.array_equal(weights(run, trust=trust), weights(unbroken.folder, trust=trust))


SCRIPT = """
import pickle, sys
import gymnasium as gym
import sb3_lab

class Own(sb3_lab.RandomAgent):
    pass

def make_lake():
    return gym.make("FrozenLake-v1")

if __name__ == "__main__":
    for config in pickle.load(sys.stdin.buffer):
        print(type(sb3_lab.train_run(config).agent).__name__)
    sb3_lab.train_run(sb3_lab.preset(Own, make_lake).changed(n_timesteps=9, eval_episodes=1), log_folder="logs")
"""


def test_configs_reach_another_process_and_a_scripts_run_opens_through_the_script(monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", lambda: gym.make("Taxi-v4")))
    configs = [define_notebook_classes(), sb3_lab.preset("random", "Mine-v0").changed(TINY)]
    Path("experiment.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "experiment.py"], input=cloudpickle.dumps(configs), capture_output=True)
    assert done.stdout.split() == [b"Local", b"RandomAgent"], done.stderr.decode()
    monkeypatch.syspath_prepend(Path.cwd())
    assert command("evaluate logs/Own/make_lake_1") == 2
    assert "trust=[Own], or name the module" in capsys.readouterr().err
    assert command("evaluate logs/Own/make_lake_1 --trust experiment --episodes 1") == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--algo a2c --env CartPole-v1 -params n_steps:16 normalize:true",
        "--algo sb3_contrib:RecurrentPPO --env CartPole-v1 -params n_steps:16 batch_size:16 n_epochs:1"
        " policy_kwargs.lstm_hidden_size:8",
        f"--algo tqc --env Pendulum-v1 -params {SMALL}",
    ],
    ids=["a2c", "ppo-lstm", "tqc"],
)
def test_the_libraries_other_classes_resume_exactly(flags):
    flags += " n_envs:1 callback:tests.runs.toys.Mishap -n 96 --eval-freq 0 --save-freq 48 --seed 0"
    unbroken = train(flags)
    Mishap.planned = 70, None
    with pytest.raises(Crash):
        train(flags)
    run = RunDirectory(str(unbroken)[:-1] + "2")
    assert command(f"train --resume {run} --trust tests") == 0
    assert np.array_equal(weights(run), weights(unbroken))
