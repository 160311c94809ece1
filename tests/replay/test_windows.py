import copy

import numpy as np
import pytest
from gymnasium import spaces

from sb3_lab.common.replay.buffer import ReplayBuffer
from sb3_lab.errors import UserError
from tests.replay.buffers import ListReplay, add_counted, as_bytes, counting_buffer, filled

MIXED = spaces.Dict(
    action_mask=spaces.MultiBinary(3),
    board=spaces.Box(0, 255, (2, 3, 4), np.uint8),
    cell=spaces.Discrete(3),
    half=spaces.Box(-1, 1, (3,), np.float16),
    pawns=spaces.MultiDiscrete([4, 5]),
    wide=spaces.Box(-1, 1, (2,), np.float64),
)
SPACES = {
    "vector": (spaces.Box(-1, 1, (4,)), spaces.Discrete(5)),
    "discrete": (spaces.Discrete(3), spaces.MultiDiscrete([3, 4])),
    "scalar": (spaces.Box(-1, 1, ()), spaces.MultiBinary(3)),
    "dict": (MIXED, spaces.Box(-1, 1, (2, 2), np.float64)),
}


def modelled(kind, rows, n_envs, seed=0, **settings):
    buffer = ReplayBuffer(
        rows * n_envs, *copy.deepcopy(SPACES[kind]), "cpu", n_envs, gamma=0.9, mask_size=5, seed=seed, **settings
    )
    return ListReplay(buffer, seed, mask_size=5)


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(("rows", "n_envs", "n_steps"), [(1, 1, 1), (1, 3, 3), (2, 2, 5), (7, 1, 3), (11, 4, 4)])
@pytest.mark.parametrize("extras", [{}, {"prioritized": True, "frame_stack": 2, "ending_share": 0.25}])
def test_windows_equal_a_list_model_over_endings_wraparound_and_outside_resets(kind, rows, n_envs, n_steps, extras):
    model = modelled(kind, rows, n_envs, n_steps=n_steps, **extras)
    batch = model.buffer.new_batch(12)
    for step in range(40):
        if step % 9 == 0:
            model.reset_from_outside()
        model.step()
        model.buffer.draw_into(batch)
        model.check(batch)


def test_a_three_step_return_by_hand():
    buffer = counting_buffer(10, n_steps=3, gamma=0.5)
    for step, reward in enumerate([1, 2, 4, 8]):
        add_counted(buffer, step, reward)
    drawn = buffer.sample(64)
    columns = (drawn.observations, drawn.rewards, drawn.next_observations, drawn.discounts)
    rows = {tuple(row) for row in np.hstack(columns).tolist()}
    assert rows == {(0, 3, 3, 0.125), (1, 6, 4, 0.125), (2, 8, 4, 0.25), (3, 8, 4, 0.5)}


@pytest.mark.parametrize(("handled", "done"), [(True, 0), (False, 1)])
def test_a_time_limit_is_not_an_ending_unless_asked(handled, done):
    buffer = counting_buffer(4, handle_timeout_termination=handled)
    add_counted(buffer, 0, done=True, truncated=True)
    assert buffer.sample(1).dones.item() == done


def test_a_buffer_of_one_vector_step_holds_exactly_the_latest():
    assert set(filled(4, n_envs=4, steps=9).sample(100).observations.ravel().tolist()) == {32, 33, 34, 35}
    assert filled(4, n_envs=4, steps=9).sample(4).observations.ravel().tolist() == [32, 33, 34, 35]


@pytest.mark.parametrize("steps", [0, 5, 31])
def test_a_restored_buffer_goes_on_exactly_as_the_original(steps):
    settings = {"n_steps": 3, "prioritized": True, "ending_share": 0.25, "reward_share": 0.25}
    original, restored = modelled("dict", 8, 2, **settings), modelled("dict", 8, 2, **settings)
    for _ in range(steps):
        original.step()
        restored.step()
        original.buffer.update_priorities(original.buffer.sample(4).indices, [0.1, 2, 3, 40])
    restored.buffer.reset()
    restored.buffer.set_state(copy.deepcopy(original.buffer.get_state()))
    for _ in range(20):
        batches = []
        for model in (original, restored):
            model.step()
            batches.append(model.buffer.new_batch(8))
            model.buffer.draw_into(batches[-1])
            model.check(batches[-1])
        assert batches[0].indices.tolist() == batches[1].indices.tolist()
        assert batches[0].weights.tolist() == batches[1].weights.tolist()


def test_the_state_holds_only_the_filled_part():
    storage = filled(100_000, steps=3).get_state()["storage"]
    assert len(storage["ring"]["rewards"]) == 3
    assert len(storage["pool"]["main"]) == 4


def test_a_deep_copy_is_a_working_buffer_of_its_own():
    original = filled(8, steps=2)
    twin = copy.deepcopy(original)
    for buffer in (twin, original):
        assert buffer.size() == 2
        add_counted(buffer, 2)
    assert as_bytes(twin.sample(16).observations) == as_bytes(original.sample(16).observations)


def test_the_state_of_another_shape_of_buffer_is_refused():
    with pytest.raises(UserError, match=r"n_envs 2.*n_envs 1"):
        counting_buffer(8).set_state(filled(8, n_envs=2).get_state())


@pytest.mark.parametrize(
    "damage",
    [
        lambda storage: storage["ring"]["frame_ids"].fill(10**6),
        lambda storage: storage["ring"]["frame_ids"].fill(-1),
        lambda storage: storage["pool"].update(freed=np.array([0], np.int32)),
        lambda storage: storage["ring"].update(rewards=np.zeros(2, np.float32)),
        lambda storage: storage.update(head=99),
    ],
)
def test_a_damaged_state_is_refused_and_the_buffer_keeps_its_contents(damage):
    state, buffer = copy.deepcopy(filled(8, steps=5).get_state()), filled(8, steps=1)
    damage(state["storage"])
    with pytest.raises(UserError, match="damaged"):
        buffer.set_state(state)
    assert buffer.sample(4).next_observations.ravel().tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("space", "actions", "width"),
    [
        (spaces.Discrete(256), [[0], [255]], 1),
        (spaces.Discrete(257), [[0], [256]], 8),
        (spaces.Discrete(3, start=-1), [[-1], [1]], 8),
        (spaces.MultiDiscrete([9] * 8), [[8] * 8, list(range(8))], 8),
        (spaces.MultiDiscrete([9, 9], np.int16), [[1, 2], [3, 4]], 2),
        (spaces.Box(-1, 1, (2,), np.int8), [[-1, 1], [0, 1]], 2),
        (spaces.Box(-1, 1, (1,)), [[-0.0], [1.0]], 4),
    ],
)
@pytest.mark.parametrize("done", [1.0, 0.5])
def test_a_state_narrows_actions_and_endings_only_where_nothing_is_lost(space, actions, width, done):
    saved, restored = (ReplayBuffer(8, spaces.Box(0, 1, (1,)), space, n_envs=2) for _ in range(2))
    saved.add(np.zeros((2, 1)), np.ones((2, 1)), np.array(actions), np.zeros(2), np.zeros(2), [{}, {}])
    saved.dones[0, 1] = done
    state = saved.get_state()
    restored.set_state(state)
    assert state["storage"]["ring"]["actions"].nbytes == 2 * width
    assert restored.actions.tobytes() == saved.actions.tobytes()
    assert restored.dones[0].tolist() == [0, done]
