"""The recurrence of an LSTM layer over packed sequences, forward and backward.

Rows are consecutive time steps, and ``starts`` marks the first row of each sequence. All sequences advance together,
so the weights are read once for each time step, and no row is padding. Gates are in torch's order: i, f, g, o.
"""

import numpy as np

from sb3_lab_envs.jit import njit

# Reordering sums lets them be vectorised. NaN and infinity keep their meaning.
kernel = njit(fastmath={"reassoc", "contract"}, error_model="numpy", nogil=True)
helper = njit(fastmath={"contract"}, error_model="numpy", inline="always")
_ONE, _HALF = np.float32(1), np.float32(0.5)


@helper
def _tanh(value: np.float32) -> np.float32:
    """Within 3e-7, by arithmetic that vectorises: Lambert's continued fraction at a quarter, then two doublings."""
    limit = np.float32(9)
    quarter = (limit if value > limit else -limit if value < -limit else value) * np.float32(0.25)
    square = quarter * quarter
    numerator = quarter * (_ONE + square * (np.float32(4 / 33) + square * np.float32(1 / 495)))
    denominator = _ONE + square * (np.float32(5 / 11) + square * (np.float32(2 / 99) + square * np.float32(1 / 10395)))
    for _ in range(2):
        numerator, denominator = (
            np.float32(2) * numerator * denominator,
            numerator * numerator + denominator * denominator,
        )
    return numerator / denominator


