"""The ring of transitions and its two kernels: store one vector step, and gather n-step windows.

Slot ``row * n_envs + env_index`` holds one transition, so that environment's next is ``n_envs`` slots further on.
"""

from typing import NamedTuple

import numpy as np

from sb3_lab.common.replay.batch import Targets
from sb3_lab.common.replay.frames import (
    FramePool,
    all_finite,
    copy_field,
    count_free_frames,
    get_frame_address,
    release,
    share_or_add,
)
from sb3_lab.common.replay.native import FixedTypes, address, helper, memcpy, prefetch

DONE, TIMEOUT = range(2)
NOT_FINITE, NO_ROOM = -1, -2


class Ring(NamedTuple):
    frame_ids: np.ndarray  # int32 [slots, 2 * depth]: the observation's frames, then the next observation's
    actions: np.ndarray  # uint8 [slots, bytes]
    rewards: np.ndarray  # float32 [slots]
    endings: np.ndarray  # float32 [slots, 2]: SB3's dones and timeouts, which users may write to
    next_masks: np.ndarray  # bool [slots, mask_size]


class Step(NamedTuple):
    """One vector step on its way into the ring."""

    frames: np.ndarray  # uint8 [n_envs * 2 * depth, frame_bytes]
    actions: np.ndarray  # uint8 [n_envs, bytes]
    rewards: np.ndarray  # float32 [n_envs]
    dones: np.ndarray  # bool [n_envs]
    known: np.ndarray  # int32 [3 * depth], scratch: frames of the previous next observation, then this transition's


@FixedTypes
def store(
    ring: Ring, pool: FramePool, step: Step, table: np.ndarray, stacked_bytes: int, first: int, full: bool
) -> int:
    """Write ``step`` from slot ``first`` on. Returns how many episodes ended, or a refusal before anything changes."""
    n_envs = len(step.rewards)
    if not (all_finite(step.frames, table) and _rewards_finite(step.rewards)):
        return NOT_FINITE
    if count_free_frames(pool) < len(step.frames):
        return NO_ROOM
    memcpy(address(ring.actions, first), address(step.actions, 0), n_envs * step.actions.shape[1])
    ended = 0
    for env_index in range(n_envs):
        _store_frames(ring.frame_ids, pool, step, stacked_bytes, env_index, first + env_index, full)
        ring.rewards[first + env_index] = step.rewards[env_index]
        ring.endings[first + env_index, DONE], ring.endings[first + env_index, TIMEOUT] = step.dones[env_index], 0
        ended += step.dones[env_index]
    return ended


@helper
def _rewards_finite(rewards: np.ndarray) -> bool:
    finite = True
    for env_index in range(len(rewards)):
        finite &= abs(rewards[env_index]) < np.inf
    return finite


@helper
def _store_frames(
    frame_ids: np.ndarray, pool: FramePool, step: Step, stacked_bytes: int, env_index: int, slot: int, full: bool
) -> None:
    depth, known = frame_ids.shape[1] // 2, step.known
    previous = slot - len(step.rewards)  # negative in the first row, and then counts from the ring's end
    for layer in range(depth):
        known[layer] = frame_ids[previous, depth + layer] if full or previous >= 0 else -1
    for position in range(2 * depth):
        size = step.frames.shape[1] if position % depth == depth - 1 else stacked_bytes
        # An observation repeats the previous next observation; the next one is that, shifted by a frame.
        likeliest = position if position < depth else position + 1
        source = address(step.frames, env_index * 2 * depth + position)
        known[depth + position] = share_or_add(pool, source, size, known, depth + position, likeliest)
    for position in range(2 * depth):
        if full:
            release(pool, frame_ids[slot, position])
        frame_ids[slot, position] = known[depth + position]


@FixedTypes
def gather(
    ring: Ring,
    pool: FramePool,
    out: Targets,
    table: np.ndarray,
    n_envs: int,
    head: int,
    n_steps: int,
    gamma: float,
    reward_scale: float,
    reward_limit: float,
) -> None:
    """Fill ``out`` with the windows that start at ``out.slots``. ``head`` is the next slot to be written."""
    for row in range(len(out.slots)):
        _prefetch_transition(ring, out.slots[row])
    for row in range(len(out.slots)):
        _sum_window(ring, out, row, n_envs, head, n_steps, gamma, reward_scale, reward_limit)
        prefetch(get_frame_address(pool, ring.frame_ids[out.slots[row], 0]))
        prefetch(get_frame_address(pool, ring.frame_ids[out.last_slots[row], -1]))
    _copy_rows(ring.actions, out.slots, address(out.block, out.starts[0]))
    _copy_rows(ring.next_masks, out.last_slots, address(out.block, out.starts[1]))
    depth = ring.frame_ids.shape[1] // 2
    for part in range(2 * len(table)):
        slots, end = (out.last_slots, 2 * depth) if part % 2 else (out.slots, depth)
        copy_field(pool, ring.frame_ids, slots, end, table[part // 2], address(out.block, out.starts[2 + part]))


@helper
def _prefetch_transition(ring: Ring, slot: int) -> None:
    prefetch(address(ring.frame_ids, slot))
    prefetch(address(ring.actions, slot))
    prefetch(address(ring.rewards, slot))
    prefetch(address(ring.endings, slot))


@helper
def _sum_window(
    ring: Ring, out: Targets, row: int, n_envs: int, head: int, n_steps: int, gamma: float, scale: float, limit: float
) -> None:
    """Add up to ``n_steps`` rewards, stopping at an episode's end or at the newest transition."""
    slot = last = out.slots[row]
    total, discount = 0.0, 1.0
    for _ in range(n_steps):
        total += discount * min(max(ring.rewards[slot] * scale, -limit), limit)
        discount *= gamma
        last, slot = slot, slot + n_envs - (len(ring.rewards) if slot + n_envs >= len(ring.rewards) else 0)
        if ring.endings[last, DONE] or ring.endings[last, TIMEOUT] or head <= slot < head + n_envs:
            break
    out.last_slots[row], out.rewards[row, 0], out.discounts[row, 0] = last, total, discount
    out.dones[row, 0] = ring.endings[last, DONE] * (1 - ring.endings[last, TIMEOUT])


@helper
def _copy_rows(rows: np.ndarray, slots: np.ndarray, to: int) -> None:
    size = rows.shape[1]
    for row in range(len(slots) if size else 0):
        memcpy(to + row * size, address(rows, slots[row]), size)
