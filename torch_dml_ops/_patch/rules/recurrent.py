"""The fused cells that torch asks of every GPU for LSTM and GRU. Each keeps its gates for its backward."""

import torch
from torch import Tensor

from ..rule import Rule

aten = torch.ops.aten
Tensors = tuple[Tensor | None, ...]


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    inputs: Tensor, hiddens: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> Tensors:
    enter, forget, new, leave = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    gates = enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_backward(
    of_hidden: Tensor | None, of_cell: Tensor | None, before: Tensor, after: Tensor, gates: Tensor, has_bias: bool
) -> Tensors:
    of_hidden, of_cell = (torch.zeros_like(after) if each is None else each for each in (of_hidden, of_cell))
    (enter, forget, new, leave), squashed = gates.chunk(4, 1), after.tanh()
    of_cell = of_cell + aten.tanh_backward(of_hidden * leave, squashed)
    parts = (
        aten.sigmoid_backward(of_cell * new, enter),
        aten.sigmoid_backward(of_cell * before, forget),
        aten.tanh_backward(of_cell * enter, new),
        aten.sigmoid_backward(of_hidden * squashed, leave),
    )
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru(
    inputs: Tensor, hiddens: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> Tensors:
    from_input, from_state = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = ((from_input[i] + from_state[i]).sigmoid() for i in range(2))
    new = (from_input[2] + reset * from_state[2]).tanh()
    return new + keep * (state - new), torch.cat([reset, keep, new, state, from_state[2]], 1)


def _gru_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> Tensors:
    reset, keep, new, state, from_state = kept.chunk(5, 1)
    of_new = aten.tanh_backward(grad * (1 - keep), new)
    shared = aten.sigmoid_backward(of_new * from_state, reset), aten.sigmoid_backward(grad * (state - new), keep)
    of_gates = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return *of_gates, grad * keep, *(each.sum(0) if has_bias else None for each in of_gates)


RULES = [
    Rule(op, instead=kernel, on_cpu=kernel, why="Has no kernel, and nor has the CPU")
    for op, kernel in (
        (aten._thnn_fused_lstm_cell.default, _lstm),
        (aten._thnn_fused_lstm_cell_backward_impl.default, _lstm_backward),
        (aten._thnn_fused_gru_cell.default, _gru),
        (aten._thnn_fused_gru_cell_backward.default, _gru_backward),
    )
]
