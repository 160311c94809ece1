"""An ``nn.LSTM``'s weights applied to one time step, or to a batch of packed sequences, in traceable operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from sb3_lab.engine.batch import map_leaves
from sb3_lab.engine.guards.user_code import is_unmodified
from sb3_lab.ppo import lstm_kernels

type LSTMState = tuple[Tensor, Tensor]


def _define_operator(schema: str, kernel: Callable[..., Any]) -> Any:
    """As one of torch's operators, a kernel is one step of a trace, whatever the lengths of the sequences."""

    def call_kernel(*tensors: Tensor) -> Any:
        return map_leaves(torch.from_numpy, kernel(*(tensor.detach().contiguous().numpy() for tensor in tensors)))

    _library.impl(name := _library.define(schema), call_kernel, "CPU")
    return getattr(torch.ops.sb3_lab, name).default


_library = torch.library.Library("sb3_lab", "FRAGMENT")
_run_forward = _define_operator(
    "lstm_forward(Tensor inputs, Tensor weight, Tensor first, Tensor cells, Tensor starts) -> (Tensor, Tensor, Tensor)",
    lstm_kernels.run_forward,
)
_run_backward = _define_operator(
    "lstm_backward(Tensor gradients, Tensor weight, Tensor gates, Tensor cells, Tensor first, Tensor starts) -> Tensor",
    lstm_kernels.run_backward,
)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, first_hidden: Tensor, *rest: Tensor) -> Tensor:
        hidden, cells, gates = _run_forward(inputs, weight, first_hidden, *rest)
        context.save_for_backward(weight, hidden, cells, gates, first_hidden, *rest)
        return hidden

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weight, hidden, cells, gates, first_hidden, first_cells, starts = context.saved_tensors
        input_gradients = _run_backward(gradients[0], weight.T.contiguous(), gates, cells, first_cells, starts)
        previous_hidden = torch.where(starts[:, None], first_hidden, torch.cat([hidden[:1], hidden[:-1]]))
        return input_gradients, input_gradients.T @ previous_hidden, None, None, None


def is_standard(lstm: Any) -> bool:
    """Whether the functions below compute what calling ``lstm`` does."""
    # torch.export wraps modules in proxies and adds hooks. An export is checked against predict instead.
    is_plain = torch.compiler.is_exporting() or (type(lstm) is nn.LSTM and is_unmodified(lstm, "forward"))
    if (
        not (is_plain and isinstance(lstm, nn.LSTM))
        or lstm.dropout
        or lstm.bidirectional
        or lstm.proj_size
        or lstm.batch_first
    ):
        return False
    return lstm.bias


def _get_layer(lstm: nn.LSTM, layer: int) -> tuple[Tensor, Tensor, Tensor]:
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    input_weight, hidden_weight, input_bias, hidden_bias = (getattr(lstm, f"{name}_l{layer}") for name in names)
    return input_weight, hidden_weight, input_bias + hidden_bias


def run_step(lstm: nn.LSTM, features: Tensor, state: LSTMState, episode_starts: Tensor) -> tuple[Tensor, LSTMState]:
    """Advance ``state``, ``[layers, n, size]``, by one step. It is zeroed where ``episode_starts`` is 1."""
    hidden, cells = (part * (1 - episode_starts).view(1, -1, 1) for part in state)
    if not is_standard(lstm):
        outputs, next_state = lstm(features.unsqueeze(0), (hidden, cells))
        return outputs[0], next_state
    next_hidden, next_cells = [], []
    for layer in range(lstm.num_layers):
        input_weight, hidden_weight, bias = _get_layer(lstm, layer)
        gates = functional.linear(features, input_weight, bias) + functional.linear(hidden[layer], hidden_weight)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        next_cells.append(forget_gate.sigmoid() * cells[layer] + input_gate.sigmoid() * candidate.tanh())
        next_hidden.append(features := output_gate.sigmoid() * next_cells[-1].tanh())
    return features, (torch.stack(next_hidden), torch.stack(next_cells))


def run_sequences(lstm: nn.LSTM, features: Tensor, states: LSTMState, starts: Tensor) -> Tensor:
    """Rows are steps of sequences. Where ``starts`` is true, one begins from ``states`` ``[n, layers, size]``."""
    if not (is_standard(lstm) and features.is_cpu and features.dtype == lstm.weight_hh_l0.dtype == torch.float32):
        padding = Padding(starts)
        inputs = padding.pad(features).unflatten(0, (len(padding.lengths), -1))
        outputs, _ = lstm(inputs.transpose(0, 1), padding.select_states(states))
        return padding.unpad(outputs.transpose(0, 1).flatten(0, 1))
    for layer in range(lstm.num_layers):
        input_weight, hidden_weight, bias = _get_layer(lstm, layer)
        inputs = functional.linear(features, input_weight, bias).float()
        features = _Recurrence.apply(inputs, hidden_weight, states[0][:, layer], states[1][:, layer], starts)
    return features


class Padding:
    """Converts between packed rows and sb3-contrib's layout, in which each sequence is padded to the longest."""

    def __init__(self, starts: Tensor) -> None:
        self._first_rows = starts.nonzero()[:, 0]
        self.lengths = self._first_rows.diff(append=self._first_rows.new_tensor([len(starts)])).tolist()
        self._is_row = self.pad(torch.ones_like(starts))

    def pad(self, rows: Any) -> Any:
        return map_leaves(lambda part: pad_sequence([*part.split(self.lengths)], batch_first=True).flatten(0, 1), rows)

    def unpad(self, padded: Any) -> Any:
        return map_leaves(lambda part: part[self._is_row], padded)

    def select_states(self, states: Any) -> Any:
        """From each row's ``[n, layers, size]`` to each sequence's ``[layers, sequences, size]``."""
        return map_leaves(lambda part: part[self._first_rows].transpose(0, 1).contiguous(), states)
