"""The running moments of each input, and the centre and scale that follow from them. No rule here has a unit.

Moments never forget an outlier, so each input also keeps a reservoir sample of its values. The moments of that sample,
without its outliers, are the *reference*. It replaces the running moments only where they are far wider than it.
"""

import math

import numpy as np

from sb3_lab_envs.jit import njit

# The rows of a table that has a float64 column for each input. Older files have only these eight.
COUNT, MEAN, SQUARES, LEAST, GREATEST, HAS_THIRD_VALUE, EPSILON, IS_UNIT_BOUNDED = range(8)
# ORIGIN is subtracted before rounding to float32; the network has PUBLISHED_ORIGIN.
ORIGIN, PUBLISHED_ORIGIN = range(8, 10)
# PRIOR_SPREAD is the deviation of moments that came without a sample. The sample fills the rows from SAMPLE on.
PRIOR_SPREAD, REFERENCE_MEAN, REFERENCE_SPREAD, LAST_VALUE, CHANGE_COUNT, NEXT_REVIEW, SAMPLE = range(10, 17)

_LARGEST_SCALE = 1e30  # finite in float32
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _MAX_SAMPLED_VALUES = 8, 128, 2**17
_TAIL_FRACTION = 0.03  # of the sample, at each end: only these values can be outliers
_FENCE = 3.0  # an outlier is this many ranges away from the rest of the sample
_MAX_SPREAD_RATIO = 4.0  # of the running deviation to the reference's
# A deviation below the first fraction of the mean is lost in float32. Below the second, it is float64's rounding noise.
_FLOAT32_RESOLUTION, _FLOAT64_NOISE = 2.0**-17, 2.0**-46
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def create_table(low: np.ndarray, high: np.ndarray, epsilon: float) -> np.ndarray:
    sample_size = min(max(_MAX_SAMPLED_VALUES // max(low.size, 1), 2 * _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    table = np.zeros((SAMPLE + sample_size, low.size))
    table[EPSILON], table[IS_UNIT_BOUNDED] = epsilon, ((low == 0) & (high == 1)).ravel()
    return table


def discard_sample(table: np.ndarray) -> None:
    """For moments that were gathered elsewhere: the values to come do not represent them, so they are trusted."""
    table[ORIGIN:] = 0
    table[PRIOR_SPREAD] = np.sqrt(table[SQUARES] / np.maximum(table[COUNT], 1))


@njit(error_model="numpy")
def accumulate(table: np.ndarray, rows: np.ndarray, has_origin: bool) -> None:
    """Welford's update, on values rounded as the network will get them, so that a constant centres to exactly 0."""
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            exact, origin = np.float64(rows[row, column]), table[ORIGIN, column]
            value = origin + np.float64(np.float32(exact - origin))
            if not math.isfinite(value):
                continue
            least, greatest = table[LEAST, column], table[GREATEST, column]
            if table[COUNT, column] == 0:
                least = greatest = value
            elif least != greatest and value != least and value != greatest:
                table[HAS_THIRD_VALUE, column] = 1
            table[LEAST, column], table[GREATEST, column] = min(least, value), max(greatest, value)
            table[COUNT, column] += 1
            deviation = value - table[MEAN, column]
            table[MEAN, column] += deviation / table[COUNT, column]
            table[SQUARES, column] += deviation * (value - table[MEAN, column])

            # Only changes are sampled, so that a rarely set input is represented by its events.
            changes = table[CHANGE_COUNT, column]
            if exact != table[LAST_VALUE, column] or changes == 0:
                table[LAST_VALUE, column], table[CHANGE_COUNT, column] = exact, changes + 1
                capacity, phase = len(table) - SAMPLE, changes * _GOLDEN_RATIO  # a low-discrepancy draw, with no RNG
                slot = changes if changes < capacity else (phase - np.floor(phase)) * (changes + 1)
                if slot < capacity:
                    table[SAMPLE + int(slot), column] = exact
    for column in range(table.shape[1]):
        if table[CHANGE_COUNT, column] >= max(table[NEXT_REVIEW, column], _MIN_SAMPLE_SIZE):
            _update_reference(table[:, column], has_origin)


@njit(error_model="numpy")
def _update_reference(state: np.ndarray, has_origin: bool) -> None:
    """``state`` is one column of the table. numpy's functions here would take numba several seconds to compile."""
    state[NEXT_REVIEW] = 1.05 * state[CHANGE_COUNT]
    size = min(int(state[CHANGE_COUNT]), len(state) - SAMPLE)
    sample = np.empty(size)
    for count in range(size):  # an insertion sort
        index = count
        while index and sample[index - 1] > state[SAMPLE + count]:
            sample[index] = sample[index - 1]
            index -= 1
        sample[index] = state[SAMPLE + count]
    tail_size = math.ceil(_TAIL_FRACTION * size)
    low, high = sample[tail_size], sample[-1 - tail_size]
    first, last = 0, size - 1  # of the inliers
    while sample[first] < low - _FENCE * (high - low):
        first += 1
    while sample[last] > high + _FENCE * (high - low):
        last -= 1
    offset, squares, has_third_value = 0.0, 0.0, False
    for index in range(first, last + 1):
        offset += sample[index] - low
        has_third_value |= sample[first] < sample[index] < sample[last]
    offset /= last + 1 - first
    for index in range(first, last + 1):
        squares += (sample[index] - low - offset) ** 2
    mean, spread = low + offset, max(math.sqrt(squares / (last + 1 - first)), state[PRIOR_SPREAD])
    state[REFERENCE_MEAN], state[REFERENCE_SPREAD] = mean, spread
    if has_origin and _FLOAT64_NOISE * abs(mean) < spread < _FLOAT32_RESOLUTION * abs(mean - state[ORIGIN]):
        # The moments so far are of values that were rounded away, so they restart from the sample.
        state[ORIGIN], state[MEAN], state[SQUARES] = low, mean, spread**2 * state[COUNT]
        state[LEAST], state[GREATEST], state[HAS_THIRD_VALUE] = sample[first], sample[last], has_third_value


@njit(error_model="numpy")
def write_center_and_scale(table: np.ndarray, center: np.ndarray, scale: np.ndarray) -> None:
    """Standardise, but map a flag to 0 and 1, however rare it is, and an input that has never changed to 0.

    ``center`` is relative to the origin.
    """
    for column in range(table.shape[1]):
        count, least, greatest = table[COUNT, column], table[LEAST, column], table[GREATEST, column]
        if count == 0:
            continue
        if table[HAS_THIRD_VALUE, column]:
            middle, variance = table[MEAN, column], table[SQUARES, column] / count
            reference_mean, reference_spread = table[REFERENCE_MEAN, column], table[REFERENCE_SPREAD, column]
            max_variance = (_MAX_SPREAD_RATIO * reference_spread) ** 2
            if 0 < max_variance < variance:
                weight = max_variance / variance  # 1 at the threshold, so the statistics never jump
                middle = reference_mean + weight * (middle - reference_mean)
                variance = (reference_spread + weight * (math.sqrt(variance) - reference_spread)) ** 2
            spread = math.sqrt(variance + table[EPSILON, column])
        elif table[IS_UNIT_BOUNDED, column] and least in (0.0, 1.0) and greatest in (0.0, 1.0):
            middle, spread = 0.0, 1.0
        else:
            middle, spread = least, greatest - least
        table[PUBLISHED_ORIGIN, column] = table[ORIGIN, column]
        center[column] = middle - table[ORIGIN, column]
        scale[column] = min(1 / spread, _LARGEST_SCALE) if spread > 0 else 0.0
