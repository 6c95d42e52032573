"""Each of these is a way in which people write a loop. All must compile, and give what Python gives."""

# ruff: noqa: B905, B007, SIM108
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from loop_checks import check, sample
from torch import nn

Pair = namedtuple("Pair", "h c")
FORMS = []


def form(function):
    FORMS.append(function)
    return function


def cell(x, h, w):
    return torch.tanh(x + h @ w)


@dataclass
class State:
    h: torch.Tensor
    steps: int = 0


@form
def forwards(x, w):
    h, hs = torch.zeros(3, 4), []
    for t in range(len(x)):
        h = cell(x[t], h, w)
        hs.append(h)
    return torch.stack(hs), h, t


@form
def backwards(x, w):
    h, out = torch.zeros(3, 4), torch.zeros_like(x)
    for t in reversed(range(len(x))):
        out[t] = h = cell(x[t], h, w)
    return out


@form
def in_strides(x, w):
    h, hs = torch.zeros(3, 4), []
    for t in range(-1, -len(x), -2):
        h = cell(x[t], h, w)
        hs.append(h)
    return hs


@form
def over_a_tensor(x, w):
    h, hs = torch.zeros(3, 4), []
    for t, row in enumerate(x, start=3):
        h = cell(row, h, w)
        hs += [h[None]]
    return torch.cat(hs), t, row


@form
def over_unbind(x, w):
    h, hs = torch.zeros(3, 4), []
    for row in reversed(x.transpose(0, 1).unbind(1)):
        h = cell(row, h, w)
        hs.append(h)
    return torch.stack(hs[::-1], 1)


@form
def over_lists(x, w):
    h, rows, numbers = torch.zeros(3, 4), list(x.split(1)), []
    for row, number in zip(rows, [k * k for k in range(50)]):
        h = cell(row[0], h, w)
        numbers.append(number)
    return h, numbers


@form
def indexing_a_list(x, w):
    h, rows = torch.zeros(3, 4), x.unbind()
    for t in range(len(rows)):
        h = cell(rows[t], h, w)
    return h


@form
def time_last(x, w):
    x = x.permute(1, 2, 0)
    h, out = torch.zeros(3, 4), torch.empty(3, 4, x.shape[-1])
    for t in range(x.shape[-1]):
        h = cell(x[..., t], h, w)
        out[:, :, t] = h
    return out


@form
def neighbours(x, w):
    h = torch.zeros(3, 4)
    for t in range(len(x) - 1):
        h = cell(x[t + 1] - x[t - 1], h, w)
    return h


@form
def slices(x, w):
    x = x.transpose(0, 1)
    h, out = torch.zeros(3, 1, 4), torch.zeros_like(x)
    for t in range(x.shape[1] - 2):
        h = cell(x[:, t : t + 1] + x[:, t : t + 3].sum(1, keepdim=True), h, w)
        out[:, t : t + 1] = h
    return out


@form
def a_view_made_in_the_step(x, w):
    h = torch.zeros(3, 4)
    for t in range(len(x)):
        h = cell(x.transpose(0, 1).select(1, t), h, w)
    return h


@form
def cat_as_it_goes(x, w):
    h, out = torch.zeros(3, 4), None
    for row in x:
        h = cell(row, h, w)
        out = h[:, None] if out is None else torch.cat([out, h[:, None]], dim=1)
    return out


@form
def running_sums(x, w):
    h, loss, total = torch.zeros(3, 4), 0, torch.zeros(3, 4)
    same = total
    for row in x:
        h = cell(row, h, w)
        loss = loss + h.square().sum(1)
        total += h
    return loss, same


@form
def first_step_apart(x, w):
    hs = []
    for t in range(len(x)):
        if t == 0:
            h = x[0]
        else:
            h = cell(x[t], h, w)
        hs.append(h)
    return torch.stack(hs)


@form
def the_last_one_appended(x, w):
    hs = [torch.zeros(3, 4)]
    for row in x:
        hs.append(cell(row, hs[-1], w))
    return torch.stack(hs)


@form
def the_row_written_last(x, w):
    out = torch.zeros(3, 41, 4)
    for t in reversed(range(len(x))):
        out[:, t, :] = x[t] + 0.9 * out[:, t + 1]
    return out


@form
def blocks(x, w):
    x = x.reshape(-1, 4)
    h, out = torch.zeros(3, 4), torch.zeros(120, 4)
    for start in range(0, len(x), 3):
        out[start : start + 3] = h = cell(x[start : start + 3], h, w)
    return out


@form
def a_test_on_t(x, w):
    h, hs = torch.zeros(3, 4), []
    for t in range(len(x)):
        h = cell(x[t], h, w)
        if t < 20:
            continue
        hs.append(h)
    else:
        hs.append(-h)
    return torch.stack(hs)


