"""Every way to ask a normalising agent for an action takes the same raw observations."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecCheckNan, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

import sb3_lab
from sb3_lab import stock
from sb3_lab.common.normalization.extractors import is_statistic
from sb3_lab.config.presets import build_config
from sb3_lab.errors import UserError
from sb3_lab.runs.factory.building import make_env

OFF_POLICY = {"buffer_size": 200, "learning_starts": 20, "batch_size": 16, "train_freq": 4}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
LEARNERS = {
    "dqn": (sb3_lab.DQN, "CartPole-v1", OFF_POLICY | {"target_update_interval": 8}),
    "ddpg": (sb3_lab.DDPG, "Pendulum-v1", OFF_POLICY),
    "ppo": (stock.PPO, "Pendulum-v1", ON_POLICY),
    "maskable-ppo": (stock.MaskablePPO, "CartPole-v1", ON_POLICY),
    "qrdqn": (stock.QRDQN, "CartPole-v1", OFF_POLICY | {"target_update_interval": 8}),
    "td3": (sb3_lab.TD3, "Pendulum-v1", OFF_POLICY),
    "stock-sac": (stock.SAC, "Pendulum-v1", OFF_POLICY),
    "sac": (sb3_lab.SAC, "Pendulum-v1", OFF_POLICY),
}


def environments(env_id, factor=1.0, keyed=False, masked=False):
    def wrap(env):
        space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda seen: seen * np.float32(factor), space)
        if keyed:
            both = gym.spaces.Dict(state=space, side=gym.spaces.Discrete(2))
            env = gym.wrappers.TransformObservation(env, lambda seen: {"state": seen, "side": int(seen[0] > 0)}, both)
        return ActionMasker(env, lambda _: np.ones(2, bool)) if masked else env

    return sb3_lab.make_vec_env(env_id, 2, 0, wrapper_class=wrap)


def make(name, factor=1.0, keyed=False, policy=None, env=None, policy_kwargs=None, **settings):
    cls, env_id, usual = LEARNERS[name]
    return cls(
        policy or ("MultiInputPolicy" if keyed else "MlpPolicy"),
        env or environments(env_id, factor, keyed, masked=name == "maskable-ppo"),
        seed=0,
        policy_kwargs={"net_arch": [16], **(policy_kwargs or {})},
        **usual | {"normalize_observations": True} | settings,
    )


def weights(agent):
    return {name: value for name, value in agent.policy.state_dict().items() if not is_statistic(name)}


def config(algo="dqn", env="CartPole-v1", **settings):
    small = {"buffer_size": 200, "learning_starts": 20} if algo == "dqn" else ON_POLICY
    return build_config(None, algo, env, small | settings)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("name", LEARNERS)
def test_units_change_nothing_that_is_learned(name, keyed):
    """Powers of two scale floats exactly."""
    small, large = (make(name, factor, keyed).learn(96) for factor in (2.0**-20, 2.0**10))
    torch.testing.assert_close(weights(small), weights(large), rtol=0, atol=0)
    assert small.observation_normalizer.parts[0].scale.min() > 2.0**15


@pytest.mark.parametrize("name", LEARNERS)
def test_the_policy_computes_what_a_plain_one_does_on_standardised_observations(name, tmp_path):
    agent, plain = make(name, 100).learn(96), make(name, normalize_observations=False)
    plain.policy.load_state_dict(weights(agent))
    part = agent.observation_normalizer.parts[0]
    scores = np.random.default_rng(0).normal(size=(200, *part.center.shape)).astype(np.float32) * 2
    raw, expected = scores / part.scale.numpy() + part.center.numpy(), plain.predict(scores, deterministic=True)[0]
    assert len(np.unique(expected)) > 1

    agent.save(tmp_path / "agent")
    agent.policy.save(tmp_path / "policy")
    files = type(agent).load(tmp_path / "agent"), sb3_lab.load(tmp_path / "agent")
    policies = agent.policy, type(agent.policy).load(tmp_path / "policy"), copy.deepcopy(files[0].policy)
    started = make(name)
    started.warm_start(tmp_path / "agent")
    for asked in (agent, started, *files, *policies):
        np.testing.assert_allclose(asked.predict(raw, deterministic=True)[0], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_networks_their_targets_and_their_traces_take_raw_observations():
    agent = make("dqn", 100, learning_starts=1000).learn(64)
    seen = agent.replay_buffer.observations[:32].reshape(-1, 4)
    part, raw = agent.observation_normalizer.parts[0], torch.tensor(seen)
    expected = agent.q_net.q_net((raw - part.center) * part.scale)
    exported = torch.export.export(agent.q_net, (raw * 0,)).module()
    made_later = agent.policy.make_q_net()
    made_later.q_net.load_state_dict(agent.q_net.q_net.state_dict())
    for network in (agent.q_net, agent.q_net_target, made_later, exported):
        torch.testing.assert_close(network(raw), expected)
    np.testing.assert_allclose(part.center, seen.mean(0), atol=0.2 * seen.std(0).max())


def test_a_users_extractor_keeps_its_class_and_gets_standardised_inputs():
    class Recording(BaseFeaturesExtractor):
        def __init__(self, space, width):
            super().__init__(space, width)

        def forward(self, observations):
            self.seen = observations
            return observations

    chosen = {"features_extractor_class": Recording, "features_extractor_kwargs": {"width": 3}}
    agent = make("td3", 1000, policy_kwargs=chosen).learn(96)
    for network in (agent.actor, agent.critic, agent.actor_target, agent.critic_target):
        assert type(network.features_extractor) is Recording
        assert 0.5 < network.features_extractor.seen.std() < 2
    assert agent.policy_kwargs["features_extractor_kwargs"] == {"width": 3}


def test_a_policy_that_goes_round_its_extractor_is_refused():
    class Direct(QNetwork):
        def forward(self, obs):
            return self.q_net(obs)

    class Policy(DQNPolicy):
        network = QNetwork

        def make_q_net(self):
            return self.network(**self._update_features_extractor(self.net_args))

    assert make("dqn", policy=Policy).learn(32).observation_normalizer.parts[0].center.any()
    Policy.network = Direct
    with pytest.raises(UserError, match="does not pass observations through a features extractor"):
        make("dqn", policy=Policy)


def test_ppo_trains_on_a_rollout_with_the_statistics_that_collected_it():
    class Checked(stock.PPO):
        def train(self):
            rollout = next(self.rollout_buffer.get())
            values, log_probs, _ = self.policy.evaluate_actions(rollout.observations, rollout.actions)
            torch.testing.assert_close((values[:, 0], log_probs), (rollout.old_values, rollout.old_log_prob))
            centers.append(self.observation_normalizer.parts[0].center.tolist())
            super().train()

    centers = []
    agent = Checked("MlpPolicy", environments("Pendulum-v1", 100), normalize_observations=True, **ON_POLICY).learn(96)
    assert len({*map(tuple, centers), tuple(agent.observation_normalizer.parts[0].center.tolist())}) == 4


def test_a_callback_of_an_on_policy_learner_still_sees_and_stops_it():
    class Stop(BaseCallback):
        def _on_step(self):
            return self.locals["new_obs"].shape == (2, 3) and self.num_timesteps < 40

    assert make("ppo").learn(1000, Stop()).num_timesteps == 40


@pytest.mark.filterwarnings("ignore:Any state of TransformObservation")
@pytest.mark.parametrize("name", ["dqn", "sac", "ppo"])
def test_resuming_is_exact(name):
    first, second = make(name).learn(64), make(name)
    state = copy.deepcopy(first.get_state())
    first.learn(64, reset_num_timesteps=False)
    assert second.set_state(state)
    second.learn(64, reset_num_timesteps=False)
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Training and eval env are not of the same type")
@pytest.mark.parametrize("callback_class", [EvalCallback, sb3_lab.EvalCallback])
def test_the_setting_needs_nothing_round_the_environment_that_evaluates(callback_class):
    agent = sb3_lab.build(config(normalize=True), seed=0)
    callback = callback_class(sb3_lab.make_vec_env("CartPole-v1", seed=1), eval_freq=40, verbose=0)
    agent.learn(40, callback)
    earlier = evaluate_policy(agent, sb3_lab.make_vec_env("CartPole-v1", seed=1), 5)[0]
    assert callback.last_mean_reward == earlier


def test_the_setting_scales_rewards_as_vec_normalize_does_and_the_agent_takes_that_along(tmp_path):
    settings = config("ppo", "Pendulum-v1", normalize={"clip_reward": 2, "clip_obs": 5}, gamma=0.5, frame_stack=2)
    ours = make_env(settings, seed=0)
    theirs = VecNormalize(make_env(settings, seed=0, training=False), gamma=0.5, clip_reward=2)
    ours.reset(), theirs.reset()
    for _ in range(20):
        (seen, reward, *_), (_, expected, *_) = (env.step(np.ones((1, 1), np.float32)) for env in (ours, theirs))
        assert (reward, seen.tolist()) == (expected, theirs.get_original_obs().tolist())

    agent = sb3_lab.build(settings, seed=0).learn(32)
    agent.save(tmp_path / "agent")
    stock.PPO.load(tmp_path / "agent").save(tmp_path / "agent")
    loaded = stock.PPO.load(tmp_path / "agent", make_env(settings, training=False))
    assert (loaded.env.ret_rms.var, loaded.env.gamma) == (agent.env.ret_rms.var, 0.5)
    assert loaded.observation_normalizer.parts[0].clip == 5
    with pytest.raises(UserError, match="normalises observations itself"):
        loaded.set_env(theirs)


def test_a_listed_vec_normalize_is_carried_along_or_refused():
    listed = {"stable_baselines3.common.vec_env.VecNormalize": {"clip_obs": 3}}
    agent = sb3_lab.build(config(vec_env_wrapper=listed), seed=0)
    assert (agent.observation_normalizer.parts[0].clip, agent.env.norm_obs, agent.env.norm_reward) == (3, False, True)
    for settings in (
        {"vec_env_wrapper": listed, "frame_stack": 2},
        {"vec_env_wrapper": listed, "normalize": True},
        {"env_wrapper": "gymnasium.wrappers.NormalizeObservation"},
    ):
        with pytest.raises(UserError, match="would not reach evaluation"):
            sb3_lab.build(config(**settings))


class Whitening(VecNormalize):
    pass


class VecNormalizeNothing(VecCheckNan):
    pass


@pytest.mark.parametrize("setting", ["env_wrapper", "vec_env_wrapper"])
def test_a_listed_vec_normalize_is_known_by_its_class_under_either_setting(setting):
    def default_with(wrapper):
        return sb3_lab.preset(
            "sac", "gymnasium.envs.classic_control:PendulumEnv", params={setting: wrapper, "buffer_size": 8}
        )

    assert sb3_lab.build(default_with({VecNormalize: {"clip_obs": 3}})).observation_normalizer.parts[0].clip == 3
    assert default_with(Whitening).normalize is None
    assert default_with(VecNormalizeNothing).normalize.norm_obs
    assert default_with({VecNormalize: {"norm_obs": False}}).normalize.norm_obs


@pytest.mark.parametrize("partial", [False, True])
def test_weights_never_meet_observations_in_other_units(partial, tmp_path):
    def agent(kind):
        env = VecNormalize(environments("CartPole-v1")) if kind == "wrapped" else None
        return make("dqn", env=env, normalize_observations=kind == "own")

    for kind in ("raw", "own", "wrapped"):
        agent(kind).learn(16).save(tmp_path / kind)
    sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, policy_kwargs={"net_arch": [16]}).save(tmp_path / "stock")
    for pair in ("raw own", "raw wrapped", "own raw", "own wrapped", "wrapped raw", "stock own"):
        source, target = pair.split()
        with pytest.raises(UserError, match="normalize: "):
            agent(target).warm_start(tmp_path / source, partial)
    own, saved = agent("own"), sb3_lab.DQN.load(tmp_path / "wrapped")
    own.warm_start(tmp_path / "wrapped", partial)
    raw = np.float32([[0.1, -0.2, 0.05, 0.3]])
    scaled = saved.get_vec_normalize_env().normalize_obs(raw)
    torch.testing.assert_close(own.q_net(torch.tensor(raw)), saved.q_net(torch.tensor(scaled)))


def test_statistics_that_training_went_on_without_are_not_saved_again(tmp_path):
    make("dqn", env=VecNormalize(environments("CartPole-v1")), normalize_observations=False).save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="trained behind a VecNormalize"):
        sb3_lab.DQN.load(tmp_path / "agent", environments("CartPole-v1")).save(tmp_path / "agent")
    assert sb3_lab.load(tmp_path / "agent").observation_normalizer is None


def test_the_switch_is_checked():
    with pytest.raises(UserError, match="True, False or a dict"):
        make("dqn", normalize_observations={"clip_obs": 5})
    agent = make("dqn", normalize_observations=False)
    agent.normalize_observations = True
    with pytest.raises(UserError, match="cannot be switched"):
        agent.learn(1)
