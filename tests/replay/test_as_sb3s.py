"""SB3's attributes and hooks of a buffer, against SB3's own buffer given the same transitions."""

import copy
import pickle

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

import sb3_lab
from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.common.utils.memory import ignore_memory_pressure
from sb3_lab.errors import UserError

SPACE = spaces.Box(0, 999, (2, 3))
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def fed(cls, steps=5, size=16, n_envs=2, space=SPACE, **kwargs):
    buffer = cls(size, space, spaces.Discrete(99), "cpu", n_envs, **kwargs)
    return feed(buffer, range(steps))


def feed(buffer, steps):
    for step in steps:
        numbers = np.arange(buffer.n_envs) + step * buffer.n_envs
        seen = numbers[:, None, None] + np.arange(6).reshape(2, 3)
        pair = [{"x": item} for item in (seen, seen + 2)] if isinstance(buffer.obs_shape, dict) else (seen, seen + 2)
        infos = [{"TimeLimit.truncated": number % 6 == 0} for number in numbers]
        buffer.add(*pair, numbers, numbers, numbers % 3 == 0, infos)
    return buffer


MASK = np.arange(16).reshape(8, 2) % 3 == 0
INDICES = [3, -1, np.s_[:], np.s_[1:7:2, 1], np.s_[[4, 0], [1, 0], :], np.s_[..., 1], MASK, MASK[:, 0], np.s_[2, 1, 0]]


@pytest.mark.parametrize("steps", [0, 5, 11])
@pytest.mark.parametrize("name", ARRAYS)
def test_each_array_reads_as_sb3s(name, steps):
    extras, theirs = getattr(fed(ReplayBuffer, steps), name), getattr(fed(buffers.ReplayBuffer, steps), name)
    assert (extras.shape, extras.dtype, len(extras)) == (theirs.shape, theirs.dtype, len(theirs))
    for read in (np.array, copy.deepcopy, lambda it: it.mean(axis=0), lambda it: it * 2 == it, list):
        np.testing.assert_array_equal(read(extras), read(theirs), strict=True)
    for index in INDICES if "observations" in name else ():
        np.testing.assert_array_equal(extras[index], theirs[index], strict=True)


def test_writes_to_actions_rewards_and_endings_reach_the_samples():
    buffer = fed(ReplayBuffer, 8, n_envs=1, size=8)
    held = buffer.dones
    buffer.rewards *= 0
    buffer.rewards[:, 0] += 7
    buffer.actions = np.full_like(buffer.actions, 5)
    held[:] = 1
    buffer.timeouts[:4], buffer.timeouts[4:] = 1, 0
    drawn = buffer.sample(40)
    assert (drawn.rewards == 7).all() and (drawn.actions == 5).all()
    assert drawn.dones.ravel().tolist() == (drawn.indices >= 4).tolist()


@pytest.mark.parametrize(
    "write",
    [
        *("observations[:2] = 1", "observations[0][0] = 1", "observations += 1", "next_observations.fill(0)"),
        *("observations = 0", "pos = 0", "full = True", "buffer_size = 3", "n_envs = 1", "prioritized = True"),
        *("alpha = 0.1", "ending_share = 0.5", "rewards = [[1, 2, 3]]"),
    ],
)
def test_a_write_that_cannot_take_effect_raises(write):
    with pytest.raises((ValueError, AttributeError)):
        exec(f"buffer.{write}", {"buffer": fed(ReplayBuffer)})


def test_dict_observations_read_as_sb3s_and_refuse_writes():
    extras, theirs = (fed(cls, space=spaces.Dict(x=SPACE)) for cls in (ReplayBuffer, buffers.DictReplayBuffer))
    np.testing.assert_array_equal(extras.observations["x"], theirs.observations["x"])
    with pytest.raises(ValueError, match="read-only"):
        extras.observations["x"] = theirs.observations["x"]


class Doubling(ReplayBuffer):
    def __init__(self, *arguments, **kwargs):
        super().__init__(*arguments, **kwargs)
        self.added, self.asked = 0, []

    def add(self, obs, next_obs, action, reward, done, infos):
        self.added += 1
        super().add(obs, next_obs, action, reward, done, infos)

    def _get_samples(self, batch_inds, env=None):
        self.asked.append(batch_inds)
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=2 * samples.rewards)


def test_an_overridden_get_samples_is_given_the_rows_that_priorities_chose():
    buffer = fed(Doubling, prioritized=True)
    buffer.update_priorities(np.arange(10), np.where(np.arange(10) == 7, 1e9, 0))
    drawn = buffer.sample(6)
    assert buffer.asked[0].tolist() == [3] * 6
    assert drawn.rewards.ravel().tolist() == [14] * 6 and drawn.indices.tolist() == [7] * 6


def test_get_samples_takes_any_filled_rows():
    buffer = fed(ReplayBuffer)
    assert (buffer._get_samples(np.array([4, 0, 2])).rewards.ravel() // 2).tolist() == [4, 0, 2]
    with pytest.raises(IndexError, match="empty"):
        buffer._get_samples(np.array([5]))


def test_a_learner_goes_through_a_subclasss_add_and_get_samples():
    settings = {"buffer_size": 99, "learning_starts": 8, "train_freq": 4, "policy_kwargs": {"net_arch": []}}
    buffer = sb3_lab.DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=Doubling, **settings).learn(20).replay_buffer
    assert (buffer.added, len(buffer.asked)) == (20, 3)


def test_a_copy_keeps_a_subclasss_attributes_and_later_settings():
    buffer = fed(Doubling)
    buffer.n_steps = 2
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert (twin.added, twin.n_steps) == (5, 2)
        assert torch.equal(twin.sample(9).rewards, copy.deepcopy(buffer).sample(9).rewards)


@pytest.mark.parametrize(("steps", "size"), [(5, 40), (11, 40), (11, 4), (5, 10), (8, 18)])
def test_a_buffer_of_another_size_takes_every_transition_and_goes_on(steps, size):
    source, target = fed(ReplayBuffer, steps, prioritized=True), fed(ReplayBuffer, 1, size, prioritized=True)
    source.update_priorities(np.arange(2 * source.size()), source.rewards[: source.size()].ravel() == 9)
    target.set_state(source.get_state())
    assert target.sample(1).rewards.item() == 9
    first = steps - source.size()
    expected = feed(fed(buffers.ReplayBuffer, 0, max(size, 2 * source.size())), range(first, steps + 3))
    feed(target, range(steps, steps + 3))
    for name in ARRAYS:
        oldest_first = (getattr(buffer, name)[buffer.rewards[:, 0].argsort()] for buffer in (target, expected))
        np.testing.assert_array_equal(*oldest_first)


def test_a_moment_of_low_memory_refuses_only_a_new_buffer(monkeypatch):
    running, low = fed(ReplayBuffer, size=64), psutil.virtual_memory()._replace(available=0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low)
    assert feed(running, range(0, 40, 2)).nbytes > 0 and len(running._storage.pool.spill)
    with ignore_memory_pressure():
        assert fed(ReplayBuffer, size=10**6).size() == 5
    with pytest.raises(UserError, match="would fit"):
        fed(ReplayBuffer, size=10**6)
