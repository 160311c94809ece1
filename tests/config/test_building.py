import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise

from sb3_lab import build, preset
from sb3_lab.common.envs.vec_env import SimulatorVecEnv
from sb3_lab.config.presets import build_config
from sb3_lab.errors import UserError
from sb3_lab.runs.factory.building import make_callbacks, make_env
from sb3_lab.runs.factory.env_stack import EVALUATION_STEP_LIMIT


def bare(algo, env, **settings):
    return build_config(None, algo, env, settings)


def first_reward(env):
    env.reset()
    return env.step(np.zeros(env.num_envs, dtype=int))[1][0]


def test_names_become_classes_and_schedules():
    kwargs = "dict(net_arch=[7], activation_fn=nn.ELU, optimizer_class=th.optim.SGD)"
    agent = build(bare("ppo", "CartPole-v1", policy_kwargs=kwargs, learning_rate="lin_0.01", n_envs=3), seed=0)
    linear, activation = agent.policy.mlp_extractor.policy_net
    assert (linear.out_features, type(activation), type(agent.policy.optimizer)) == (7, torch.nn.ELU, torch.optim.SGD)
    assert [agent.lr_schedule(left) for left in (1, 0.25, 0)] == pytest.approx([0.01, 0.0025, 0])
    assert agent.n_envs == 3


def test_a_seed_gives_the_same_weights_and_another_does_not():
    config = bare("ppo", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1)
    first, again, other = (build(config, seed).learn(16).policy.parameters_to_vector() for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("env", "extractor"),
    [
        ("Blackjack-v1", "FlattenExtractor"),
        ("Labyrinth5x5-v0", "CombinedExtractor"),
        ("FlappyBirdPixels-v0", "NatureCNN"),
    ],
)
def test_without_a_preset_the_policy_fits_the_observations(env, extractor):
    agent = build(bare("ppo", env, n_steps=64))
    assert type(agent.policy.features_extractor).__name__ == extractor


@pytest.mark.parametrize("algo", ["ddpg", "td3"])
def test_a_deterministic_actor_gets_noise_by_default(algo):
    assert isinstance(build(bare(algo, "Pendulum-v1", buffer_size=10)).action_noise, NormalActionNoise)
    noise = build(
        bare(algo, "Pendulum-v1", buffer_size=10, noise_type="ornstein-uhlenbeck", noise_std=0.5)
    ).action_noise
    assert (type(noise), noise._sigma.tolist()) == (OrnsteinUhlenbeckActionNoise, [0.5])


@pytest.mark.parametrize(
    ("algo", "env", "settings", "cause"),
    [
        ("dqn", "Pendulum-v1", {}, "needs Discrete or MultiDiscrete actions, but those of Pendulum-v1 are Box.*ddpg"),
        ("ddpg", "CartPole-v1", {}, "needs Box actions.*Discrete.*dqn"),
        ("maskable-ppo", "CartPole-v1", {}, r"needs action_masks\(\)"),
        ("maskable-ppo", "Labyrinth5x5-v0", {"env_kwargs.action_mode": "factored"}, "flat or phased"),
        ("ppo", "CartPole-v1", {"policy": "MLPpolicy"}, "Did you mean 'MlpPolicy'"),
        ("ppo", "CartPole-v1", {"policy_kwargs.net_ach": [8]}, "Did you mean 'net_arch'"),
        ("ppo", "CartPole-v1", {"policy_kwargs.activation_fn": "nn.Relu"}, "Relu"),
        ("ppo", "CartPole-v1", {"env_kwargs.gravity": 1}, "gravity"),
        (
            "ppo",
            "CartPole-v1",
            {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_steps": 1}}},
            "max_episode_steps",
        ),
        ("ppo", "CartPole-v1", {"env_wrapper": "collections.Counter"}, "cannot serve as"),
    ],
)
def test_settings_that_cannot_be_built_are_refused_with_the_cause(algo, env, settings, cause):
    with pytest.raises(UserError, match=cause):
        build(bare(algo, env, **settings))


def test_a_function_named_as_a_callback_is_not_called(tmp_path):
    config = bare("ppo", "CartPole-v1", callback={"os.mkdir": {"path": str(tmp_path / "marker")}})
    with pytest.raises(UserError, match="mkdir"):
        make_callbacks(config)
    assert not any(tmp_path.iterdir())


def test_evaluation_leaves_out_training_only_wrappers(write, import_marker):
    path = write("""
        own_module:Own-v0:
          env_wrapper:
            - own_module.Scaled
            - own_module.Shaped: {factor: 5}
    """)
    config = preset("ppo", conf=path)
    assert (first_reward(make_env(config)), first_reward(make_env(config, training=False))) == (10, 2)


def test_our_games_stay_batched_unless_a_wrapper_needs_single_environments():
    batched = bare("ppo", "FlappyBird-v0", env_wrapper={"sb3_lab.wrappers.ObservationNoise": {"std": 0.1}})
    single = batched.changed(env_wrapper={"sb3_lab.wrappers.FrameSkip": {"skip": 2}})
    assert isinstance(make_env(batched).unwrapped, SimulatorVecEnv)
    assert first_reward(make_env(single)) == pytest.approx(2 * first_reward(make_env(batched)))


def test_evaluation_has_its_own_keywords_and_always_a_time_limit():
    config = bare("ppo", "CliffWalking-v1", env_kwargs={"is_slippery": True}, eval_env_kwargs={"is_slippery": False})
    training, evaluation = (make_env(config, training=flag).get_attr("spec")[0] for flag in (True, False))
    assert (training.max_episode_steps, evaluation.max_episode_steps) == (None, EVALUATION_STEP_LIMIT)
    assert (training.kwargs["is_slippery"], evaluation.kwargs["is_slippery"]) == (True, False)


def test_quoted_keywords_take_the_type_that_the_constructor_asks_for():
    keywords = {"is_slippery": "false", "map_name": "8x8", "max_episode_steps": 1e3}
    limit = {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": "7"}}
    env = make_env(bare("ppo", "FrozenLake-v1", env_kwargs=keywords, env_wrapper=limit))
    assert (len(env.get_attr("P")[0][0][0]), env.get_attr("nrow"), env.get_attr("_max_episode_steps")) == (1, [8], [7])


def test_atari_is_evaluated_on_whole_games_with_true_scores():
    pytest.importorskip("ale_py")
    config = preset("ppo", "BreakoutNoFrameskip-v4")
    for training in (True, False):
        env = make_env(config, 1, training=training)
        assert env.env_is_wrapped(ClipRewardEnv) == env.env_is_wrapped(EpisodicLifeEnv) == [training]
        assert env.observation_space.shape == (4, 84, 84)


def test_an_image_too_small_for_the_usual_convolutions_gets_dense_layers(monkeypatch):
    def grid(render_mode=None):
        space = gym.spaces.Box(0, 255, (7, 7, 3), np.uint8)
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda _: space.sample(), space)

    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", grid))
    assert build(bare("dqn", "Grid-v0", buffer_size=10)).q_net.q_net[0].in_features == 7 * 7 * 3
    convolving = build(bare("dqn", "Grid-v0", buffer_size=10, policy="CnnPolicy"))
    assert convolving.q_net.features_extractor.cnn[0].kernel_size == (3, 3)
