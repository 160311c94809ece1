import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import chisquare

from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.errors import UserError
from tests.replay.buffers import add_counted, counting_buffer, filled


def assert_drawn_in_proportion(buffer, shares):
    counts = np.bincount(np.concatenate([buffer.sample(500).indices for _ in range(60)]), minlength=len(shares))
    assert chisquare(counts, counts.sum() * shares / shares.sum()).pvalue > 1e-3


@pytest.mark.parametrize("steps", [3, 5, 13])
def test_uniform_replay_draws_every_filled_slot_equally(steps):
    assert_drawn_in_proportion(filled(20, n_envs=4, steps=steps), np.ones(4 * min(steps, 5)))


def test_every_slot_of_four_environments_is_drawn_by_priority_to_the_alpha_also_after_wraparound():
    buffer = filled(20, n_envs=4, prioritized=True, alpha=0.7)
    priorities = np.random.default_rng(0).uniform(0.1, 9, 20)
    buffer.update_priorities(np.arange(20), priorities)
    assert_drawn_in_proportion(buffer, priorities**0.7)
    add_counted(buffer, 5)
    priorities[:4] = priorities.max()
    assert_drawn_in_proportion(buffer, priorities**0.7)


def test_draws_are_stratified():
    assert filled(16, prioritized=True).sample(16).indices.tolist() == list(range(16))


def test_importance_weights_by_hand_follow_beta():
    buffer = filled(2, prioritized=True, alpha=0.5, beta=0.5)
    buffer.update_priorities(torch.tensor([0, 1]), torch.tensor([[1.0], [16.0]], requires_grad=True))
    assert buffer.sample(5).weights.ravel().tolist() == [1, 0.5, 0.5, 0.5, 0.5]
    buffer.beta = 1
    assert buffer.sample(5).weights.ravel().tolist() == [1, 0.25, 0.25, 0.25, 0.25]


def test_at_one_percent_full_weights_lie_in_the_unit_interval_and_only_filled_slots_are_drawn():
    buffer = filled(1000, steps=10, prioritized=True, beta=1.0)
    buffer.update_priorities(np.arange(10), [0, 0, 1e-8, 1, 1, 2, 3, 1e3, 1e4, 1e8])
    drawn = buffer.sample(5000)
    assert drawn.indices.max() < 10
    assert drawn.weights.min() > 0
    assert drawn.weights.max() == 1


def test_transitions_with_no_error_can_still_be_drawn():
    buffer = filled(4, prioritized=True)
    buffer.update_priorities(np.arange(4), np.zeros(4))
    assert buffer.sample(4).indices.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("slot", "priority"), [(1, np.nan), (1, np.inf), (1, -1.0), (4, 1.0)])
def test_a_bad_priority_or_an_empty_slot_raises_and_changes_nothing(slot, priority):
    buffer = filled(8, steps=4, prioritized=True)
    with pytest.raises(UserError):
        buffer.update_priorities([0, slot], [100.0, priority])
    add_counted(buffer, 4)
    assert buffer.get_state()["priorities"]["leaves"].tolist() == [1] * 5


def test_a_prioritized_buffer_that_is_never_updated_is_an_error():
    buffer = filled(8, prioritized=True)
    with pytest.raises(UserError, match="update_priorities"):
        for _ in range(100):
            buffer.sample(2)


def test_a_uniform_buffer_takes_no_priorities():
    with pytest.raises(UserError, match="prioritized=True"):
        filled(2).update_priorities([0], [1.0])


def cliff_walk_updates(prioritized, seed, states=8):
    """Schaul et al.'s task: replay holds every action sequence, and only one of 2 ** states is rewarded."""
    space = spaces.Discrete(states + 1)
    buffer = ReplayBuffer(2 ** (states + 1), space, spaces.Discrete(2), prioritized=prioritized, alpha=1.0, seed=seed)
    for sequence in np.random.default_rng(seed).permutation(2**states):
        for state in range(states):
            action = sequence >> state & 1
            won = action and state == states - 1
            buffer.add(*np.array([[state], [state + 1], [action], [won], [won or not action]]), [{}])
            if not action:
                break
    q, optimal, batch = np.zeros((states + 1, 2)), 0.9 ** np.arange(states)[::-1], buffer.new_batch(1)
    for update in range(10**5):
        buffer.draw_into(batch)
        entry = batch.observations.item(), batch.actions.item()
        error = (
            batch.rewards.item() + 0.9 * (1 - batch.dones.item()) * max(q[batch.next_observations.item()]) - q[entry]
        )
        q[entry] += 0.25 * error
        if prioritized:
            buffer.update_priorities(batch.indices, [abs(error) + 1e-3])
        if q[0, 1] > 0.9 * optimal[0]:
            return update
    raise AssertionError("never converged")


def test_priorities_solve_a_blind_cliff_walk_in_fewer_updates():
    uniform, prioritized = ([cliff_walk_updates(kind, seed) for seed in range(3)] for kind in (False, True))
    assert 2 * max(prioritized) < min(uniform)


@pytest.mark.parametrize("prioritized", [False, True])
def test_shares_of_each_batch_are_kept_for_terminations_and_high_rewards(prioritized):
    shares = {"ending_share": 0.25, "reward_share": 0.125, "reward_threshold": 0.5}
    buffer = counting_buffer(600, n_envs=2, prioritized=prioritized, **shares)
    for step in range(1000):
        add_counted(buffer, step, 1.0 if step % 170 == 5 else 0.1, done=step % 50 == 0, truncated=step % 100 == 50)
    batches = [buffer.sample(32) for _ in range(40)]
    assert {int(number) // 2 for drawn in batches for number in drawn.observations[-8:]} == {700, 800, 900}
    assert all(drawn.dones[-8:].all() and (drawn.rewards[-12:-8] == 1).all() for drawn in batches)
    assert len({slot for drawn in batches for slot in drawn.indices[:20]}) > 300


def test_a_reserve_with_nothing_left_in_the_buffer_gives_its_share_back():
    buffer = counting_buffer(4, ending_share=1.0)
    for step in range(4):
        add_counted(buffer, step, done=step == 0)
    assert set(buffer.sample(50).indices) == {0}
    add_counted(buffer, 4)
    assert set(buffer.sample(50).indices) == {0, 1, 2, 3}
