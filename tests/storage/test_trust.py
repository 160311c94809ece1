import copy
import importlib
import io
import pkgutil
import random
import sys
import warnings
import zipfile

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from sb3_lab.storage.agent import SafeAgent, load_agent
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.classes import EVERYTHING, UntrustedError, get_class_path, get_listed_classes, is_listed, resolve
from sb3_lab.storage.known_classes import ROLES
from tests.storage.agents import AGENTS, a_class, assert_same, lanes, off_policy, on_policy, predictions, tamper
from tests.systems import IS_WINE

OWN_MODULE = """
import os, pathlib
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.nn import DataParallel
pathlib.Path(__file__).with_name("marker").touch()
class Extractor(FlattenExtractor): pass
"""


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that importing the module ``mine`` creates."""
    (tmp_path / "mine.py").write_text(OWN_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "marker"
    sys.modules.pop("mine", None)


@pytest.fixture
def saved(tmp_path):
    AGENTS["td3"]().learn(32).save(tmp_path / "agent")
    return tmp_path / "agent.zip"


def test_a_users_class_is_imported_only_with_trust(saved, marker):
    tamper(saved, policy_kwargs={"net_arch": [8], "features_extractor_class": a_class("mine.Extractor")})
    for trust in ((), ["min"], ["mine.other"]):
        with pytest.raises(UntrustedError, match="--trust mine"):
            load_agent(saved, trust=trust)
    assert not marker.exists()
    assert type(load_agent(saved, trust=["mine"]).actor.features_extractor).__name__ == "Extractor"


def test_a_local_class_can_be_supplied(tmp_path):
    class Squared(torch.nn.Module):
        def forward(self, values):
            return values**2

    agent = on_policy(stock.PPO, lanes("CartPole-v1"), policy_kwargs={"activation_fn": Squared})
    agent.save(tmp_path / "agent")
    assert_same(predictions(stock.PPO.load(tmp_path / "agent", trust=[Squared])), predictions(agent))


@pytest.mark.parametrize("name", ["mine:os.system", "mine.DataParallel", "mine.os", "mine.absent", ".mine", ""])
def test_trusting_a_module_does_not_trust_what_it_imported(name, marker):
    with pytest.raises(UserError):
        resolve(name, "features_extractor", ["mine"])


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("torch.load", "activation"),
        ("torch.nn.ReLU", "policy"),
        ("torch.nn.DataParallel", "layer"),
        ("torch.nn.elsewhere.ReLU", "activation"),
        ("stable_baselines3.common.save_util.load_from_pkl", "replay_buffer"),
        ("stable_baselines3.common.monitor.Monitor", "env_wrapper"),
        ("gymnasium.wrappers.RecordVideo", "env_wrapper"),
        ("sb3_contrib.ARS", "agent"),
    ],
)
def test_no_package_is_allowed_whole_and_no_class_outside_its_role(name, role):
    with pytest.raises(UntrustedError):
        resolve(name, role)


def test_no_trust_lets_a_function_serve_as_a_class():
    with pytest.raises(UserError, match="cannot serve"):
        resolve("os.system", "callback", EVERYTHING)


@pytest.mark.parametrize("role", ROLES)
def test_every_listed_class_exists_and_fits_its_role(role):
    for name in get_listed_classes(role):
        cls = resolve(name, role)
        assert resolve(get_class_path(cls), role) is resolve(f"{cls.__module__}.{cls.__name__}", role) is cls


def test_all_our_agents_policies_and_extractors_are_listed():
    roles = {SafeAgent: "agent", BasePolicy: "policy", BaseFeaturesExtractor: "features_extractor"}
    packages = [
        importlib.import_module(f"sb3_lab.{name}") for name in ("dqn", "ddpg", "policies", "algorithms.baselines")
    ]
    modules = [found.name for item in packages for found in pkgutil.iter_modules(item.__path__, f"{item.__name__}.")]
    ours = [cls for name in modules for cls in vars(importlib.import_module(name)).values() if _is_ours(cls, name)]
    unlisted = [
        cls
        for cls in ours
        for base, role in roles.items()
        if issubclass(cls, base) and not cls.__subclasses__() and not is_listed(get_class_path(cls), role)
        if role != "policy" or not issubclass(cls, sb3.dqn.policies.QNetwork)
    ]
    assert unlisted == []


def _is_ours(cls, module):
    return isinstance(cls, type) and cls.__module__ == module and not cls.__name__.startswith("_")


@pytest.mark.parametrize(
    "attributes",
    [
        {"policy_class": a_class("mine.Extractor")},
        {"policy_class": "mine.Extractor"},
        {"policy_kwargs": {"activation_fn": "__import__('mine')"}},
        {
            "policy_kwargs": {
                "optimizer_class": a_class("importlib.import_module"),
                "optimizer_kwargs": {"name": "mine"},
            }
        },
        {"gamma": {"@": "dtype", "value": "O"}},
    ],
)
def test_a_file_that_would_run_code_is_refused(attributes, saved, marker):
    tamper(saved, **attributes)
    with pytest.raises(UserError):
        load_agent(saved)
    assert not marker.exists()


@pytest.mark.parametrize(
    "attributes",
    [
        {"replay_buffer_class": a_class("mine:Extractor")},
        {"action_noise": {"@": "noise", "value": ["mine.Extractor", {}]}},
    ],
)
def test_a_class_that_only_training_needs_is_not_imported_and_stops_only_training(attributes, saved, marker):
    expected = predictions(load_agent(saved))
    tamper(saved, **attributes)
    load_agent(saved).save(saved)  # which keeps the name
    agent = load_agent(saved, lanes("Pendulum-v1"))
    assert_same(predictions(agent), expected)
    with pytest.raises(UserError, match="--trust mine"):
        agent.learn(8)
    assert not marker.exists()


def test_a_file_sets_no_path_or_method(saved, tmp_path):
    tamper(saved, tensorboard_log=str(tmp_path / "logs"), predict=1, env="Acrobot-v1", policy_aliases={})
    with pytest.warns(UserWarning, match="'policy_aliases', 'predict'"):
        agent = load_agent(saved, lanes("Pendulum-v1"))
    agent.learn(32)
    assert callable(agent.predict) and agent.policy_aliases
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("net_arch", [[20_000, 20_000], [1] * 5_000])
def test_settings_for_a_giant_network_are_refused_before_it_is_built(net_arch, saved):
    tamper(saved, policy_kwargs={"net_arch": net_arch})
    with pytest.raises(UserError, match="far larger network"):
        load_agent(saved)


def test_optimiser_moments_of_the_wrong_shape_are_refused(saved):
    model = read_archive(saved, "model")
    model["parameters"]["critic.optimizer"]["state"][0]["exp_avg"] = torch.zeros(1)
    write_archive(saved, "model", model)
    with pytest.raises(UserError, match="optimiser state does not fit"):
        load_agent(saved)


def test_a_stock_zip_whose_weights_hold_code_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with zipfile.ZipFile(tmp_path / "stock.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.9.0")
        with archive.open("policy.pth", "w") as member:
            torch.save({"weight": Touch()}, member)
    with pytest.raises(UserError, match="more than weights"):
        off_policy(sb3_lab.DQN, lanes("CartPole-v1")).set_parameters(tmp_path / "stock.zip")
    assert not (tmp_path / "marker").exists()


JUNK = [None, True, -1, 0, 10**12, 0.5, float("nan"), "", "x", [], [[]], {}, {"@": "class"}, np.zeros(2)]
JUNK.append(np.ones(3) if IS_WINE else torch.ones(3))  # under Wine 8, `tensor == "a"` corrupts the heap


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutants(tree, count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        mutant = copy.deepcopy(tree)
        holder, key = rng.choice(list(places(mutant)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(JUNK)
        file = io.BytesIO()
        write_archive(file, "model", mutant)
        yield file


@pytest.mark.parametrize("name", ["rainbow", "ddpg", "ppo", "tabular"])
def test_a_mutated_model_loads_or_gives_a_clear_error(name):
    file, refused = io.BytesIO(), 0
    AGENTS[name]().learn(32).save(file)
    for mutant in mutants(read_archive(file, "model"), 40, seed=0):
        try:
            with warnings.catch_warnings(action="ignore"):
                assert isinstance(load_agent(mutant), SafeAgent)
        except UserError as error:
            refused += 1
            assert "\n" not in str(error)
    assert 0 < refused < 40
