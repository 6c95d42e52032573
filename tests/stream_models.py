"""Models that can be streamed, each with the shape of an example and its axis of time."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import backthrough as bt
from backthrough.cells import CELLS


class Wrapped(nn.Module):
    """The function takes x and then the layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Leaky(bt.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.linear, self.norm = nn.Linear(input_size + hidden_size, hidden_size), nn.LayerNorm(hidden_size)
        self.leak = nn.Parameter(torch.randn(hidden_size))

    def forward(self, x, h):
        return torch.lerp(h, (0.3 * self.norm(self.linear(torch.cat([x, h], -1)))).sin(), self.leak.sigmoid())


def with_head(layer, width):
    return Wrapped(lambda x, layer, head: head(layer(x)[0]), layer, nn.Linear(width, 2))


def cell(kind):
    layer = bt.nn.Recurrent(kind, 3, 8, batch_first=True)
    return with_head(layer, layer.cells[0].state_sizes[0]), (1, 9, 3), 1


def scan():
    rate, start = torch.rand(3) / 2 + 0.1, torch.randn(3)

    def step(state, x):
        level = state["level"] + rate * (x - state["level"])
        return {"level": level, "peak": torch.maximum(0.9 * state["peak"], x.abs())}, level / (
            1 + state["peak"]
        )

    return lambda x: bt.scan(step, {"level": start, "peak": torch.ones(3)}, x)[1], (9, 3), 0


def convolution_and_skip():
    def forward(x, first, norm, second, layer, head):
        y = F.gelu(norm(first(F.pad(x.transpose(1, 2), (2, 0)))))
        y = (y + second(y)[..., :-8].relu_()).transpose(1, 2)
        return head(layer(y)[0] + y) + x

    norm = nn.BatchNorm1d(8)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    layers = (
        nn.Conv1d(3, 8, 3),
        norm,
        nn.Conv1d(8, 8, 3, dilation=4, padding=8),
        nn.GRU(8, 8, batch_first=True),
    )
    return Wrapped(forward, *layers, nn.Linear(8, 3)), (2, 9, 3), 1


def padded_once():
    """The input is padded for all layers at once, so the later ones start from what the earlier made of zeros."""

    def forward(x, *layers):
        y = F.pad(x, (7, 0))
        for layer in layers:
            z = layer(y).tanh()
            y = z + y[..., -z.shape[-1] :]
        return y

    return Wrapped(forward, *(nn.Conv1d(4, 4, 2, dilation=d) for d in (1, 2, 4))), (1, 4, 9), 2


def grouped():
    def forward(x, depthwise, halves):
        return halves(F.pad(depthwise(F.pad(x, (6, 0), mode="replicate")), (1, 0), value=0.5))

    return (
        Wrapped(forward, nn.Conv1d(3, 6, 4, dilation=2, groups=3), nn.Conv1d(6, 4, 2, groups=2)),
        (3, 3, 9),
        -1,
    )


def learned_start():
    start = torch.randn(2, 1, 5)
    layer = nn.GRU(3, 5, 2, dropout=0.5)
    return (
        Wrapped(lambda x, layer: layer(x, start.expand(-1, x.shape[1], -1).contiguous()), layer),
        (9, 4, 3),
        0,
    )


def shifts(x):
    change = F.pad(x.diff(dim=1), (0, 0, 1, 0), value=2.0)
    late = F.pad(x[:, 3:] * x[:, :-3], (0, 0, 5, 0))[:, :-2]
    return torch.cat([change, late, torch.cat([x[:, :1], x[:, :-1]], 1), x - x[:, 0, None]], -1)


def heads(x, linear, norm):
    batch, steps, _ = x.shape
    y = linear(x.reshape(batch * steps * 2, 3)).softmax(-1)
    return norm(y.view(batch * steps, 8)).view(batch, steps, 2, 4).permute(0, 2, 3, 1)


def oscillator(x):
    _, wave = bt.scan(lambda s, _: (s.flip(0) * torch.tensor([0.9, -1.0]), s[0]), torch.ones(2), len(x))
    return x * wave


def indexed_loop(x, first, second, head):
    state, outputs = (torch.zeros(len(x), 6), torch.ones(len(x), 6)), []
    for t in range(x.shape[1]):
        state = first(x[:, t], state)
        outputs.append(state[0])
    h, rows = x.new_zeros(len(x), 6), []
    for frame in torch.stack(outputs):
        rows.append(h[:, None])
        h = second(frame, h)
    return head(torch.cat(rows, 1)) + x


def layer_in_a_loop(x, layer):
    h, padded, outputs = torch.zeros(1, 1, 4), F.pad(x, (0, 0, 1, 0)), []
    for t in range(x.shape[1]):
        y, h = layer(padded[:, t + 1 : t + 2] - padded[:, t : t + 1], h)
        outputs.append(y)
    return torch.cat(outputs, 1)


def filled_buffer(x):
    level, outputs = x[:, 0], torch.empty(len(x), x.shape[1], 3)
    for t in range(x.shape[1]):
        outputs[:, t] = level
        level = torch.lerp(level, x[:, t], 0.3)
    return outputs


MAIN = {name: lambda name=name: cell(name) for name in CELLS}
MAIN |= {"own cell": lambda: cell(Leaky), "scan": scan, "convolution": convolution_and_skip}
OTHERS = {
    "bare": lambda: (nn.LSTM(3, 6, 2, proj_size=4), (9, 2, 3), 0),
    "unbatched": lambda: (with_head(nn.RNN(3, 5, nonlinearity="relu", bias=False), 5), (9, 3), 0),
    "drop-in": lambda: (with_head(bt.nn.LSTM(3, 40, batch_first=True), 40), (3, 1, 3), 1),
    "wide": lambda: (with_head(bt.nn.GRU(100, 150, batch_first=True), 150), (2, 9, 100), 1),
    "resets": lambda: (
        Wrapped(lambda x, layer: layer(x, resets=x[..., 0] > 1), bt.nn.GRU(3, 4)),
        (9, 2, 3),
        0,
    ),
    "learned start": learned_start,
    "padded once": padded_once,
    "grouped": grouped,
    "shifts": lambda: (shifts, (2, 9, 3), 1),
    "echo": lambda: (lambda x: x + 0.5 * F.pad(x, (300, 0))[: len(x)], (9,), 0),
    "heads": lambda: (Wrapped(heads, nn.Linear(3, 4), nn.GroupNorm(2, 8)), (2, 9, 6), 1),
    "across the batch": lambda: (lambda x: x - x.mean(0), (3, 9, 2), 1),
    "loops": lambda: (
        bt.accelerate(Wrapped(indexed_loop, nn.LSTMCell(3, 6), nn.GRUCell(6, 6), nn.Linear(6, 3))),
        (2, 9, 3),
        1,
    ),
    "layer in a loop": lambda: (Wrapped(layer_in_a_loop, nn.GRU(3, 4, batch_first=True)), (1, 9, 3), 1),
    "loop with a buffer": lambda: (filled_buffer, (2, 9, 3), 1),
    "oscillator": lambda: (oscillator, (9,), 0),
}


def built(name):
    """Return the model, its stream, and a function that gives a random input of a length with the model's output."""
    torch.manual_seed(0)
    model, shape, time = (MAIN | OTHERS)[name]()
    live = bt.stream(model, torch.zeros(shape), time=time)

    @torch.no_grad()
    def case(steps):
        """Both have time as their first axis."""
        x = torch.randn(steps, *np.delete(shape, time))
        y = (model.eval() if isinstance(model, nn.Module) else model)(x.movedim(0, time))
        y = y[0] if isinstance(y, tuple) else y
        return x.numpy(), y.movedim(y.shape.index(steps), 0).contiguous().numpy()

    return live, case
