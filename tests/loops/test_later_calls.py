"""A later call does without the symbolic step only if nothing that the step can read has changed."""

import gc
import math
import weakref
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loop_checks import assert_same, cell, check, observed, sample, zero
from torch import nn
from torch.nn.utils import parametrize
from written_loops import LOOPS

import backthrough as bt
from backthrough.loops import capture

GAIN = 1.0


@pytest.fixture
def symbolic_steps(monkeypatch):
    made, step = [], capture.Step
    monkeypatch.setattr(capture, "Step", lambda *given: made.append(1) or step(*given))
    return made


class Padded(nn.Conv1d):
    """Only PyTorch's own code names its attributes."""


@dataclass
class State:
    h: torch.Tensor
    scales: tuple


def helper(h, scale=1.0):
    return h * scale


class Everything(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.act, self.drop = nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5)
        self.conv = Padded(1, 1, 3, padding=2, dilation=2)
        self.options = SimpleNamespace(sign=0.0, finish=torch.sin, gains=[1, {"last": 1}], table=np.ones(1))
        self.mode, self.offset, self.scales = torch.tensor(0.0), torch.zeros(4), (1.0,)
        self.first, self.second = (torch.ones(4),) * 2
        self.eval()

    def forward(self, x, w):
        state, options = State(zero(), self.scales), self.options
        for row in x:
            h = self.drop(self.act(self.linear(state.h) + row)) + self.offset + self.shift
            h = h + 0.1 * self.conv(h[:, None])[:, 0, :4]
            h = options.finish(helper(h)) * options.gains[1]["last"] * float(options.table[0]) * GAIN
            h = h.copysign(torch.tensor(options.sign)) if self.mode == 0 else F.softsign(h)
            h = h * 0.5 if self.first is self.second else h
            state = State(h * state.scales[0], (*state.scales,))
        return state.h


