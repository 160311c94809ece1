"""A pool of frames with reference counts: equal frames of neighbouring observations are stored once.

Sharing is decided by comparing bytes, never by assuming how a wrapper stacks, so what comes out is what went in.
"""

from typing import Any, NamedTuple

import numpy as np

from sb3_lab.common.replay.layout import DEPTH, EXPONENT, ITEM_BYTES, OFFSET, RUN_BYTES, RUNS
from sb3_lab.common.replay.native import address, helper, memcmp, memcpy
from sb3_lab.common.utils.memory import format_gigabytes, get_obtainable_bytes
from sb3_lab.errors import UserError

USED, FREED = range(2)


class FramePool(NamedTuple):
    main: np.ndarray  # uint8 [frames, frame_bytes]: one frame a transition
    spill: np.ndarray  # the same, for the extra frames at episode ends; apart, so that growing never copies `main`
    references: np.ndarray  # int32 [all frames]
    freed: np.ndarray  # int32 [all frames]: a stack of frames to use again
    counts: np.ndarray  # int64 [USED, FREED]: frames ever used, and the height of that stack


def make_pool(frames: int, frame_bytes: int) -> FramePool:
    main, spill = np.empty((frames, frame_bytes), np.uint8), np.empty((0, frame_bytes), np.uint8)
    return FramePool(main, spill, np.zeros(frames, np.int32), np.zeros(frames, np.int32), np.zeros(2, np.int64))


def grow_pool(pool: FramePool, at_least: int) -> FramePool:
    extra = max(at_least, len(pool.spill) // 8, len(pool.main) // 256)
    needed = (len(pool.spill) + extra) * pool.main.shape[1]
    if needed > get_obtainable_bytes():
        raise UserError(
            f"The replay buffer needs {format_gigabytes(needed)} more than this machine has, "
            "as episodes are very short or stacked frames do not repeat: lower buffer_size."
        )
    spill = _extend_array(pool.spill, len(pool.spill) + extra)
    references, freed = (_extend_array(array, len(pool.main) + len(spill)) for array in (pool.references, pool.freed))
    return FramePool(pool.main, spill, references, freed, pool.counts)


def _extend_array(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def get_pool_state(pool: FramePool) -> dict[str, np.ndarray]:
    used, freed = pool.counts
    return {"main": pool.main[:used], "spill": pool.spill[: max(used - len(pool.main), 0)], "freed": pool.freed[:freed]}


def restore_pool(pool: FramePool, state: dict[str, Any], frame_ids: np.ndarray) -> FramePool:
    """Refill ``pool`` from ``pool_state``. Kernels trust frame numbers, so those of a file are checked first."""
    main, spill, freed = state["main"], state["spill"], state["freed"]
    used = len(main) + len(spill)
    if frame_ids.size and not 0 <= frame_ids.min() <= frame_ids.max() < used:
        raise UserError("The saved replay buffer is damaged: it names frames that it does not hold.")
    if used > len(pool.references):  # what it holds need not be copied
        pool = grow_pool(
            pool._replace(references=pool.references[:0], freed=pool.freed[:0]), used - len(pool.references)
        )
    references = np.zeros(len(pool.main) + len(pool.spill), np.int32)
    np.add.at(references, frame_ids.ravel(), np.int32(1))
    if not np.array_equal(np.sort(freed), np.flatnonzero(references[:used] == 0)):
        raise UserError("The saved replay buffer is damaged: its list of unused frames is wrong.")
    _write_frames(pool, 0, main)
    _write_frames(pool, len(main), spill)
    pool.freed[: len(freed)], pool.counts[:] = freed, (used, len(freed))
    return pool._replace(references=references)


def _write_frames(pool: FramePool, first: int, frames: np.ndarray) -> None:
    """Write frames from number ``first`` on. Those of a buffer of another size divide elsewhere between the parts."""
    in_main = len(pool.main[first : first + len(frames)])
    pool.main[first : first + in_main] = frames[:in_main]
    pool.spill[max(first - len(pool.main), 0) :][: len(frames) - in_main] = frames[in_main:]


@helper
def count_free_frames(pool: FramePool) -> int:
    return len(pool.references) - pool.counts[USED] + pool.counts[FREED]


@helper
def get_frame_address(pool: FramePool, frame: int) -> int:
    return address(pool.main, frame) if frame < len(pool.main) else address(pool.spill, frame - len(pool.main))


@helper
def _add_frame(pool: FramePool, source: int) -> int:
    if pool.counts[FREED]:
        pool.counts[FREED] -= 1
        frame = pool.freed[pool.counts[FREED]]
    else:
        frame = pool.counts[USED]
        pool.counts[USED] += 1
    memcpy(get_frame_address(pool, frame), source, pool.main.shape[1])
    pool.references[frame] = 0
    return frame


@helper
def share_or_add(pool: FramePool, source: int, size: int, known: np.ndarray, count: int, likeliest: int) -> int:
    """A reference to a frame that starts with the ``size`` bytes at ``source``: one of ``known[:count]``, or new."""
    frame = -1
    for attempt in range(count):
        candidate = known[(likeliest + attempt) % count]
        if candidate >= 0 and memcmp(get_frame_address(pool, candidate), source, size) == 0:
            frame = candidate
            break
    if frame < 0:
        frame = _add_frame(pool, source)
    pool.references[frame] += 1
    return frame


@helper
def release(pool: FramePool, frame: int) -> None:
    pool.references[frame] -= 1
    if pool.references[frame] == 0:
        pool.freed[pool.counts[FREED]] = frame
        pool.counts[FREED] += 1


@helper
def all_finite(frames: np.ndarray, table: np.ndarray) -> bool:
    """Whether every float in ``frames`` (bytes, [count, frame_bytes]) is finite."""
    finite = True
    for field in range(len(table)):
        exponent, item_bytes, start = table[field, EXPONENT], table[field, ITEM_BYTES], table[field, OFFSET]
        end = start + table[field, RUNS] * table[field, RUN_BYTES]
        for frame in range(len(frames) if exponent else 0):
            for top in range(start + item_bytes - 1, end, item_bytes):
                finite &= (frames[frame, top] * 256 + frames[frame, top - 1]) & exponent != exponent
    return finite


@helper
def copy_field(pool: FramePool, frame_ids: np.ndarray, slots: np.ndarray, end: int, field: np.ndarray, to: int) -> None:
    """Write one field of the stacks that end at ``frame_ids[slots, end - 1]`` as a contiguous array at ``to``."""
    offset, depth, runs, size = field[OFFSET], field[DEPTH], field[RUNS], field[RUN_BYTES]
    for row in range(len(slots)):
        for layer in range(depth):
            source = get_frame_address(pool, frame_ids[slots[row], end - depth + layer]) + offset
            for run in range(runs):
                memcpy(to + ((row * runs + run) * depth + layer) * size, source + run * size, size)
