import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import evaluation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.masks import FlatActions, MaskReader, sample_legal_actions
from tests.learners.tasks import SMALL, SWITCHES, Crossed, OneState, Strict, policy_for, weights

CONVENTIONS = ["observation", "method", "info"]


def strict_lanes(convention, lanes=3):
    return make_vec_env(lambda: Strict(convention), lanes, seed=0)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_an_environment_that_raises_on_illegal_moves_survives_training_and_evaluation(convention):
    env = strict_lanes(convention)
    model = sb3_lab.DQN(policy_for(env), env, 1e-2, gamma=0.5, train_freq=1, exploration_final_eps=0.3, **SMALL)
    callback = sb3_lab.EvalCallback(strict_lanes(convention), eval_freq=100, deterministic=False, verbose=0)
    model.learn(900, callback)
    score, _ = sb3_lab.evaluate_policy(model, Monitor(Strict(convention)), 200)
    assert score == pytest.approx(4 * 3, abs=0.6)  # the larger of two of 0..4 averages 3
    assert callback.best_mean_reward > 0


def test_sb3s_own_evaluation_works_with_the_mask_in_the_observation():
    model = sb3_lab.DQN("MultiInputPolicy", Strict("observation"), **SMALL).learn(50)
    for agent in (model, model.policy):
        assert evaluation.evaluate_policy(agent, Monitor(Strict("observation")), deterministic=False)[0] > 0


def test_the_evaluation_callback_passes_masks_through_a_normaliser(tmp_path):
    model = sb3_lab.DQN("MlpPolicy", VecNormalize(strict_lanes("info")), **SMALL)
    held_out = VecNormalize(strict_lanes("info"), training=False)
    model.learn(60, sb3_lab.EvalCallback(held_out, eval_freq=10, best_model_save_path=str(tmp_path), verbose=0))
    np.testing.assert_array_equal(held_out.obs_rms.mean, model.get_vec_normalize_env().obs_rms.mean)
    assert sb3_lab.DQN.load(tmp_path / "best_model").mask_source == "info"


@pytest.mark.parametrize("convention", ["method", "info"])
def test_a_truncated_episode_is_bootstrapped_with_its_own_last_mask(convention):
    model = sb3_lab.DQN("MlpPolicy", strict_lanes(convention), n_steps=2, **SMALL).learn(120)
    batch = model.replay_buffer.sample(500)
    assert torch.equal(batch.next_masks, batch.next_observations.bool())


@pytest.mark.parametrize("convention", ["method", "info"])
def test_a_model_trained_with_masks_refuses_to_predict_without(convention, tmp_path):
    sb3_lab.DQN("MlpPolicy", Strict(convention), **SMALL).learn(30).save(tmp_path / "agent")
    model = sb3_lab.DQN.load(tmp_path / "agent")
    with pytest.raises(UserError, match="action_masks="):
        model.predict(np.zeros(5))
    assert model.predict(np.zeros(5), action_masks=[0, 0, 0, 1, 0])[0] == 3


def test_a_run_with_masks_in_info_resumes():
    stopped = sb3_lab.DQN("MlpPolicy", Strict("info"), **SMALL).learn(40)
    resumed = sb3_lab.DQN("MlpPolicy", Strict("info"), **SMALL)
    resumed.set_state(stopped.get_state())
    assert resumed.learn(40, reset_num_timesteps=False).replay_buffer.size() == 80


def one_transition_model(switch, next_mask, done=False):
    model = sb3_lab.DQN("MlpPolicy", Strict("method"), **SMALL, **({switch: True} if switch else {})).learn(1)
    model.replay_buffer.reset()
    state = np.ones((1, 5), np.float32)
    model.replay_buffer.add(state, state, np.array([0]), np.ones(1), np.array([done]), [{}], np.array([next_mask]))
    return model


@pytest.mark.parametrize("switch", [None, *SWITCHES])
def test_a_huge_value_on_an_illegal_next_action_does_not_move_the_target(switch):
    results = []
    for boost in (0.0, 1e6):
        model = one_transition_model(switch, [True, True, False, False, False])
        for network in (model.q_net, model.q_net_target):
            extra = torch.zeros(5, network.head.atoms)
            extra[4, -1] = boost
            network.outputs = lambda obs, outputs=network.outputs, extra=extra: outputs(obs) + extra
        model.train(1, 4)
        results.append(weights(model))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("switch", [None, *SWITCHES])
