"""What a network gets of observations that SB3's own cannot read, and exports of such agents."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import sb3_lab
from sb3_lab.config.presets import build_config
from sb3_lab.errors import UserError
from tests.exporting.test_graphs import run
from tests.spaces.tasks import Strict, learner


def features(agent, observation):
    network = agent.q_net
    return network.extract_features(network.obs_to_tensor(observation)[0], network.features_extractor)[0].tolist()


def test_categories_are_one_hot_from_their_start():
    board = spaces.MultiDiscrete([[2, 3], [1, 2]], start=[[0, -1], [5, 0]])
    space = spaces.Dict(board=board, day=spaces.Discrete(3, start=1), level=spaces.Box(0, 9, ()))
    observation = {"board": [[1, -1], [5, 0]], "day": 3, "level": np.float32(4)}
    assert features(learner("dqn", Strict(space)), observation) == [0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 1, 4]


def test_a_tuple_is_flattened_as_gymnasium_does():
    space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict(x=spaces.Box(0, 9, (2,)))])
    agent, observation = learner("dqn", Strict(space), "MlpPolicy"), (2, {"x": np.float32([7, 8])})
    flat = spaces.flatten(space, observation)
    assert agent._translator.flatten(observation).tolist() == flat.tolist() == [0, 1, 0, 7, 8]
    assert agent.predict(flat, deterministic=True)[0] == agent.predict(observation, deterministic=True)[0]
    with pytest.raises(UserError, match="Unpack what reset"):
        agent.predict((observation, {}))


class SmallNumbers(Strict):
    """As in MiniGrid, the grid claims values up to 255 and holds a few small ones."""

    def __init__(self, keyed):
        grid = spaces.Box(0, 255, (7, 7, 3), np.uint8)
        super().__init__(spaces.Box(0, 2, grid.shape, np.uint8))
        self.drawn, self.keyed = self.observation_space, keyed
        self.observation_space = spaces.Dict(image=grid) if keyed else grid
        self.observation_space.sample = lambda: {"image": self.drawn.sample()} if keyed else self.drawn.sample()


@pytest.mark.parametrize(
    ("policy", "settings"),
    [("MultiInputPolicy", {}), ("CnnPolicy", {}), ("MlpPolicy", {"normalize_observations": True})],
)
def test_a_small_grid_is_standardised(policy, settings):
    env = SmallNumbers(keyed=policy == "MultiInputPolicy")
    agent, seen = learner("dqn", env, policy, **settings).learn(60), []
    agent.q_net.features_extractor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    agent.predict(env.reset()[0], deterministic=True)
    assert 0.8 < (seen[0]["image"] if env.keyed else seen[0]).std() < 1.2


def test_planes_of_flags_can_be_convolved():
    agent = learner("dqn", Strict(spaces.Box(0, 1, (10, 10, 4), bool)), "CnnPolicy").learn(20)
    assert agent.q_net.features_extractor.cnn[0].in_channels == 4


def test_an_extractor_of_the_users_own_is_kept():
    class Own(BaseFeaturesExtractor):
        def forward(self, observations):
            return observations["image"].flatten(1)[:, :2]

    keywords = {"features_extractor_class": Own, "features_extractor_kwargs": {"features_dim": 2}}
    agent = learner("dqn", SmallNumbers(keyed=True), policy_kwargs=keywords)
    assert type(agent.q_net.features_extractor) is Own
    assert agent.observation_normalizer is None


OBSERVED = spaces.Dict(a=spaces.Dict(day=spaces.Discrete(4, start=2)), level=spaces.Box(0, 1, ()))


@pytest.mark.filterwarnings("ignore:Where an action has no bound")
@pytest.mark.parametrize(
    ("name", "actions", "suffix"),
    [
        ("dqn", spaces.MultiDiscrete([[2, 3]], np.int32, start=[[5, -1]]), ".pt2"),
        ("sac", spaces.Dict(count=spaces.Box(0, 90, (1,), np.int64), push=spaces.Box(0, np.inf, ())), ".onnx"),
    ],
)
def test_an_export_takes_each_key_and_gives_the_environments_units(name, actions, suffix, tmp_path, capsys):
    agent = learner(name, Strict(OBSERVED, actions)).learn(24)
    days, levels = np.array([2, 3, 4, 5]), np.float32([0.1, 0.9, 0.5, 0.3])
    expected = agent.predict({"a": {"day": days}, "level": levels}, deterministic=True)[0]
    if name == "sac":
        expected = [[*action["count"], action["push"]] for action in expected]
    with torch.no_grad():
        result = run(sb3_lab.export_agent(agent, tmp_path / f"agent{suffix}"), days, levels)
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    assert "observation['a']['day']" in capsys.readouterr().out
    with pytest.raises(UserError, match="cannot express"):
        sb3_lab.export_agent(agent, tmp_path / "stock.zip")


@pytest.mark.parametrize("algo", ["dqn", "qrdqn"])
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(0, 9, (), np.float16), spaces.Discrete(3, start=4)])
def test_single_numbers_are_replayed_behind_the_reward_normalizer(algo, space):
    settings = {"n_timesteps": 24, "n_envs": 2, "learning_starts": 8, "buffer_size": 99, "eval_freq": 0}
    config = build_config(None, algo, "CartPole-v1", settings).changed(env=lambda: Strict(space), normalize=True)
    drawn = sb3_lab.train_run(config).agent.replay_buffer.sample(9).next_observations.numpy().ravel()
    assert all(space.contains(np.asarray(number, space.dtype)) for number in drawn)


def test_a_part_that_cannot_be_stacked_is_named():
    config = sb3_lab.preset("dqn", lambda: Strict(OBSERVED), params={"frame_stack": 2})
    with pytest.raises(UserError, match=r"observation\['a/day'\] is Discrete.*FlattenObservation"):
        sb3_lab.build(config)


def test_qrdqns_default_takes_a_dict():
    assert sb3_lab.build(sb3_lab.preset("qrdqn", lambda: Strict(OBSERVED))).n_steps == 1


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.Dict(pawns=spaces.MultiDiscrete([2, 3]))])
def test_a_recurrent_policy_takes_several_categories(space):
    config = sb3_lab.preset("ppo-lstm", lambda: Strict(space), params={"n_steps": 4, "n_envs": 1, "batch_size": 4})
    agent = sb3_lab.build(config.changed(n_epochs=1), seed=0).learn(4)
    assert agent.policy.lstm_actor.input_size == 5
    assert agent.predict(space.sample())[0] in range(3)
