"""What a learner's action becomes, which algorithm is chosen, and what is refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import sb3_lab
from sb3_lab import stock
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions, to_mask_array
from sb3_lab.runs.evaluation.scoring import score
from tests.spaces.tasks import Strict, learner

INF = np.inf


@pytest.mark.parametrize(
    ("space", "chosen", "sent"),
    [
        (spaces.Box(2, 5, (), np.int64), [1.5, 2.49, 2.51, 5.5], [2, 2, 3, 5]),
        (spaces.Box(-INF, INF, ()), [-1, 0, 1], [-100, 0, 100]),
        (spaces.Box(3, INF, ()), [-1, 1], [3, 103]),
        (spaces.Box(-INF, -2, ()), [-1, 1], [-102, -2]),
        (spaces.Box(7, 7, ()), [-1, 1], [7, 7]),
        (spaces.Discrete(3, start=-1), [0, 1, 2], [-1, 0, 1]),
    ],
)
def test_the_learners_actions_cover_the_space(space, chosen, sent):
    adapter = stock.PPO.make_action_adapter(space)
    np.testing.assert_allclose(adapter(np.array(chosen, adapter.space.dtype)), sent, rtol=1e-5)


def test_the_parts_of_an_action_keep_their_order_and_units():
    space = spaces.Dict([("z", spaces.Box(0, 10, (2,))), ("a", spaces.Tuple([spaces.Box(-4, 0, (), np.int8)]))])
    [action] = sb3_lab.SAC.make_action_adapter(space)(np.float32([[-1, 0.5, 1]]))
    assert (action["z"].tolist(), action["a"][0].tolist()) == ([0, 7.5], 0)


def test_rounding_never_passes_a_bound():
    rng, rounded_past = np.random.default_rng(0), 0
    for low, high in np.sort(rng.uniform(-3, 3, (200, 2, 1)).astype(np.float32), axis=1):
        space, greatest = spaces.Box(low, high), (low + (high - low))[None]
        adapter = sb3_lab.SAC.make_action_adapter(space)
        rounded_past += not space.contains(greatest[0])
        assert space.contains((adapter(greatest) if adapter else greatest)[0])
    assert rounded_past > 10


@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
def test_ordinary_spaces_are_left_alone(name):
    agent = learner(name, env := gym.make("Pendulum-v1" if name == "sac" else "CartPole-v1"), "MlpPolicy")
    assert agent._translator is None
    assert agent.action_space is env.action_space
    assert agent.observation_space is env.observation_space


def test_normalize_actions_explores_the_whole_range():
    env = Strict(actions=spaces.Box(1000, 5000, (1,)))
    learner("ppo", env, normalize_actions=True).learn(48)
    assert np.ptp(env.sent) == 4000


class Bandit(Strict):
    """Pays for each factor that equals the observation, which starts at 3."""

    def __init__(self):
        super().__init__(
            spaces.Dict(a=spaces.Dict(b=spaces.Discrete(2, start=3))), spaces.Box(3, 4, (2, 1), np.int8), 1
        )

    def reset(self, *, seed=None, options=None):
        self.shown, info = super().reset(seed=seed)
        return self.shown, info

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float((action == self.shown["a"]["b"]).sum()), *rest


@pytest.mark.parametrize(("name", "steps"), [("dqn", 600), ("sac", 500)])
def test_it_learns_through_both_adaptations(name, steps):
    agent = learner(name, Bandit(), learning_rate=0.02, learning_starts=100, train_freq=2, batch_size=32).learn(steps)
    for shown in (3, 4):
        assert agent.predict({"a": {"b": shown}}, deterministic=True)[0].tolist() == [[shown], [shown]]


class Masked(Strict):
    """Only the last value of each factor is legal."""

    def __init__(self, actions, way):
        self.parts, self.way = tuple(np.arange(n) == n - 1 for n in FlatActions(actions).factors), way
        masks = spaces.Tuple([spaces.MultiBinary(len(part)) for part in self.parts])
        super().__init__(spaces.Dict(x=spaces.Box(0, 1, (1,)), action_mask=masks) if way == "key" else None, actions)
        if way == "method":
            self.action_masks = lambda: np.concatenate(self.parts)

    def _with_mask(self, observation):
        masks = {"action_mask": tuple(part.astype(np.int8) for part in self.parts)}
        return observation | masks if self.way == "key" else observation, masks if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        return self._with_mask(super().reset(seed=seed)[0])

    def step(self, action):
        flat = FlatActions(self.action_space)
        assert (np.ravel(action) == flat.starts + flat.factors - 1).all()
        observation, *rest, _ = super().step(action)
        observation, info = self._with_mask(observation)
        return observation, *rest, info


def short(config):
    sizes = {"n_steps": 8} if "ppo" in config.algo else {"learning_starts": 8, "buffer_size": 99}
    sizes = {} if config.algo == "random" else sizes | {"batch_size": 8}
    return config.changed(sizes, n_timesteps=32, n_envs=2, eval_freq=0)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("algo", "chosen", "actions", "way"),
    [
        ("auto", "dqn", spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), "key"),
        ("auto", "dqn", spaces.MultiBinary(3), "info"),
        ("auto", "maskable-ppo", spaces.MultiDiscrete([10] * 20), "info"),
        ("auto", "maskable-ppo", spaces.MultiBinary(12), "key"),
        ("auto", "maskable-ppo", spaces.Box(1, 30, (3,), np.int64), "method"),
        ("random", "random", spaces.MultiDiscrete([10] * 20), "method"),
    ],
)
def test_masks_are_obeyed_on_any_finite_space(algo, chosen, actions, way):
    config = short(sb3_lab.preset(algo, lambda: Masked(actions, way)))
    assert config.algo == chosen
    assert score(sb3_lab.train_run(config).agent, config, 2).mean_return == 5


@pytest.mark.parametrize(
    ("actions", "chosen"),
    [
        (spaces.Discrete(5000), "dqn"),
        (spaces.MultiBinary(8), "dqn"),
        (spaces.MultiBinary(9), "ppo"),
        (spaces.MultiDiscrete([10] * 20), "ppo"),
        (spaces.Box(0, 3, (2,), np.int64), "dqn"),
        (spaces.Box(0, 999, (2,), np.int64), "sac"),
        (spaces.Tuple([spaces.Box(0, 1, ()), spaces.Box(0, 5, (), np.int64)]), "sac"),
    ],
)
def test_the_action_space_chooses_an_algorithm_that_can_work(actions, chosen):
    assert sb3_lab.preset("auto", lambda: Strict(actions=actions)).algo == chosen


WORDS = spaces.Dict(image=spaces.Box(0, 1, (2,)), task=spaces.Dict(mission=spaces.Text(5)))
MIXED = spaces.Dict(gear=spaces.Discrete(3), speed=spaces.Box(0, 1, (1,)))


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("algo", "make", "message"),
    [
        ("auto", lambda: Strict(WORDS), r"observation\['task'\]\['mission'\] is a Text.*FilterObservation"),
        ("ppo", lambda: Strict(spaces.Sequence(spaces.Discrete(2))), "is a Sequence.*Pad it"),
        ("dqn", lambda: Strict(spaces.Graph(spaces.Discrete(2), None)), "is a Graph"),
        ("auto", lambda: Strict(actions=spaces.Text(3)), "The action is a Text.*ActionWrapper"),
        ("sac", lambda: Strict(actions=MIXED), r"action\['gear'\] is discrete and action\['speed'\] is continuous"),
        ("dqn", lambda: Strict(actions=spaces.MultiDiscrete([10] * 20)), r"10\^20 combinations.*Use ppo"),
        ("tabular", lambda: Strict(actions=spaces.MultiBinary(70)), "combinations"),
        ("sac", lambda: Strict(actions=spaces.MultiBinary(2)), "needs Box actions.*dqn"),
        ("a2c", lambda: Masked(spaces.Discrete(3), "info"), "masks, which a2c would ignore"),
        ("qrdqn", lambda: Masked(spaces.Discrete(3), "key"), "masks, which qrdqn would ignore"),
        ("sac", lambda: Masked(spaces.Box(0, 2, (1,), int), "method"), "masks, which sac would ignore"),
        ("maskable-ppo", Strict, "needs action_masks"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(algo, make, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sb3_lab.train_run(sb3_lab.preset(algo, make), log_folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_masks_are_ignored_on_request():
    config = short(sb3_lab.preset("ppo", "Taxi-v4", params={"ignore_masks": True}))
    assert sb3_lab.train_run(config).agent.num_timesteps == 32


def test_masks_of_unequal_parts_are_laid_end_to_end():
    masks = [{"a": np.int8([0, 1]), "b": [1, 0, 0]}, {"a": np.int8([1, 1]), "b": [0, 0, 1]}]
    assert to_mask_array(masks).astype(int).tolist() == [0, 1, 1, 0, 0, 1, 1, 0, 0, 1]
