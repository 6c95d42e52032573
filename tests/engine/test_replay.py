"""A step that follows its script is not recorded again, and no change to the step gets past the script."""

from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from layer_checks import assert_close, launches
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

import backthrough as bt
from backthrough.cells import CELLS
from backthrough.engine.tracing import trace

X = torch.linspace(-2, 2, 48).reshape(6, 4, 2)
pytestmark = pytest.mark.filterwarnings("ignore:Running on the reference loop")


@contextmanager
def recordings():
    with patch.object(trace, "record", wraps=trace.record) as record:
        yield record


class Model(nn.Module):
    """Its new state is `finish(cell, y)`, in a cell or in a scan."""

    def __init__(self, finish, scanned):
        class Mine(bt.Cell):
            def forward(self, x, h):
                return finish(self, self.read(x) + h / 2)

        super().__init__()
        torch.manual_seed(0)
        self.layer, self.scanned = bt.nn.Recurrent(Mine, 2, 4), scanned
        cell = self.cell = self.layer.cells[0]
        cell.read, cell.on, cell.gain = nn.Linear(2, 4), False, nn.Parameter(torch.rand(4))
        cell.register_buffer("cut", torch.tensor([1]))
        cell.register_buffer("rate", torch.tensor(0.5))

    def forward(self):
        if self.scanned:
            return bt.scan(lambda h, x: (self.cell(x, h),) * 2, torch.zeros(4, 4), X)[1]
        return self.layer(X)[0]

    def results(self):
        output = self()
        return output.detach(), *torch.autograd.grad(output.sum(), self.cell.read.weight)

    def expected(self):
        with bt.reference():
            return self.results()

    def warm_up(self):
        """The first call may make PyTorch import more of itself, which outdates a script."""
        self.results(), self.results()


@pytest.fixture(params=[False, True], ids=["cell", "scan"])
def scanned(request):
    return request.param


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_unchanged_step_is_not_recorded_again(name, mode):
    layer = bt.nn.Recurrent(type("Mine", (CELLS[name],), {}), 2, 3)
    theirs = getattr(nn, name.upper())(2, 3)
    with mode():
        layer(X), layer(X)
    with torch.no_grad():
        cell = layer.cells[0]
        ours = cell.from_x.weight, cell.from_h.weight, cell.from_x.bias, cell.from_h.bias
        for weight, given in zip(ours, theirs.parameters(), strict=True):
            weight.copy_(given)
    with mode(), recordings() as record, launches() as calls:
        assert_close(layer(X)[0], theirs(X)[0])
    assert (record.call_count, calls.call_count) == (0, 1)


