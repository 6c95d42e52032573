"""What a stream could not compute is refused with its cause, whatever the example shows."""

import pytest
import torch
from stream_models import Wrapped
from torch import nn
from torch.nn import functional as F

import backthrough as bt


def across(layer):
    return Wrapped(lambda x, layer: layer(x.transpose(1, 2)), layer)


def smoothed(x, **options):
    return bt.scan(lambda s, v: (0.5 * s + v, s), torch.zeros(1, 4), x.transpose(0, 1), **options)[1]


def with_last_state(x, layer):
    y, h = layer(x)
    return y + h[0, :, None]


def in_chunks(x, layer):
    return torch.cat([layer(part)[0] for part in x.split(10**6, 1)], 1)


def written_late(x):
    y = x.clone()
    y[:, 10**6 :] = 0
    return y


def looping(step, finish=lambda outputs: torch.stack(outputs, 1)):
    def model(x):
        h, outputs = torch.zeros(1, 4), []
        for t in range(x.shape[1]):
            h = step(h, x, t)
            outputs.append(h)
        return finish(outputs)

    return model


def counting(x):
    count = 0

    def step(s, v):
        nonlocal count
        count += 1
        return s, v * (count < 10**6)

    return bt.scan(step, torch.zeros(1), x.transpose(0, 1))[1]


def gru(**options):
    return nn.GRU(4, 4, batch_first=True, **options)


