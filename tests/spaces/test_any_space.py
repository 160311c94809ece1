"""Every learner on random spaces, in the classes and the commands."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise

import sb3_lab
from sb3_lab.common.spaces.nesting import is_nested
from sb3_lab.common.spaces.structure import get_finite_factors, get_part, iterate_leaves
from sb3_lab.runs.directory.record import Outputs
from tests.spaces.tasks import (
    LEARNERS,
    Strict,
    learner,
    pick,
    random_box,
    random_finite,
    random_observed,
    random_structure,
)

pytestmark = pytest.mark.filterwarnings("ignore:Where an action has no bound", "ignore:.*Monitor")
SEEDS = range(21)


def random_task(seed):
    rng, name = np.random.default_rng(seed), list(LEARNERS)[seed % len(LEARNERS)]
    leaf = {"dqn": random_finite, "qrdqn": random_finite, "ppo": pick(rng, random_finite, random_box)}
    actions = (random_structure(rng, leaf.get(name, random_box), pick(rng, 0, 0, 1, 2)) for _ in itertools.count())
    small = next(
        space
        for space in actions
        if name not in leaf or not get_finite_factors(space) or get_finite_factors(space).combinations < 500
    )
    return rng, name, random_structure(rng, random_observed, pick(rng, 0, 1, 2)), small


def numbers(space, action):
    return np.concatenate([np.ravel(get_part(action, path)) for path, _ in iterate_leaves(space)]).astype(float)


@pytest.mark.parametrize("seed", SEEDS)
def test_predict_takes_and_gives_what_the_environment_does(seed, tmp_path):
    rng, name, observed, actions = random_task(seed)

    def make():
        return Strict(copy.deepcopy(observed), copy.deepcopy(actions))

    env = make() if rng.integers(2) else sb3_lab.make_vec_env(make, 2)
    agent = learner(name, env, normalize_observations=bool(rng.integers(2)), normalize_actions=bool(rng.integers(2)))
    if "td3" in name:
        agent.action_noise = NormalActionNoise(np.zeros(agent.action_space.shape), np.full(agent.action_space.shape, 2))
    agent.learn(24).save(tmp_path / "agent.zip")
    loaded = sb3_lab.load(tmp_path / "agent.zip")

    observed.seed(seed)
    singles = [observed.sample() for _ in range(3)]
    batch = loaded.predict(concatenate(observed, singles, create_empty_array(observed, 3)), deterministic=True)[0]
    assert len(batch) == 3
    for single, of_batch in zip(singles, batch, strict=True):
        for predictor in (agent, loaded, loaded.policy):
            assert actions.contains(predictor.predict(single)[0])
            action = predictor.predict(single, deterministic=True)[0]
            np.testing.assert_allclose(numbers(actions, action), numbers(actions, of_batch), rtol=1e-3, atol=1e-4)

    assert sb3_lab.evaluate_policy(loaded, make(), 2) == (5, 0)
    assert evaluate_policy(agent, agent.get_env(), 2) == (5, 0)
    assert is_nested(observed) or evaluate_policy(loaded, make(), 2) == (5, 0)
    again = type(agent).load(tmp_path / "agent.zip", make())
    again.action_noise = None  # SB3 made one for each of the earlier environments
    again.set_env(make())
    assert again.learn(12, reset_num_timesteps=False).num_timesteps >= 36


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("seed", SEEDS[:5])
def test_a_run_chooses_an_algorithm_and_goes_on(seed, tmp_path):
    _, _, observed, actions = random_task(seed + 1000)
    gym.register(name := f"AnySpace{seed}-v0", lambda: Strict(copy.deepcopy(observed), copy.deepcopy(actions)))
    config = sb3_lab.preset("auto", name)
    small = {"n_steps": 8} if config.algo == "ppo" else {"learning_starts": 8, "buffer_size": 100}
    sizes = {"n_timesteps": 32, "n_envs": 2, "batch_size": 8, "eval_freq": 32, "eval_episodes": 2, "normalize": True}
    config = config.changed(small | sizes | {"policy_kwargs.net_arch": [8]})
    first = sb3_lab.train_run(config, log_folder=tmp_path, outputs=Outputs(keep_checkpoint=True))
    longer = sb3_lab.resume_run(first.folder, changes={"n_timesteps": 64})
    assert [each.mean_return for each in longer.evaluations] == [5, 5]
    assert actions.contains(sb3_lab.load(first.folder).predict(observed.sample())[0])


@pytest.mark.parametrize("algo", ["random", "tabular"])
@pytest.mark.parametrize(
    "actions",
    [spaces.MultiBinary([2, 2]), spaces.Dict(a=spaces.Discrete(2, start=4), b=spaces.MultiDiscrete([[2, 3]]))],
)
def test_the_baselines_take_nested_spaces(algo, actions):
    observed = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(1)]), b=spaces.Discrete(3))
    agent = sb3_lab.preset(algo, "FrozenLake-v1").algorithm.get_learner_class()("MlpPolicy", Strict(observed, actions))
    assert actions.contains(agent.learn(20).predict(observed.sample())[0])
    assert sb3_lab.evaluate_policy(agent, Strict(observed, actions), 2) == (5, 0)
