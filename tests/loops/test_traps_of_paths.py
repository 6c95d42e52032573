"""A step that goes another way, ends the loop or raises must not be taken for all the others."""

from types import SimpleNamespace

import pytest
import torch
from loop_checks import Traps, assert_same, cell, check, observed, sample, zero

import backthrough as bt
from backthrough.engine.cpu.jit import Kernel
from backthrough.loops.capture import Capture

trap = Traps()


@trap
def a_branch_at_one_late_step(x, w):
    h = zero()
    for t in range(len(x)):
        h = cell(x[t], h, w)
        if t == 37:
            h = -h
    return h


@trap
def data_that_branches_at_one_late_step(x, w):
    h, flags, count = zero(), torch.arange(40) == 31, 0
    for t in range(len(x)):
        h = cell(x[t], h, w)
        if flags[t]:
            count += 1
    return h, count


@trap
def a_flag_that_flips(x, w):
    h, flag = zero(), True
    for row in x:
        h, flag = cell(row if flag else -row, h, w), not flag
    return h, flag


@trap
def a_temporary_that_is_set_only_sometimes(x, w):
    h = zero()
    for t in range(len(x)):
        if t < 25:
            kept = h * 2
        h = cell(x[t], h, w)
    return h, kept


@trap
def a_break(x, w):
    h = zero()
    for t in range(len(x)):
        h = cell(x[t], h, w)
        if t > 28:
            break
    else:
        h = None
    return h, t


@trap
def a_break_on_data(x, w):
    h, clock = zero(), torch.zeros(())
    for t in range(len(x)):
        h, clock = cell(x[t], h, w) + 0.1 * torch.rand(3, 4), clock + 1
        if clock > 30:
            return h, t
    return None


@trap
def an_assertion_that_fails_late(x, w):
    state = SimpleNamespace(h=zero(), clock=torch.zeros(()))
    try:
        for row in x:
            doubled = 2 * row
            if state.clock > 30:
                raise RuntimeError("late")
            state.h, state.clock = cell(doubled, state.h, w), state.clock + 1
    except RuntimeError:
        return state.h, doubled


@trap
def an_index_past_the_end(x, w):
    h, hs = zero(), []
    try:
        for t in range(len(x)):
            h = cell(x[t + 5], h, w)
            hs.append(h)
    except IndexError as error:
        return hs, t, str(error)


@trap
def a_token_past_the_end(x, w):
    h, tokens = zero(), torch.arange(40)[:, None].expand(40, 3) // 9
    for token in tokens:
        h = cell(w[token], h, w)
    return h


@trap
def a_division_by_zero(x, w):
    h = zero()
    for t in range(len(x)):
        h = cell(x[t] * (1 / (t - 33)), h, w)
    return h


def forgiving(values, t):
    try:
        return values[t]
    except:  # noqa: E722
        return 0.5


@trap
def a_helper_that_swallows_everything(x, w):
    h = zero()
    for t in range(len(x)):
        h = cell(x[t] * forgiving({3: 2.0, 30: -1.0}, t), h, w)
    return h


@trap
def a_range_that_is_not_meant_to_end(x, w):
    h = zero() + 1
    for t in range(10**12):
        h = 0.9 * h
        if t > 0 and h.max() < 0.01:
            break
    return h, t


@trap
def the_type_of_the_step_number(x, w):
    h = zero()
    for t in range(len(x)):
        h = cell(x[t] * (type(t) is int) * isinstance(t, int) * is_whole(t), h, w)
    return h


def is_whole(t):
    return type(t) is int


@trap
def a_value_read_into_python(x, w):
    h, sizes = zero(), []
    for row in x:
        h = cell(row, h, w)
        sizes.append(len(h[h > 0]))
    return h, sizes


@trap
def a_state_that_changes_its_type(x, w):
    h, count = zero(), torch.zeros(3, 4, dtype=torch.int64)
    for row in x:
        h, count = cell(row, h, w), count + (h > 0)
    return h, count


@trap
def the_size_of_what_a_mask_selects(x, w):
    h, count, lengths = zero(), 0, torch.tensor([50, 30, 20])
    for t, row in enumerate(x):
        h = 0.5 * h + row
        count += len(2 * h[lengths > t])
    return h, count


@pytest.mark.parametrize("function", trap.loops)
def test_it_gives_what_python_gives(function):
    check(function)


def decoding(x, w, end):
    h, clock, hs = zero(), torch.zeros(3), []
    for t in range(len(x)):
        h, clock = cell(x[t], h, w), clock + 1
        hs.append(h)
        if (clock > end).all():
            break
        h = h * 0.9
    else:
        t = None
    return torch.stack(hs), h, t


def sampling(x, w, end):
    h, clock = zero(), torch.zeros(())
    for row in x:
        h, clock = cell(row + torch.rand(3, 4), h, w), clock + 1
        if clock > end:
            return h
    return -h


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("loop", [decoding, sampling])
def test_a_break_on_data_stays_compiled(loop, training):
    fast = bt.accelerate(loop)
    for seed, end in enumerate([0, 30, 30, 30, 200, 5, 5, 90, 20, 99, 98]):

        def given(end=end):
            x, w = sample(100)
            return x, (0.5 * w).detach().requires_grad_(), torch.tensor(float(end))

        with torch.set_grad_enabled(training):
            assert_same(observed(fast, given, seed), observed(loop, given, seed))
        assert ("Compiled" in bt.explain(fast)) == (end > 5)


def test_python_takes_a_rare_branch_that_does_more_than_compute(capsys):
    def loop(x, w):
        h, alarms = zero(), (torch.arange(100) % 35 == 34)
        for t in range(len(x)):
            h = cell(x[t], h, 0.5 * w)
            if alarms[t]:
                print(t)
        return h

    assert "Compiled, 96 of 100" in check(loop, lambda: sample(100))
    assert capsys.readouterr().out.split() == ["34", "69"] * 6


def test_a_test_that_only_the_first_step_passes_leaves_the_batch_free(monkeypatch):
    def loop(x, w):
        h = torch.zeros_like(x[0])
        for row in x:
            h = row.cos() if (h == 0).all() else cell(row, h, w)
        return h

    assert "Compiled, 39 of 40" in check(loop)
    monkeypatch.setattr(Kernel, "__init__", None)
    assert "Compiled, 39 of 40" in check(loop, lambda: sample(batch=5))


def test_a_loop_that_ends_at_once_is_not_captured_at_every_call(monkeypatch):
    fast, given = bt.accelerate(decoding), (*sample(), torch.tensor(3.0))
    fast(*given)
    monkeypatch.setattr(Capture, "run_from", None)
    assert fast(*given)[-1] == 3