CHANGES = {
    "a weight's values": lambda m, patch: m.linear.weight.data.mul_(2),
    "a weight": lambda m, patch: setattr(m.linear, "weight", nn.Parameter(torch.eye(4))),
    "a frozen weight": lambda m, patch: m.linear.bias.requires_grad_(False),
    "a shape": lambda m, patch: setattr(m, "offset", torch.arange(3.0)[:, None]),
    "a layer": lambda m, patch: setattr(m, "act", nn.Sigmoid()),
    "training": lambda m, patch: m.train(),
    "a hook": lambda m, patch: m.act.register_forward_hook(lambda _, given, h: -h),
    "a hook for gradients": lambda m, patch: m.act.register_full_backward_hook(lambda _, d, __: (2 * d[0],)),
    "what only PyTorch reads": lambda m, patch: vars(m.conv).update(padding=(1,), dilation=(1,)),
    "the sign of zero": lambda m, patch: setattr(m.options, "sign", -0.0),
    "a function": lambda m, patch: setattr(m.options, "finish", torch.cos),
    "an item": lambda m, patch: m.options.gains[1].update(last=0.5),
    "an array": lambda m, patch: m.options.table.fill(0.5),
    "a value that Python reads": lambda m, patch: m.mode.add_(1),
    "which are the same": lambda m, patch: setattr(m, "second", torch.ones(4)),
    "a number within the state": lambda m, patch: setattr(m, "scales", (0.5,)),
    "a class": lambda m, patch: patch.setattr(Everything, "shift", 0.3),
    "a global": lambda m, patch: patch.setitem(globals(), "GAIN", 0.5),
    "a default": lambda m, patch: patch.setattr(helper, "__defaults__", (0.5,)),
    "a function's code": lambda m, patch: patch.setattr(helper, "__code__", (lambda h, _: h / 2).__code__),
    "PyTorch's function": lambda m, patch: patch.setattr(torch, "tanh", torch.sin),
    "PyTorch's class": lambda m, patch: patch.setattr(nn.Tanh, "forward", nn.Sigmoid.forward),
    "a method of tensors": lambda m, patch: patch.setattr(torch.Tensor, "copysign", torch.Tensor.add, False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, symbolic_steps, monkeypatch):
    """The kernels are replaced by a plain replay of the tape, as each change would compile them anew."""

    def replayed(_, recipe, objects, steps, backward):
        states, columns = recipe.pure.unrolled(recipe.pure.arguments(objects, steps), steps)
        return states, list(map(torch.stack, columns))

    def plain(*given):
        with bt.reference():
            return model(*given)

    def results(call):
        torch.manual_seed(0)
        result = call(*given)
        weights = [each for each in model.parameters() if each.requires_grad]
        return [result, *torch.autograd.grad(result.square().sum(), weights)]

    monkeypatch.setattr(capture.Compiler, "run", replayed)
    model, given = bt.accelerate(Everything()), sample(16)
    for _ in range(3):
        symbolic_steps.clear()
        before = results(model)
    assert "Compiled" in bt.explain(model) and not symbolic_steps
    CHANGES[change](model, monkeypatch)
    assert_same(results(model), after := results(plain))
    assert len(before) != len(after) or not all(map(torch.allclose, before, after))


@pytest.mark.parametrize(
    "size",
    [
        lambda row, n: len(row[:, :n].T),
        lambda row, n: len(torch.arange(n)),
        lambda row, n: len((torch.arange(4) < n).nonzero()),
        lambda row, n: len(row.T.tensor_split(n[None])[0]),
    ],
)
def test_a_size_that_a_tensors_value_gives_is_found_again(size):
    def loop(x, n):
        h = zero()
        for row in x:
            h = 0.5 * h + row * size(row, n)
        return h

    fast, x = bt.accelerate(loop), torch.randn(40, 3, 4)
    for n in torch.tensor([2, 2, 2, 2, 3]):
        assert_same([fast(x, n)], [loop(x, n)])


def sign_of_zero(patch):
    sign = torch.tensor(0.0)
    return lambda h: h * math.copysign(1, sign.item()), sign.neg_


def listed_in_a_new_tensor(patch):
    dt = torch.tensor(0.5)
    return lambda h: h * torch.tensor([1, dt, dt, 1]) * h.new_tensor([[dt]]), lambda: dt.fill_(0.25)


def listed_in_an_index(patch):
    k = torch.tensor(1)
    return lambda h: h[:, [0, k, k, 3]], lambda: k.fill_(2)


def class_of_a_parametrised_module(patch):
    class Scaled(nn.Linear):
        gain = 1.0

        def forward(self, h):
            return h * self.bias * self.gain

    layer = parametrize.register_parametrization(Scaled(4, 4), "bias", nn.Tanh())
    return layer, lambda: setattr(Scaled, "gain", 0.5)


def metaclass(patch):
    kind = type("Meta", (type,), {"gain": 1.0})("Options", (), {})
    return lambda h: h * kind.gain, lambda: setattr(type(kind), "gain", 0.5)


def value_of_an_enum(patch):
    mode = Enum("Mode", {"SOFT": {"gain": 1.0}}).SOFT
    return lambda h: h * mode.value["gain"], lambda: mode.value.update(gain=0.5)


def end_of_an_equal_range(patch):
    spans = [range(0, 4, 3)]
    return lambda h: h / spans[0].stop, lambda: spans.__setitem__(0, range(0, 6, 3))


def attribute_that_moves_to_another_tensor(patch):
    a, b = torch.ones(2, 4)
    a.halved = True
    return lambda h: h * a / 2 if hasattr(a, "halved") else h * b, lambda: vars(b).update([vars(a).popitem()])


def other_globals_of_the_same_code(patch):
    def scaled(h):
        return h * GAIN

    twin = FunctionType(scaled.__code__, space := {"GAIN": 1.0})
    return lambda h: twin(scaled(h)), lambda: space.update(GAIN=0.5)


def object_patched_into_pytorch(patch):
    class Scaled:
        def __call__(self, h):
            return h * self.gain

    patch.setattr(F, "softsign", scaled := Scaled())
    scaled.gain = 1.0
    return lambda h: F.softsign(h), lambda: setattr(scaled, "gain", 0.5)


def settings_stored_on_pytorch(patch):
    patch.setattr(torch.nn, "mine", SimpleNamespace(gain=1.0), raising=False)
    return lambda h: h * torch.nn.mine.gain, lambda: setattr(torch.nn.mine, "gain", 0.5)


def namespaces_that_are_compared(patch):
    kept = SimpleNamespace(unnamed=[1])
    return lambda h: h * (1 if kept == SimpleNamespace(unnamed=[1]) else 0.5), lambda: kept.unnamed.append(1)


@pytest.mark.parametrize(
    "make",
    [
        settings_stored_on_pytorch,
        namespaces_that_are_compared,
        sign_of_zero,
        listed_in_a_new_tensor,
        listed_in_an_index,
        class_of_a_parametrised_module,
        metaclass,
        value_of_an_enum,
        end_of_an_equal_range,
        attribute_that_moves_to_another_tensor,
        other_globals_of_the_same_code,
        object_patched_into_pytorch,
    ],
)
def test_a_change_by_a_side_door_takes_effect(make, monkeypatch):
    def loop(x, finish):
        h = zero()
        for row in x:
            h = finish(0.5 * h + row)
        return h

    monkeypatch.setattr(capture, "_shared", {})
    fast, x, (finish, change) = bt.accelerate(loop), torch.randn(16, 3, 4), make(monkeypatch)
    for _ in range(3):
        before = fast(x, finish)
    assert "Compiled" in bt.explain(fast)
    change()
    assert_same([fast(x, finish)], [after := loop(x, finish)])
    assert not torch.allclose(before, after)


def test_a_list_of_inputs_that_stand_still_at_first():
    def loop(x):
        h = zero()
        for row in x:
            h = 0.5 * h + torch.tensor([row[0], 1, 2, 3])
        return h

    x = torch.cat([torch.ones(36, 2), torch.randn(4, 2)])
    assert_same([(fast := bt.accelerate(loop))(x)], [loop(x)])
    assert "torch.stack" in bt.explain(fast)


def test_a_switch_of_pytorchs_takes_effect():
    def loop(x, w):
        h = zero()
        for row in x:
            h = cell(row, h, w) * (0.5 if torch.are_deterministic_algorithms_enabled() else 1)
        return h

    fast, given = bt.accelerate(loop), sample()
    for _ in range(3):
        fast(*given)
    torch.use_deterministic_algorithms(True)
    try:
        assert_same([fast(*given)], [loop(*given)])
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_buffer_that_comes_to_share_the_inputs_memory():
    @torch.no_grad()
    def loop(x, out):
        h = zero()
        for t in range(len(x)):
            out[t] = h = 0.5 * h + x[t]
        return h

    fast, first, second = bt.accelerate(loop), *torch.randn(41, 3, 4).repeat(2, 1, 1).chunk(2)
    for _ in range(3):
        fast(first[:-1], torch.zeros(40, 3, 4))
    assert_same([fast(first[:-1], first[1:])], [loop(second[:-1], second[1:])])


def test_nothing_of_a_call_is_kept_alive():
    def loop(x, w):
        h, hs = zero(), []
        for row in x:
            h = cell(row, h, w)
            hs.append(h)
        return torch.stack(hs)

    fast, references = bt.accelerate(loop), []
    fast(*sample())
    gc.disable()
    try:
        for _ in range(3):
            x, w = sample()
            references += map(weakref.ref, (x, w, fast(x, w)))
        del x, w
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spiking", "recurrent_ppo", "rssm", "compressor", "viterbi"])
def test_research_code_needs_no_symbolic_step_while_it_trains(name, symbolic_steps):
    module, given = LOOPS[name]()
    fast = bt.accelerate(module)
    for _ in range(4):
        symbolic_steps.clear()
        fast(*(each.clone() for each in given))
        for weight in fast.parameters():
            weight.data.mul_(0.99)
    assert "Compiled" in bt.explain(fast) and not symbolic_steps


def test_a_surrogate_gradient_that_changes_between_calls():
    class Spike(torch.autograd.Function):
        slope, backward_calls = 1.0, None

        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            if Spike.backward_calls is not None:
                Spike.backward_calls += 1
            return gradient / (1 + Spike.slope * ctx.saved_tensors[0].abs())

    def spiking(x, w):
        h = zero()
        for row in x:
            h = 0.5 * h + row - Spike.apply(h)
        return h

    fast = bt.accelerate(spiking)
    for Spike.slope in (1.0, 1.0, 1.0, 5.0):
        assert_same(observed(fast, sample, 0), observed(spiking, sample, 0))
        assert "Compiled" in bt.explain(fast)
    Spike.backward_calls = 0
    fast(*sample()).sum().backward()
    assert Spike.backward_calls == 39


@pytest.mark.parametrize("stop", [37, 38, 39])
def test_a_break_among_the_steps_that_are_left_to_python(stop):
    def loop(x, w):
        h, hs, ends = zero(), [], torch.arange(len(x)) == stop
        for t in range(len(x)):
            old = h
            if ends[t]:
                break
            h = cell(x[t], h, w)
            hs.append(h)
        return hs, h is hs[-1], old is h

    assert "Compiled" in check(loop)