@form
def t_as_a_number(x, w):
    h, lengths, gains = torch.zeros(3, 4), torch.tensor([[9], [40], [25]]), np.linspace(0, 1, 40)
    for t in range(len(x)):
        h = torch.where(t < lengths, cell(x[t] * gains[t] + math.sin(0.1 * t), h, w), h)
    return h


@form
def counters(x, w):
    h, out, row, time, times = torch.zeros(3, 4), torch.zeros(41, 3, 4), 1, 0.3, []
    for each in x:
        out[row] = h = cell(each, h, w)
        row += 1
        time += 0.1
        times.append((row, time))
    return out, row, time, times


@form
def state_in_containers(x, w):
    zero = torch.zeros(3, 4)
    layers, named, pair, history = [zero, zero], {"h": zero}, Pair(zero, zero), []
    for row in x:
        for k in range(2):
            row = layers[k] = cell(row, layers[k], w)
        named["h"] = named["h"] + row
        pair = Pair(0.5 * pair.c, row - pair.h)
        history.append({"pair": pair, "kind": "step"})
    return layers, named, pair, history


@form
def state_in_a_dataclass(x, w):
    state, states = State(torch.zeros(3, 4)), []
    for row in x:
        state = State(cell(row, state.h, w), state.steps + 1)
        states.append(state)
    return states, state


@form
def noise(x, w):
    h = torch.zeros(3, 4)
    for row in x:
        h = cell(nn.functional.dropout(row, 0.3), h, w) + 0.1 * torch.randn(3, 4)
    return h


@form
def a_state_built_in_parts(x, w):
    h, hs = x[0] * 1, []
    for row in x:
        new = h.clone()
        new[:, :2], new[:, 2:] = h[:, 2:], row[:, :2]
        h = new
        hs.append(h)
    return torch.stack(hs)


@form
def inserting_at_the_front(x, w):
    h, hs = torch.zeros(3, 4), [x[0]]
    for t in reversed(range(len(x))):
        h = cell(x[t], h, w)
        hs.insert(0, h)
    return hs


@form
def a_tensor_made_from_t(x, w):
    h = torch.zeros(3, 4)
    for t in range(len(x)):
        h = cell(x[t] * torch.tensor(0.1 * t) + torch.full((3, 1), t) / 40, h, w)
    return h


@form
def a_buffer_that_is_used_again(x, w):
    h, rows = torch.zeros(3, 4), x * 1
    for t in range(len(x)):
        h = cell(rows[t], h, w)
    rows[:] = h
    return rows


@form
def masks(x, w):
    h = torch.zeros(3, 4)
    for row in x:
        h = cell(row, h, w).clone()
        h[h < -0.5] = 0.0
        large = h > row
        h[large] = row[large]
    return h


@form
def a_branch_on_data(x, w):
    h = torch.zeros(3, 4)
    for row in x:
        if row[0, 0] > 0:
            h = 0.5 * h + row[0, 0].sqrt()
        else:
            h = cell(row, h, w)
    return h


@form
@torch.no_grad()
def under_a_decorator(x, w):
    h: torch.Tensor = torch.zeros(3, 4)
    for row in x:
        new: torch.Tensor = cell(row, h, w)
        h = new
    return h


@form
def in_a_helper(x, w):
    def inner(rows):
        return forwards(rows, w)

    return inner(x)


@pytest.mark.parametrize(
    "function", [*FORMS[:12], *(pytest.param(each, marks=pytest.mark.slow) for each in FORMS[12:])]
)
def test_it_compiles_and_gives_what_python_gives(function):
    assert "Compiled" in check(function)


class Stepping(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.state = layer, None

    def advance(self, x):
        y, self.state = self.layer(x.unsqueeze(int(self.layer.batch_first)), self.state)
        return y

    def forward(self, x, w):
        self.state, ys = None, []
        for row in x:
            ys.append(self.advance(row))
        return torch.cat(ys, int(self.layer.batch_first))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5),
        lambda: nn.LSTM(4, 5, proj_size=3, bias=False, batch_first=True),
        lambda: nn.GRU(4, 5, 2, bidirectional=True),
        lambda: nn.RNN(4, 5, 2, nonlinearity="relu", dropout=0.3),
    ],
)
def test_a_layer_called_on_one_step(make):
    torch.compiler.reset()  # This imports PyTorch's compiler, as any optimiser does, and our layers then hide from it.
    assert "Compiled" in check(Stepping(make()))


def test_a_new_batch_size_or_length_makes_no_new_kernels(monkeypatch):
    from backthrough.engine.cpu import jit

    def anywhere(x, w):
        h = x.new_zeros(x.shape[1:])
        for t in range(len(x)):
            h = cell(x[t], h, w)
        return h

    check(anywhere)
    monkeypatch.setattr(jit.Kernel, "__init__", None)
    for steps, batch in ((17, 2), (64, 4), (30, 7), (21, 1)):
        assert "Compiled" in check(anywhere, lambda: sample(steps, batch))  # noqa: B023
