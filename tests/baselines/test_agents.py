import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecNormalize

from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.algorithms.baselines.tabular import TabularQ
from sb3_lab.algorithms.baselines.value_iteration import ValueIteration
from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab.common.evaluation import evaluate_policy
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.storage.agent import load_agent
from tests.baselines.tasks import Corridor, Treadmill

AGENTS = [RandomAgent, TabularQ, ValueIteration]


class Snapshot(BaseCallback):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.states, self.actions = steps, {}, []

    def _on_rollout_start(self):
        if self.model.num_timesteps in self.steps:
            self.states[self.model.num_timesteps] = copy.deepcopy(self.model.get_state())

    def _on_step(self):
        self.actions.append(self.locals["actions"].tolist())
        return True


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", lambda: Corridor("info")])
@pytest.mark.parametrize("learner", AGENTS)
def test_a_resumed_run_equals_an_unbroken_one(learner, env):
    def build():
        return learner("MlpPolicy", make_vec_env(env, 4, seed=1), seed=1)

    whole = Snapshot(steps=(20, 220))  # while bounds are learned, and after
    unbroken = build().learn(400, whole)
    for step, state in whole.states.items():
        resumed, rest = build(), Snapshot(())
        assert resumed.set_state(state)
        resumed.learn(400 - step, rest, reset_num_timesteps=False)
        assert rest.actions == whole.actions[step // 4 :]
        for name, tensor in unbroken.policy.state_dict().items():
            assert tensor.equal(resumed.policy.state_dict()[name])


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1"])
@pytest.mark.parametrize("learner", AGENTS)
def test_a_saved_agent_predicts_the_same_and_learns_on(learner, env, tmp_path):
    agent = learner("MlpPolicy", env, seed=0).learn(500)
    agent.save(tmp_path / "agent")
    loaded, game = load_agent(tmp_path / "agent"), gym.make(env)
    for seed in range(20):
        observation, _ = game.reset(seed=seed)
        assert loaded.predict(observation, deterministic=True) == agent.predict(observation, deterministic=True)
    assert learner.load(tmp_path / "agent", game).learn(50, reset_num_timesteps=False).num_timesteps == 550


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=5),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(4),
        spaces.Box(-2, 3, (2, 2)),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(0, 9, (2,), np.int64),
        spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
        spaces.Dict(turn=spaces.Discrete(2), push=spaces.Box(0, 1, (1,))),
    ],
)
def test_the_random_agent_plays_varied_actions_of_any_space(space):
    agent = RandomAgent("MlpPolicy", Treadmill(action_space=space), seed=0).learn(10)
    actions = [agent.predict(0, deterministic=True)[0] for _ in range(20)]
    assert all(space.contains(action) for action in actions)
    assert len(set(map(str, actions))) > 2


def test_the_random_agent_obeys_masks_and_asks_for_them():
    agent = RandomAgent("MlpPolicy", Corridor("method"), seed=0).learn(200)
    assert evaluate_policy(agent, agent.get_env(), 3) == (1, 0)
    with pytest.raises(UserError, match="action_masks"):
        agent.predict(0)


@pytest.mark.parametrize("learner", AGENTS)
def test_factored_actions_are_masked_jointly(learner):
    agent = learner("MlpPolicy", Treadmill(action_space=spaces.MultiDiscrete([2, 2])), seed=0)
    actions, _ = agent.predict(np.zeros(50, int), action_masks=np.tile([0, 1, 1, 0], (50, 1)))
    assert set(map(tuple, actions.tolist())) == {(0, 1), (1, 0)}


def test_sb3s_callbacks_and_logger_work(tmp_path):
    agent = TabularQ("MlpPolicy", "CartPole-v1", seed=0)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(10**6, StopTrainingOnMaxEpisodes(6), log_interval=2)
    log = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True, deletechars="")
    assert log["time/episodes"].tolist() == [2, 4, 6]
    assert log["rollout/ep_len_mean"][-1] == pytest.approx(agent.num_timesteps / 6)


@pytest.mark.parametrize(
    ("space", "size"),
    [(spaces.MultiDiscrete([1000] * 4), "1,000,000,000,000"), (spaces.Box(0, 255, (80, 80), int), "10")],
)
def test_a_table_that_would_not_fit_is_refused_with_its_size_and_a_way_out(space, size):
    with pytest.raises(UserError, match=f"{size}.* states .* fewer columns or bins"):
        TabularQ("MlpPolicy", Treadmill(space))


def test_a_nan_reward_stops_learning_and_leaves_the_table_clean():
    agent = TabularQ("MlpPolicy", Treadmill(reward=np.nan))
    with pytest.raises(DivergenceError, match="reward at step 1"):
        agent.learn(10)
    assert agent.q_values.item() == 0


def test_what_a_table_cannot_do_is_refused():
    with pytest.raises(UserError, match="Discrete"):
        TabularQ("MlpPolicy", "Pendulum-v1")
    with pytest.raises(UserError, match="normalize"):
        TabularQ("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(UserError, match=r"shape \(4,\)"):
        TabularQ("MlpPolicy", "CartPole-v1").predict(np.zeros(8))