@kernel
def _find_sequences(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first rows and the lengths, longest first."""
    first_rows = np.empty(len(starts), np.int64)
    lengths = np.zeros(len(starts), np.int64)
    count, end = 0, len(starts)
    for row in range(len(starts) - 1, -1, -1):
        if starts[row] or row == 0:
            index = count
            while index and lengths[index - 1] < end - row:
                first_rows[index], lengths[index] = first_rows[index - 1], lengths[index - 1]
                index -= 1
            first_rows[index], lengths[index], count, end = row, end - row, count + 1, row
    return first_rows[:count], lengths[:count]


@kernel
def _multiply(inputs: np.ndarray, row_count: int, weight: np.ndarray, outputs: np.ndarray, is_reversed: bool) -> None:
    """``outputs = inputs @ weight.T`` in the first ``row_count`` rows.

    Alternating ``is_reversed`` starts each call on the part of ``weight`` that the last one left in the cache.
    """
    column_count, depth = weight.shape
    block_count = (column_count + 3) // 4
    for block in range(block_count):
        first = 4 * (block_count - 1 - block if is_reversed else block)
        j0, j1, j2, j3 = first, min(first + 1, column_count - 1), min(first + 2, column_count - 1), first + 3
        j3 = min(j3, column_count - 1)
        w0, w1, w2, w3 = weight[j0], weight[j1], weight[j2], weight[j3]
        for row in range(0, row_count - 1, 2):
            x, y = inputs[row], inputs[row + 1]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
            for k in range(depth):
                a0, a1, a2, a3 = a0 + x[k] * w0[k], a1 + x[k] * w1[k], a2 + x[k] * w2[k], a3 + x[k] * w3[k]
                b0, b1, b2, b3 = b0 + y[k] * w0[k], b1 + y[k] * w1[k], b2 + y[k] * w2[k], b3 + y[k] * w3[k]
            outputs[row, j0], outputs[row, j1], outputs[row, j2], outputs[row, j3] = a0, a1, a2, a3
            outputs[row + 1, j0], outputs[row + 1, j1], outputs[row + 1, j2], outputs[row + 1, j3] = b0, b1, b2, b3
        if row_count % 2:
            row = row_count - 1
            x = inputs[row]
            a0 = a1 = a2 = a3 = np.float32(0)
            for k in range(depth):
                a0, a1, a2, a3 = a0 + x[k] * w0[k], a1 + x[k] * w1[k], a2 + x[k] * w2[k], a3 + x[k] * w3[k]
            outputs[row, j0], outputs[row, j1], outputs[row, j2], outputs[row, j3] = a0, a1, a2, a3


@kernel
def run_forward(
    inputs: np.ndarray, weight: np.ndarray, first_hidden: np.ndarray, first_cells: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """``inputs`` is ``[n, 4 * size]``, biases included. Return the hidden values, the cells and the activated gates."""
    size = weight.shape[1]
    hidden, cells, gates = np.empty_like(first_hidden), np.empty_like(first_hidden), np.empty_like(inputs)
    first_rows, lengths = _find_sequences(starts)
    count = len(lengths)
    states, products = np.empty((count, size), np.float32), np.empty((count, 4 * size), np.float32)
    for index in range(count):
        for unit in range(size):
            states[index, unit] = first_hidden[first_rows[index], unit]
    for step in range(lengths[0]):
        while lengths[count - 1] <= step:
            count -= 1
        _multiply(states, count, weight, products, step % 2 == 1)
        for index in range(count):
            row = first_rows[index] + step
            gate, given, product = gates[row], inputs[row], products[index]
            for unit in range(4 * size):
                is_candidate = 2 * size <= unit < 3 * size
                scale = _ONE if is_candidate else _HALF  # sigmoid(x) = (1 + tanh(x / 2)) / 2
                gate[unit] = _ONE - scale + scale * _tanh(scale * (given[unit] + product[unit]))
            i, f, g, o = gate[:size], gate[size : 2 * size], gate[2 * size : 3 * size], gate[3 * size :]
            previous, cell, state, output = (
                cells[row - 1] if step else first_cells[row],
                cells[row],
                states[index],
                hidden[row],
            )
            for unit in range(size):
                cell[unit] = f[unit] * previous[unit] + i[unit] * g[unit]
            for unit in range(size):
                state[unit] = output[unit] = o[unit] * _tanh(cell[unit])
    return hidden, cells, gates


@kernel
def run_backward(
    hidden_gradients: np.ndarray,
    transposed_weight: np.ndarray,
    gates: np.ndarray,
    cells: np.ndarray,
    first_cells: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """Return the gradient of `run_forward`'s ``inputs``. The first states are constants."""
    size = cells.shape[1]
    input_gradients = np.empty_like(gates)
    first_rows, lengths = _find_sequences(starts)
    from_next_hidden = np.zeros((len(lengths), size), np.float32)
    from_next_cell = np.zeros((len(lengths), size), np.float32)
    latest = np.empty((len(lengths), 4 * size), np.float32)
    count = 0
    for step in range(lengths[0] - 1, -1, -1):
        while count < len(lengths) and lengths[count] > step:
            count += 1
        for index in range(count):
            row = first_rows[index] + step
            gate, gradient, cell = gates[row], latest[index], cells[row]
            i, f, g, o = gate[:size], gate[size : 2 * size], gate[2 * size : 3 * size], gate[3 * size :]
            d_i, d_f = gradient[:size], gradient[size : 2 * size]
            d_g, d_o = gradient[2 * size : 3 * size], gradient[3 * size :]
            previous, d_cell = cells[row - 1] if step else first_cells[row], from_next_cell[index]
            d_output, d_next = hidden_gradients[row], from_next_hidden[index]
            for unit in range(size):
                squashed, d_hidden = _tanh(cell[unit]), d_output[unit] + d_next[unit]
                d_o[unit] = d_hidden * squashed * o[unit] * (_ONE - o[unit])
                d_cell[unit] += d_hidden * o[unit] * (_ONE - squashed * squashed)
            for unit in range(size):
                d_i[unit] = d_cell[unit] * g[unit] * i[unit] * (_ONE - i[unit])
                d_g[unit] = d_cell[unit] * i[unit] * (_ONE - g[unit] * g[unit])
            for unit in range(size):
                d_f[unit] = d_cell[unit] * previous[unit] * f[unit] * (_ONE - f[unit])
                d_cell[unit] *= f[unit]
            for unit in range(4 * size):
                input_gradients[row, unit] = gradient[unit]
        if step:
            _multiply(latest, count, transposed_weight, from_next_hidden, step % 2 == 1)
    return input_gradients
