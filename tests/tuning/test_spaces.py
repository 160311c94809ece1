import importlib.util

import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from sb3_lab import preset
from sb3_lab.config.algorithms import algorithm
from sb3_lab.config.document import read_document
from sb3_lab.config.entries import list_entries
from sb3_lab.errors import UserError
from sb3_lab.registry import get_algorithm_names
from sb3_lab.studies.tuning.space import read_space


@pytest.fixture
def space_of(tmp_path):
    def space_of(*lines, start=None, fixed=()):
        (tmp_path / "space.yml").write_text("\n  ".join(["default:", *lines]))
        return read_space(start or preset("dqn", "CartPole-v1"), tmp_path / "space.yml", fixed)

    return space_of


@pytest.mark.parametrize("algo", [name for name in get_algorithm_names() if name != "random"])
def test_every_algorithm_with_settings_has_valid_spaces(algo):
    for entry in list_entries(read_document(algorithm(algo).search_space)):
        if entry.env.startswith(("LunarLander", "BipedalWalker")) and not importlib.util.find_spec("Box2D"):
            continue
        start = preset(algo, "Taxi-v4" if entry.env == "default" else entry.env)
        assert {each.name for each in read_space(start).dimensions} == entry.settings.keys() - {"trial_budget"}


def test_the_setting_decides_whether_a_range_is_of_integers(space_of):
    space = space_of("gamma: {low: 0, high: 1}", "buffer_size: {low: 1e3, high: 1e5, log: true}")
    assert [each.distribution for each in space.dimensions] == [
        FloatDistribution(0, 1),
        IntDistribution(1000, 100_000, log=True),
    ]


def test_parameters_and_settings_convert_both_ways_and_a_schedule_stays_one(space_of):
    start = preset("dqn", "CartPole-v1").changed(learning_rate="lin_0.002", policy_kwargs={"net_arch": [8, 8]}, tau=1)
    lines = "learning_rate: {low: 1e-3, high: 1e-2}", "policy_kwargs.net_arch: [[4], [8, 8]]", "tau: [0.1, 0.2]"
    space = space_of(*lines, start=start)
    assert space.get_params(start) == {"learning_rate": 0.002, "policy_kwargs.net_arch": "[8, 8]"}
    changes = space.changes({"learning_rate": 0.00312345, "policy_kwargs.net_arch": "[4]"})
    assert changes == {"learning_rate": "lin_0.003123", "policy_kwargs.net_arch": [4]}


def test_a_range_of_schedules_does_not_hold_a_constant_rate(space_of):
    start = preset("dqn", "CartPole-v1").changed(learning_rate=0.002)
    space = space_of("learning_rate: {low: lin_1e-3, high: lin_1e-2}", start=start)
    assert (space.get_params(start), space.changes({"learning_rate": 0.005})) == ({}, {"learning_rate": "lin_0.005"})


def test_a_users_space_replaces_ours_or_inherits_from_it(space_of):
    ours = read_space(preset("dqn", "CartPole-v1")).describe()
    assert space_of("gamma: [0.5, 0.6]").describe().keys() == {"gamma"}
    mixed = space_of("inherit: true", "gamma: [0.5, 0.6]", "n_steps: null", fixed=["learning_rate"]).describe()
    assert mixed.keys() == ours.keys() - {"n_steps", "learning_rate"}
    assert [name for name in mixed if mixed[name] != ours[name]] == ["gamma"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gama: [0.9]", "Did you mean 'gamma'"),
        ("gamma: {low: 0.9, high: 9.9}", "less than or equal to 1"),
        ("gamma: {low: 0.9, high: 0.5}", "low <= high"),
        ("gamma: {low: 0, high: 1, log: true}", "low > 0"),
        ("gamma: {low: 0.9, hihg: 1}", "Did you mean 'high'"),
        ("gamma: {low: 0.9}", "finite numbers"),
        ("gamma: 0.9", "list of choices"),
        ("gamma: []", "list of choices"),
        ("noisy_sigma: {choices: [0.1], when: noisey}", "Did you mean 'noisy'"),
        ("seed: [1, 2]", "cannot be searched"),
        ("trial_budget: {n_timesteps: -1}", "n_timesteps should be greater"),
    ],
)
def test_a_mistake_in_a_space_is_named_with_its_line(space_of, line, cause):
    with pytest.raises(UserError, match=rf"space\.yml, line 3: .*{cause}"):
        space_of("tau: [0.5, 1]", line)