def test_a_scan_that_is_replayed_reads_the_tensors_of_this_call():
    def run(u, w, b):
        return bt.scan(lambda h, x: (torch.tanh(F.linear(h, w, b) + x @ u),) * 2, torch.zeros(4, 2), X)[1]

    def draw():
        return torch.rand(2, 2), torch.rand(2, 2), torch.rand(2)

    run(*draw()), run(*draw())
    u, w, b = draw()
    for weights, recorded in ((u, w, b), 0), ((w, u, b), 0), ((w, w, b), 1), ((u, w, b), 1):
        with recordings() as record:
            found = run(*weights)
        with bt.reference():
            assert_close(found, run(*weights))
        assert record.call_count == recorded


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, in_place):
        if in_place:
            ctx.mark_dirty(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


class SigmoidForTanh(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.sigmoid if func is torch.tanh else func)(*args, **(kwargs or {}))


class SigmoidForTanhInATen(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (torch.sigmoid if func is torch.ops.aten.tanh.default else func)(*args, **(kwargs or {}))


def within(context):
    def finish(cell, y):
        with context() if cell.on else nullcontext():
            z = torch.tanh(y)
        return y + z

    return finish


def unseen(cell, y):
    with torch._C.DisableTorchFunction():
        if cell.on:
            y.detach().neg_()
    return y


def swallowing(cell, y):
    try:
        return -y if cell.on else y
    except:  # noqa: E722
        return y


def switch(cell):
    cell.on = True


CHANGES = {
    "one more call": (lambda c, y: -y if c.on else y, switch),
    "one call fewer": (lambda c, y: y if c.on else -y, switch),
    "another function": (lambda c, y: y.sigmoid() if c.on else y.tanh(), switch),
    "another result": (lambda c, y: (y.tanh(), y.sigmoid())[c.on], switch),
    "operands swapped": (lambda c, y: torch.sub(*(y, y.tanh())[:: -1 if c.on else 1]), switch),
    "keyword": (lambda c, y: torch.add(y, c.gain, alpha=1 + c.on), switch),
    "slice": (lambda c, y: y * y[:, int(c.on) : 1 + c.on], switch),
    "numpy scalar": (lambda c, y: y / np.sqrt(2 + c.on), switch),
    "another weight": (lambda c, y: y * (c.gain if c.on else c.read.bias), switch),
    "shape of a weight": (
        lambda c, y: y * c.gain,
        lambda c: setattr(c, "gain", nn.Parameter(c.gain.data[:, None])),
    ),
    "custom function": (lambda c, y: Reversed.apply(y, False) if c.on else y, switch),
    "custom function in place": (lambda c, y: Reversed.apply(y, True) if c.on else y, switch),
    "gradients off": (within(torch.no_grad), switch),
    "function mode": (within(SigmoidForTanh), switch),
    "dispatch mode": (within(SigmoidForTanhInATen), switch),
    "call past the function mode": (unseen, switch),
    "bare except": (swallowing, switch),
}
# These steps have no script.
READS_OF_VALUES = {
    "item": (lambda c, y: y * c.gain[0].item(), lambda c: c.gain.data.fill_(0.9)),
    "branch on a weight": (lambda c, y: y if c.gain.min() > 0 else -y, lambda c: c.gain.data.fill_(-1)),
    "gradient of a weight": (
        lambda c, y: y if c.gain.grad is None else -y,
        lambda c: setattr(c.gain, "grad", torch.ones(4)),
    ),
    "tensor as a number": (lambda c, y: torch.add(y, y, alpha=c.rate), lambda c: c.rate.fill_(0.9)),
    "slice by a tensor": (lambda c, y: y * y[:, : c.cut[0]].mean(1, True), lambda c: c.cut.fill_(2)),
    "split by a tensor": (
        lambda c, y: torch.cat(y.tensor_split(c.cut, 1)[::-1], 1),
        lambda c: c.cut.fill_(2),
    ),
    "tensor of weights": (
        lambda c, y: y * y.new_tensor([*c.gain.detach()]),
        lambda c: c.gain.data.fill_(0.9),
    ),
}


@pytest.mark.parametrize("name", [*CHANGES, *READS_OF_VALUES])
def test_a_change_after_the_first_calls_takes_effect(name, scanned):
    finish, change = (CHANGES | READS_OF_VALUES)[name]
    model = Model(finish, scanned)
    model.warm_up()
    with recordings() as record:
        before = model.results()
    assert record.call_count == (name in READS_OF_VALUES)
    change(model.cell)
    found = model.results()
    assert_close(found, model.expected())
    assert not all(map(torch.allclose, found, before))


def test_a_users_function_is_not_trusted_as_pytorchs_are(scanned):
    def signed(y):
        if has_torch_function((y,)):
            return handle_torch_function(signed, (y,), y)
        return y * sign

    model, sign = Model(lambda cell, y: signed(y), scanned), 1
    model.warm_up()
    sign = -1
    assert_close(model.results(), model.expected())


def test_a_patch_beneath_one_of_pytorchs_functions_takes_effect(scanned, monkeypatch):
    model = Model(lambda cell, y: F.relu(y), scanned)
    model.warm_up()
    monkeypatch.setattr(torch, "relu", torch.tanh)
    assert_close(model.results(), model.expected())


def test_a_mode_around_the_call_takes_effect(scanned):
    model = Model(lambda cell, y: torch.tanh(y), scanned)
    model.warm_up()
    with SigmoidForTanh():
        assert_close(model.results(), model.expected())


def test_a_cache_within_the_step_holds_real_values():
    @cache
    def ramp():
        return torch.linspace(0, 1, 4)

    model = Model(lambda cell, y: y * ramp(), scanned=True)
    for _ in range(3):
        ramp.cache_clear()
        model()
        assert torch.equal(ramp(), torch.linspace(0, 1, 4))


def test_a_side_effect_that_begins_later_is_noticed(scanned):
    def finish(cell, y):
        cell.steps += cell.on
        return y if cell.steps < 3 else -y

    model = Model(finish, scanned)
    model.cell.steps = 0
    model.warm_up()
    model.cell.on = True
    found, model.cell.steps = model.results(), 0
    assert_close(found, model.expected())