def test_an_all_false_terminal_mask_keeps_the_loss_finite(switch):
    model = one_transition_model(switch, [False] * 5, done=True)
    model.train(2, 4)
    assert 0 < model.logger.name_to_value["train/loss"] < 100


def test_a_truncation_whose_mask_was_lost_teaches_nothing():
    model = one_transition_model(None, [False] * 5)
    before = weights(model)
    model.train(1, 4)
    np.testing.assert_array_equal(weights(model), before)


def test_factors_are_masked_jointly():
    env = Crossed()
    model = sb3_lab.DQN("MlpPolicy", env, 1e-2, gamma=0.5, **SMALL).learn(400)
    assert env.played == {(0, 1), (1, 0)}
    assert model.predict(np.ones(1), deterministic=True, action_masks=env.action_masks())[0].tolist() == [1, 0]


def test_masks_of_one_factor_after_another_are_joined():
    joint = FlatActions(spaces.MultiDiscrete([2, 3])).to_joint_masks([0, 1, 1, 0, 1], n_envs=1)
    assert joint.astype(int).tolist() == [[0, 0, 0, 1, 0, 1]]


def test_random_actions_are_uniform_over_the_legal_ones():
    masks = np.tile([[True, False, True, True], [False, True, False, False]], (6000, 1))
    actions = sample_legal_actions(np.random.default_rng(0), masks)
    np.testing.assert_allclose(np.bincount(actions[::2]) / 6000, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.02)
    assert (actions[1::2] == 1).all()


@pytest.mark.parametrize(("mask", "cause"), [([1, 0], "each of the 5 actions"), ([0] * 5, "no legal action")])
def test_a_bad_mask_stops_training_with_its_cause(mask, cause):
    env = Strict("method")
    env.action_masks = lambda: np.array(mask)
    with pytest.raises(UserError, match=cause):
        sb3_lab.DQN("MlpPolicy", env, **SMALL).learn(10)


def test_reading_masks_leaves_set_attr_working():
    env = Strict("method")
    venv = DummyVecEnv([lambda: env])
    MaskReader(venv)
    venv.set_attr("difficulty", 3)
    assert env.difficulty == 3


def test_an_environment_without_masks_has_none():
    venv = DummyVecEnv([lambda: gym.make("CartPole-v1")])
    assert MaskReader(venv).current(venv.reset()) is None


def test_the_target_obeys_masks_of_one_factor_after_another_in_the_observation():
    space = spaces.Dict(action_mask=spaces.MultiBinary(5))
    observation = {"action_mask": np.array([0, 1, 1, 0, 0], np.int8)}  # allows only (1, 0)
    env = gym.wrappers.TransformObservation(OneState(spaces.MultiDiscrete([2, 3])), lambda _: observation, space)
    model = sb3_lab.DQN("MultiInputPolicy", env, gamma=0.5, loss="mse", progress_states=4, **SMALL).learn(20)
    value = model.q_net(model.policy.obs_to_tensor(observation)[0])[0, 3].item()
    model.train(1, 4)
    assert model.logger.name_to_value["train/loss"] == pytest.approx((1 + 0.5 * value - value) ** 2)
    assert model.logger.name_to_value["train/mean_max_q"] == pytest.approx(value)
    assert model.policy.predict(observation)[0].tolist() == [1, 0]


@pytest.mark.parametrize(("before", "after"), [(None, "method"), (None, "info"), ("method", None)])
def test_a_model_follows_the_masks_of_each_environment_that_it_is_given(before, after):
    def make(convention):
        env = Strict(convention)
        if convention is None:
            env.step = lambda action: Strict.step(env, env.mask.argmax())
        return env

    model = sb3_lab.DQN("MlpPolicy", make(before), **SMALL).learn(24)
    model.set_env(make(after))
    with pytest.warns(UserWarning, match="starts empty"):
        batch = model.learn(24).replay_buffer.sample(100)
    assert model.mask_source == after
    assert torch.equal(batch.next_masks, batch.next_observations.bool()) if after else batch.next_masks is None
