import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from sb3_lab.algorithms.baselines.exact import exact_score
from sb3_lab.algorithms.baselines.q_table import NO_MASKS, choose_actions, q_learning_update
from sb3_lab.algorithms.baselines.random_agent import RandomAgent
from sb3_lab.algorithms.baselines.tabular import TabularQ
from sb3_lab.algorithms.baselines.value_iteration import ValueIteration
from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab.common.evaluation import evaluate_policy
from sb3_lab.errors import UserError
from tests.baselines.tasks import Corridor, Treadmill


def test_one_update_by_hand_ignores_illegal_and_terminal_futures():
    q = np.array([[1.0, 1.0, 1.0], [1e6, 4.0, 2.0]])
    masks = np.array([[False, True, True], [True, True, True], [False, False, False]])
    states, terminated = np.zeros(3, int), np.array([False, True, False])
    q_learning_update(q, states, np.arange(3), np.full(3, 3.0), states + 1, masks, terminated, 0.5, 0.25)
    assert q[0].tolist() == [1 + 0.25 * (3 + 0.5 * 4 - 1), 1.5, 1.5]


def test_lanes_in_the_same_state_all_count():
    q, same = np.zeros((1, 1)), np.zeros(3, int)
    q_learning_update(q, same, same, np.full(3, 8.0), same, NO_MASKS, np.ones(3, bool), 0.5, 0.5)
    assert q.item() == 7


def test_ties_and_exploration_are_spread_evenly_over_legal_actions():
    q, states, draws = np.array([[5.0, 9.0, 5.0, 0.0]]), np.zeros(6, int), np.tile(np.arange(6) / 6, (2, 1))
    masks = np.tile([True, False, True, True], (6, 1))
    assert choose_actions(q, states, masks, 0.0, draws).tolist() == [0, 0, 0, 2, 2, 2]
    assert choose_actions(q, states, masks, 1.0, draws).tolist() == [0, 0, 2, 2, 3, 3]
    assert choose_actions(q, states, masks, 0.5, draws).tolist() == [0, 0, 2, 2, 2, 2]


@pytest.mark.parametrize("learner", [TabularQ, ValueIteration])
def test_a_time_limit_is_not_learned_as_an_ending(learner):
    agent = learner("MlpPolicy", TimeLimit(Treadmill(), 5), gamma=0.9, seed=0).learn(1000)
    assert agent.q_values.item() == pytest.approx(10, abs=0.01)


@pytest.mark.parametrize("convention", ["observation", "info", "method"])
@pytest.mark.parametrize("learner", [TabularQ, ValueIteration])
def test_illegal_actions_are_never_played_and_their_high_values_never_leak(learner, convention):
    venv = make_vec_env(lambda: TimeLimit(Corridor(convention), 7), 4, seed=0)
    agent = learner("MlpPolicy", venv, gamma=0.5, initial_value=100, seed=0).learn(4000)
    assert agent.q_values[:4, 1] == pytest.approx([0.125, 0.25, 0.5, 1], abs=1e-3)
    assert evaluate_policy(agent, venv, 4) == (1, 0)


@pytest.mark.parametrize(
    ("env", "gamma", "stationary", "optimum"),
    [
        ("FrozenLake-v1", 0.99, 0.7402, 0.7442),
        ("FrozenLake8x8-v1", 0.99, 0.8630, 0.9132),
        ("FrozenLake8x8-v1", 0.999, 0.8857, 0.9132),
    ],
)
def test_value_iteration_gives_the_known_exact_scores(env, gamma, stationary, optimum):
    assert ValueIteration("MlpPolicy", env, gamma=gamma).learn(1).score() == pytest.approx(stationary, abs=5e-5)
    assert exact_score(None, env) == pytest.approx(optimum, abs=5e-5)


def test_state_values_on_a_lake_that_does_not_slip_are_powers_of_gamma():
    agent = ValueIteration("MlpPolicy", gym.make("FrozenLake-v1", is_slippery=False), gamma=0.5).learn(1)
    assert agent.state_values[[0, 4, 8, 9, 13, 14, 5]].tolist() == [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 0]
    assert (agent.score(time_limit=5), agent.score(time_limit=6)) == (0, 1)


def test_a_counted_model_comes_close_to_the_table():
    venv = make_vec_env("FrozenLake-v1", 32, seed=0)
    agent = ValueIteration("MlpPolicy", venv, use_table=False, initial_value=1, seed=0).learn(30_000)
    assert agent.score() > 0.72
    assert agent.state_values[0] == pytest.approx(0.542, abs=0.08)


def test_the_exact_score_of_random_play_agrees_with_playing():
    agent = RandomAgent("MlpPolicy", make_vec_env("FrozenLake-v1", 32, seed=0), seed=0)
    exact = exact_score(agent, "FrozenLake-v1")
    assert exact == exact_score(np.full((16, 4), 0.25), agent.get_env())
    assert evaluate_policy(agent, agent.get_env(), 4000)[0] == pytest.approx(exact, abs=0.006)


def test_taxi_is_planned_and_scored_with_its_masks():
    env = gym.make(next(name for name in gym.registry if name.startswith("Taxi")))
    agent = ValueIteration("MlpPolicy", env, seed=0).learn(200)
    assert agent.score() == pytest.approx(exact_score(None, env)) == pytest.approx(7.93)


@pytest.mark.parametrize(
    ("policy", "env", "named"),
    [
        (None, "CartPole-v1", "transition table"),
        (None, "CliffWalking-v1", "time_limit"),
        ([9] * 16, "FrozenLake-v1", "16"),
    ],
)
def test_what_cannot_be_scored_exactly_is_refused(policy, env, named):
    with pytest.raises(UserError, match=named):
        exact_score(policy, env)


def test_q_learning_beats_the_published_table_on_the_lake():
    venv = make_vec_env("FrozenLake-v1", 32, seed=0)
    agent = TabularQ("MlpPolicy", venv, initial_value=1, exploration_initial_eps=0.3, seed=0).learn(50_000)
    assert exact_score(agent, venv) > 0.7
