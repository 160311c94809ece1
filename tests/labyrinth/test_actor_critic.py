import gymnasium as gym
import numpy as np
import pytest
import torch

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.games.labyrinth.opponents import _to_player


def build_agent(**params):
    return sb3_lab.build(sb3_lab.preset("maskable-ppo", "Labyrinth5x5-v0", params=params), seed=0)


@pytest.mark.parametrize("players", [1, 3])
def test_logits_and_values_match_the_move_network_on_unprocessed_observations(players):
    policy = build_agent(env_kwargs={"players": players}).policy.requires_grad_(False)
    observations = gym.make_vec("Labyrinth5x5-v0", 20, players=players).reset(seed=0)[0]
    tensors = policy.obs_to_tensor(observations)[0]
    scores = policy.features_extractor.network(tensors)
    torch.testing.assert_close(policy.get_distribution(tensors).distribution.probs, scores.softmax(1))
    expected_values = [row[mask > 0].mean() for row, mask in zip(scores, tensors["action_mask"], strict=True)]
    torch.testing.assert_close(policy.predict_values(tensors).flatten(), torch.stack(expected_values))


def test_a_short_run_beats_greedy_and_loads_with_the_same_actions(tmp_path):
    model = build_agent().learn(3_072)
    model.save(tmp_path / "agent")
    loaded, observations = sb3_lab.load(tmp_path / "agent.zip"), gym.make_vec("Labyrinth5x5-v0", 20).reset(seed=1)[0]
    np.testing.assert_array_equal(*(agent.predict(observations, deterministic=True)[0] for agent in (model, loaded)))
    assert play_match(_to_player(loaded), _to_player("greedy"), 200, 0, Rules(5)).won.mean() > 0.6


@pytest.mark.parametrize(
    ("params", "expected_error"),
    [
        ({"env_kwargs": {"action_mode": "phased"}}, "scores whole moves"),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "vf": [8]}}}, "a list as net_arch"),
        ({"normalize": True}, "must not be normalised"),
    ],
)
def test_unsupported_settings_raise(params, expected_error):
    with pytest.raises(UserError, match=expected_error):
        build_agent(**params).learn(256)


@pytest.mark.parametrize(("name", "policy"), [("DQN", "LabyrinthActorCriticPolicy"), ("PPO", "LabyrinthPolicy")])
def test_a_policy_for_another_algorithm_raises(name, policy):
    with pytest.raises(UserError, match=f"policy={policy} is (not )?an actor-critic policy"):
        getattr(sb3_lab, name)(policy, gym.make("Labyrinth5x5-v0"))
