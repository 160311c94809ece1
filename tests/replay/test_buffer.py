import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.errors import DivergenceError, UserError
from tests.replay.buffers import add_counted, counting_buffer, filled
from tests.replay.test_frames import Static, record

KEYED = spaces.Dict(count=spaces.Box(0, 99, (2,), np.int64), kept=spaces.MultiBinary(3), real=spaces.Box(-9, 9, (2, 2)))


@pytest.mark.parametrize(("space", "keys"), [(spaces.Box(-9, 9, (3,), np.float64), None), (KEYED, ["count", "real"])])
def test_samples_are_normalised_as_vec_normalize_would(space, keys):
    raw = DummyVecEnv([lambda: Static(space)] * 2)
    env = VecNormalize(raw, clip_obs=1.2, norm_obs_keys=keys)
    buffer = ReplayBuffer(40, space, raw.action_space, "cpu", 2)
    record(env, 20)
    record(raw, 20, buffer)
    drawn = buffer.sample(30, env)
    for name in ("observations", "next_observations"):
        expected, got = env.normalize_obs(getattr(buffer, name)), getattr(drawn, name)
        for want, have in [(expected[key], got[key]) for key in got] if keys else [(expected, got)]:
            assert have.numpy().dtype == want.dtype
            np.testing.assert_allclose(have, want[drawn.indices // 2, drawn.indices % 2], atol=1e-6)


def test_each_reward_of_a_window_is_normalised_and_clipped_before_the_sum():
    buffer = counting_buffer(2, n_steps=2, gamma=0.5)
    env = VecNormalize(DummyVecEnv([lambda: Static(buffer.observation_space)]), norm_obs=False, clip_reward=3)
    env.ret_rms.var = 4.0
    add_counted(buffer, 0, reward=2)
    add_counted(buffer, 1, reward=100)
    assert set(buffer.sample(20, env).rewards.ravel().tolist()) == {1 + 0.5 * 3, 3}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_observation_is_named_and_not_stored(dtype, bad):
    space = spaces.Dict(cell=spaces.Discrete(2), speed=spaces.Box(-np.inf, np.inf, (3,), dtype))
    buffer = ReplayBuffer(4, space, spaces.Discrete(2), n_envs=2)
    good = {"cell": np.array([-1, -1]), "speed": np.full((2, 3), np.finfo(dtype).min)}
    rest = (np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    buffer.add(good, good, *rest)
    with pytest.raises(DivergenceError, match=r"Environment 1 .* observation 'speed'"):
        buffer.add(good, good | {"speed": np.array([[0, 0, 0], [0, 0, bad]])}, *rest)
    assert buffer.size() == 1


def test_a_non_finite_reward_is_named():
    with pytest.raises(DivergenceError, match="reward"):
        add_counted(counting_buffer(4), 0, reward=np.nan)


@pytest.mark.parametrize(
    "settings", [{"n_steps": 0}, {"gamma": 9.9}, {"alpha": np.nan}, {"ending_share": 0.6, "reward_share": 0.6}]
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        counting_buffer(4, **settings)


def test_misuse_gets_a_clear_error():
    with pytest.raises(UserError, match="empty"):
        counting_buffer(4).sample(1)
    with pytest.raises(UserError, match="another buffer"):
        filled(4).draw_into(filled(4).new_batch(1))
    with pytest.raises(UserError, match="next_masks"):
        filled(4, mask_size=2)
    with pytest.raises(UserError, match="FlattenObservation"):
        ReplayBuffer(4, spaces.Tuple([spaces.Discrete(2)]), spaces.Discrete(2))


def test_samples_do_not_change_when_more_are_drawn():
    buffer = filled(100)
    first = buffer.sample(8)
    kept = first.observations.clone()
    buffer.sample(8)
    assert first.observations.equal(kept)


def test_sb3s_own_dqn_learns_from_it_with_its_own_gamma_and_saves_it(tmp_path):
    model = sb3.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, buffer_size=200, seed=0).learn(120)
    assert model._n_updates > 0
    assert model.replay_buffer.sample(1).discounts is None
    before = model.replay_buffer.observations
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(model.replay_buffer.observations, before)


def test_sb3s_own_dqn_cannot_use_priorities_and_is_told_so():
    replay = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"prioritized": True}, "buffer_size": 200}
    with pytest.raises(UserError, match=r"sb3_lab\.DQN"):
        sb3.DQN("MlpPolicy", "CartPole-v1", gradient_steps=70, **replay).learn(120)