REFUSED = {
    "bidirectional": (gru(bidirectional=True), "looks ahead: it has a bidirectional layer"),
    "ours both ways": (bt.nn.Recurrent("lstm", 4, 4, batch_first=True, bidirectional=True), "looks ahead"),
    "reverse scan": (lambda x: smoothed(x, reverse=True), "looks ahead: it runs .* backwards"),
    "lengths": (lambda x: smoothed(x, lengths=[3]), "passes lengths"),
    "centred": (
        across(nn.Conv1d(4, 4, 3, padding=1)),
        r"looks ahead by 1 step \(test_refusals.py:\d+\)|by 1 step\.",
    ),
    "far ahead": (across(nn.Conv1d(4, 4, 3, padding="same", dilation=2000)), "looks ahead by 2,000 steps"),
    "transposed": (
        across(nn.ConvTranspose1d(4, 4, 3, padding=900, dilation=900)),
        "along time, with convolution",
    ),
    "far, on a shared axis": (
        Wrapped(lambda x, f: f(x.view(1, 1, -1)).view(x.shape), nn.Conv1d(1, 1, 3, 1, 900, 900)),
        "with convolution",
    ),
    "doubles": (gru().double(), r"model.float\(\)"),
    "unpadded": (across(nn.Conv1d(4, 4, 3)), "returns 2 steps fewer"),
    "uncut": (across(nn.Conv1d(4, 4, 3, padding=2)), "returns 2 steps more"),
    "strided": (across(nn.Conv1d(4, 4, 1, stride=2)), "changes the rate"),
    "reflected": (lambda x: F.pad(x.transpose(1, 2), (1, 0), mode="reflect")[..., :-1], "reflection_pad1d"),
    "norm over time": (across(nn.GroupNorm(1, 4)), "along time, with native_group_norm"),
    "instance norm": (across(nn.InstanceNorm1d(4)), "norm"),
    "faint mean": (lambda x: x + 1e-9 * x.mean(1, keepdim=True), r"with mean \(test_refusals.py:\d+\)"),
    "limiter": (lambda x: x / x.abs().amax().clamp(min=1e6), "along time, with amax"),
    "flip": (lambda x: x.flip(1), "with flip"),
    "roll": (lambda x: x.roll(20), "with roll"),
    "softmax": (lambda x: x.softmax(1), "with _softmax"),
    "scrambled": (lambda x: x.reshape(1, 4, -1), "with view"),
    "last frame": (lambda x: x - x[:, -1:], "fixed part"),
    "last frame zeroed": (lambda x: F.pad(x[:, :-1], (0, 0, 0, 1)), "replaces the last steps"),
    "last state": (Wrapped(with_last_state, gru()), "state after the last step"),
    "only the last": (Wrapped(lambda x, layer: layer(x)[0][:, -1], gru()), "returns no sequence"),
    "two outputs": (lambda x: (x, -x), "returns 2 sequences"),
    "cut off late": (lambda x: x[:, : 10**6], "fixed part"),
    "written late": (written_late, "cannot be streamed"),
    "chunks": (Wrapped(in_chunks, gru()), "with split"),
    "late branch": (lambda x: x.tanh() if x.shape[1] > 50_000 else x.sin(), "something else for"),
    "position": (lambda x: x + torch.arange(x.shape[1])[:, None], "position in it, with arange"),
    "length": (lambda x: x / x.shape[1] ** 0.5, "uses the length"),
    "length with a cap": (lambda x: x / min(x.shape[1], 100), r"uses the length.*test_refusals.py:\d+"),
    "length as a filling": (lambda x: x / torch.full((1,), x.shape[1]), "uses the length"),
    "only the example's length": (lambda x: x + (x.shape[1] == 6), "differ from its whole call, by 1 at"),
    "warmed up": (
        Wrapped(lambda x, layer: layer(F.pad(x, (0, 0, 3, 0)))[0][:, 3:], gru()),
        "warms a layer or a scan up on padding",
    ),
    "read late": (
        Wrapped(lambda x, layer: layer(F.pad(x, (0, 0, 0, 3)))[0][:, 3:], gru()),
        "looks ahead by 3 steps",
    ),
    "padded after the layer": (
        Wrapped(lambda x, layer: F.pad(layer(x.diff(dim=1))[0], (0, 0, 1, 0)), gru()),
        "scan on 1 step fewer",
    ),
    "large integers": (lambda x: ((x.long() + 100) * 1000003 % 97).float(), "integer of 16,777,216"),
    "no such token": (lambda x: F.embedding(x.long() - 1, torch.eye(3)), "example's first frame"),
    "attention": (nn.TransformerEncoderLayer(4, 1, 4, batch_first=True), "attention"),
    "wrong axis": (
        Wrapped(lambda x, layer: layer(x[0].T[..., None])[0], nn.GRU(1, 4)),
        "axis that is not time",
    ),
    "branch on data": (lambda x: x if x.max() < 1e6 else -x, "branches on its data"),
    "noise": (lambda x: F.dropout(x, 1e-9), "random numbers"),
    "counter": (counting, "changes other Python state"),
    "loop with a late branch": (
        looping(lambda h, x, t: h + x[:, t] if t != 5000 else h * 0),
        "near step (4,99|5,00)",
    ),
    "loop with a late factor": (looping(lambda h, x, t: h * max(1, t - 5000) + x[:, t]), "near step 5,00"),
    "loop with a slow clock": (looping(lambda h, x, t: h + x[:, t] * (1 + t // 5000)), "counter|near step"),
    "loop that starts again": (looping(lambda h, x, t: h + x[:, t % 5000]), "counter|near step"),
    "loop with a clock": (looping(lambda h, x, t: h + x[:, t] * t), "not all alike"),
    "loop backwards": (looping(lambda h, x, t: h + x[:, -1 - t]), "not all alike"),
    "loop that wraps round": (looping(lambda h, x, t: h + x[:, t - 1]), "more than the next frame"),
    "loop less one step": (
        looping(lambda h, x, t: h + x[:, t], lambda ys: torch.stack(ys, 1) - ys[1]),
        "looks ahead",
    ),
    "unknown operator": (lambda x: x.sort(-1).values, "calls sort"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_is_refused_with_the_cause_on_an_example_of_zeros(name):
    model, cause = REFUSED[name]
    with pytest.raises(bt.InputError, match=cause):
        bt.stream(model, torch.zeros(1, 6, 4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_and_left_as_it_was():
    model = torch.jit.script(nn.Dropout())
    with pytest.raises(bt.InputError, match="TorchScript"):
        bt.stream(model, torch.zeros(1, 6, 4))
    assert model.training


@pytest.mark.parametrize(
    ("example", "time", "message"),
    [
        (torch.zeros(1, 0, 4), 1, "at least one step"),
        (torch.zeros(1, 5, 4), 3, "time=3"),
        (torch.zeros(1, 5, 4, dtype=torch.int16), 1, "holds int16"),
        ("sound.wav", 0, "real numbers"),
        (torch.zeros(1, 5, 3), 1, r"fails on an input of shape \(1, \d+, 3\)"),
    ],
)
def test_a_bad_example_is_refused(example, time, message):
    with pytest.raises(bt.InputError, match=message):
        bt.stream(gru(), example, time)
