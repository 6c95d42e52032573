"""Each of these would be wrong in silence if one step were taken to stand for all. None need compile."""

# ruff: noqa: B023
import functools
import itertools
import random
import time
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loop_checks import assert_same, check, observed, sample
from torch import nn

import backthrough as bt

TRAPS = []
calls = 0


def trap(function):
    TRAPS.append(function)
    return function


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def zero():
    return torch.zeros(3, 4)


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
def a_weight_on_a_branch_that_is_never_taken(x, w):
    h = zero()
    for row in x:
        h = h @ w if h.max() > 5 else torch.tanh(row + h)
    return h


@trap
def a_number_that_changes_by_no_rule(x, w):
    h, a, b = zero(), 1, 1
    for row in x:
        a, b = b, (a + b) % 7
        h = cell(row * a, h, w)
    return h, a, b


@trap
def a_number_that_decays(x, w):
    h, gain = zero(), 1
    for row in x:
        gain *= 0.9
        h = cell(row * gain, h, w)
    return h, gain


@trap
def a_flag_that_flips(x, w):
    h, flag = zero(), True
    for row in x:
        h, flag = cell(row if flag else -row, h, w), not flag
    return h, flag


def counted(x):
    global calls
    calls += 1
    return x if calls != 30 else -x


@trap
def a_global_counter(x, w):
    global calls
    h, calls = zero(), 0
    for row in x:
        h = cell(counted(row), h, w)
    return h, calls


@trap
def a_counter_in_a_closure_a_default_and_a_class(x, w):
    class Tally:
        count = 0

        @property
        def next(self):
            type(self).count += 1
            return self.count

    def tick(seen=[0]):  # noqa: B006
        nonlocal ticks
        ticks, seen[0] = ticks + 1, seen[0] + 2
        return seen[0]

    h, ticks, tally = zero(), 0, Tally()
    for row in x:
        h = cell(row, h, w) * (tick() + tally.next) / 120
    return h, ticks, tick(), Tally.count


@trap
def a_list_that_is_read_back(x, w):
    hs = [zero(), zero()]
    for row in x:
        hs.append(cell(row, hs[-2], w) / len(hs))
    return hs


@trap
def a_list_that_is_read_by_another_name(x, w):
    hs = [zero()]
    both, h = (hs,), zero()
    for row in x:
        h = cell(row, h + both[0][len(both[0]) // 2], w)
        hs.append(h)
    return hs


@trap
def a_list_that_grows_as_it_is_iterated(x, w):
    h, rows = zero(), list(x[:20])
    for k, row in enumerate(rows):
        h = cell(row, h, w)
        if k < 15:
            rows.append(h)
    return h, len(rows)


@trap
def a_delay_line(x, w):
    line, queue = [zero()] * 3, deque([zero()] * 2, 2)
    for row in x:
        line.append(cell(row, line.pop(0) + queue[0], w))
        queue.append(line[0])
    return line


@trap
def a_buffer_that_is_read_back(x, w):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = cell(x[t], out[t - 1].clone(), w)
    return out


@trap
def a_buffer_that_is_read_ahead_through_a_view(x, w):
    h, rows = zero(), x.detach().clone()
    later = rows[1:]
    for t in range(len(x) - 1):
        h = later[t] = cell(rows[t].clone(), h, w).detach()
    return h, rows


@trap
def a_state_written_in_place_and_appended(x, w):
    h, hs = zero(), []
    for row in x:
        h.mul_(0.5).add_(row)
        hs.append(h)
    return torch.stack(hs)


@trap
def a_view_of_a_state_that_is_written_in_place(x, w):
    h, total = zero(), torch.zeros(3)
    column, views = h[:, 0], []
    for row in x:
        h += row
        total = total + column
        views.append(h[:, 1])
    return total, views


@trap
def an_output_that_the_next_step_writes_into(x, w):
    h, hs = zero(), []
    for row in x:
        h += row
        h = 0.5 * h
        hs.append(h)
    return hs


@trap
def an_output_that_is_cleared_at_one_step(x, w):
    h, before, hs = zero(), zero(), []
    for t, row in enumerate(x):
        if t == 22:
            before.zero_()
        before, h = h, 0.5 * h + row
        hs.append(h)
    return hs


@trap
def outputs_that_are_changed_after_the_loop(x, w):
    h, hs = zero(), []
    for row in x:
        h = 0.5 * h + row
        hs.append(h)
    h *= 2
    hs[5].add_(1)
    return torch.stack(hs)


@trap
def an_input_written_in_place(x, w):
    h, rows = zero(), x * 1
    for row in range(len(x)):
        rows[row] += 1
        h = 0.5 * h + rows[row]
    return h, rows


@trap
def a_state_that_starts_as_a_constant(x, w):
    h = c = start = zero() + 0.3
    for row in x:
        h = cell(row, h - start, w) if h is not start else row
        c = c + h
    return h, c


@trap
def a_temporary_that_is_set_only_sometimes(x, w):
    h = zero()
    for t in range(len(x)):
        if t < 25:
            kept = h * 2
        h = cell(x[t], h, w)
    return h, kept


@trap
def a_closure_over_the_step_number(x, w):
    h, getters = zero(), []
    row = lambda: x[t]  # noqa: E731
    for t in range(len(x)):
        h = cell(row(), h, w)
        getters.append(lambda: t)
    return h, row(), getters[3]()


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
def pythons_random_numbers(x, w):
    h = zero()
    for row in x:
        h = cell(row if random.random() < 0.9 else -row, h, w)
    return h


@trap
def numpys_random_numbers(x, w):
    h = zero()
    for row in x:
        h = cell(row * np.random.rand(), h, w)
    return h


@trap
def noise_from_an_old_constructor(x, w):
    h = zero()
    for row in x:
        h = cell(row + torch.FloatTensor(3, 4).normal_(), h, w)
    return h


@trap
def a_coin_from_torch(x, w):
    h = zero()
    for row in x:
        h = cell(row if torch.rand(1).item() < 0.8 else -row, h, w)
    return h


@trap
def a_seed_set_at_every_step(x, w):
    h = zero()
    for row in x:
        torch.manual_seed(1)
        h = cell(row + torch.rand(3, 4), h, w)
    return h


@trap
def an_iterator(x, w):
    h, count = zero(), itertools.count()
    for row in x:
        h = cell(row / (1 + next(count)), h, w)
    return h


@trap
def an_array_that_is_written(x, w):
    h, seen = zero(), np.zeros(1)
    for row in x:
        seen += 0.1
        h = cell(row * seen[0], h, w)
    return h, seen


@trap
def an_array_that_shares_a_buffers_memory(x, w):
    h, out = zero(), torch.zeros(40, 3, 4)
    seen = out.numpy()[:, 0, 0]
    for t in range(len(x)):
        h = cell(x[t] + seen[t - 1], h, w)
        out[t] = h.detach()
    return h


@trap
def an_attribute_of_a_tensor(x, w):
    h, other, w.uses = zero(), zero(), 0
    for row in x:
        w.uses += 1
        other.uses = w.uses
        h = cell(row, h, w)
    return h, w.uses, other.uses


@trap
def a_row_read_without_gradients(x, w):
    h = zero()
    for t in range(len(x)):
        with torch.no_grad():
            row = x[t]
        h = cell(row, h, w)
    return h


@trap
def noise_on_permuted_axes(x, w):
    h = zero()
    for row in x.transpose(1, 2).contiguous().transpose(1, 2):
        h = row + 0.5 * nn.functional.dropout(h)
    return h


@trap
def a_clock_behind_a_partial(x, w):
    h, now, times = zero(), functools.partial(time.perf_counter_ns), []
    for row in x:
        h = cell(row, h, w)
        times.append(now())
    return h, len(set(times))


@trap
def a_range_that_is_not_meant_to_end(x, w):
    h = zero() + 1
    for t in range(10**12):
        h = 0.9 * h
        if t > 0 and h.max() < 0.01:
            break
    return h, t


@trap
def an_object_that_the_state_hands_on(x, w):
    notes = {"gain": 0.5}
    state = zero(), notes
    for row in x:
        state = cell(row, state[0], w) * state[1]["gain"], state[1]
    return state, state[1] is notes


@trap
def a_key_made_from_the_step_number(x, w):
    h, table = zero(), {}
    for t in range(0, len(x), 2):
        h = table[t % 2] = cell(x[t], h, w)
    return table


@trap
def outputs_that_need_a_gradient_only_later(x, w):
    h, before, hs = zero(), zero(), []
    for row in x:
        hs.append(before * 2)
        before, h = h, cell(row, h, w)
    return hs


@trap
def outputs_that_share_memory(x, w):
    h, starts, ends, wholes, columns = zero(), [], [], [], []
    for row in x:
        starts.append(h)
        h = 0.5 * h + row
        ends.append(h)
    for row in x:
        h = 0.5 * h + row
        wholes.append(h)
        columns.append(h[:, 0])
    ends[10].zero_(), wholes[10].zero_()
    return starts, columns


@trap
def the_first_state_among_the_outputs(x, w):
    h = first = zero()
    hs = []
    for row in x:
        hs.append(h)
        h = 0.5 * h + row
    first += 1
    return hs


@trap
def a_class_that_only_the_state_leads_to(x, w):
    class State:
        made = 0

        def __init__(self, h):
            self.h = h
            type(self).made += 1

    state = State(zero())
    for row in x:
        state = type(state)(cell(row, state.h, w))
    return state.h, State.made


@trap
def a_cache(x, w):
    h, cache, first = zero(), {}, functools.cache(lambda: torch.rand(3, 4))
    for row in x:
        h = cell(cache.setdefault("first", row) + first(), h, w)
    return h, cache


@trap
def detach_every_few_steps(x, w):
    h, hs = zero(), []
    for t in range(len(x)):
        if t % 16 == 0:
            h = h.detach()
        h = cell(x[t], h, w)
        hs.append(h)
    return torch.stack(hs)


@trap
def detach_in_place_and_no_grad(x, w):
    h, hs = zero(), []
    for t in range(len(x)):
        with torch.set_grad_enabled(t > 15):
            h = cell(x[t], h, w)
        hs.append(h)
        if t == 33:
            h.detach_()
    return hs


@trap
def an_output_that_needs_no_gradient(x, w):
    h, signs = zero(), []
    for row in x:
        h = cell(row, h, w)
        signs.append(h.detach().sign())
    return h, torch.stack(signs)


@trap
def a_hook_on_each_state(x, w):
    h = zero()
    for row in x:
        h = cell(row, h, w)
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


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
def a_temporary_that_holds_the_state_before(x, w):
    h, hs = zero(), []
    for row in x:
        old = h
        h = 0.5 * h + row
        hs.append(h)
    old.mul_(3)
    for row in x:
        pair = {"old": h}
        h = 0.5 * h + row
        hs.append(h)
    pair["old"].zero_()
    return torch.stack(hs)


@trap
def the_size_of_what_a_mask_selects(x, w):
    h, count, lengths = zero(), 0, torch.tensor([50, 30, 20])
    for t, row in enumerate(x):
        h = 0.5 * h + row
        count += len(2 * h[lengths > t])
    return h, count


@trap
def items_before_padding_of_nan(x, w):
    h, hs = zero(), []
    for row in torch.cat([x[:30], torch.full((10, 3, 4), torch.nan)]):
        h = cell(row, h, w)
        hs.append(h)
    return hs[29]


@trap
def a_constant_that_is_updated_after_the_loop(x, w):
    h, level = zero(), torch.ones(4)
    for row in x:
        h = cell(row - level, h, w)
    level += h.detach().mean(0)
    return h, level


@trap
def items_before_a_division_by_zero(x, w):
    h, hs = zero(), []
    for row, count in zip(x, (torch.arange(40) < 30).float(), strict=True):
        h = 0.5 * h + row
        hs.append(h / count)
    return hs[:30]


@trap
def items_that_need_a_gradient_only_later(x, w):
    h, hs = zero(), []
    for row in [*x[:20].detach(), *x[20:]]:
        h = 0.5 * h + row
        hs.append(h)
    return hs


@trap
def a_generator_that_reads_a_temporary_after_the_loop(x, w):
    h = doubled = zero()
    lazy = enumerate(doubled * k for k in range(3))
    for row in x:
        doubled = 2 * h
        h = 0.5 * h + row
    return list(lazy)


@trap
def a_buffer_that_is_read_back_and_into_python(x, w):
    out = torch.ones(41, 3, 4)
    for t in range(len(x)):
        out[t + 1] = 0.5 * out[t] + x[t] * out.tolist()[20][0][0]
    return out


@pytest.mark.parametrize("function", TRAPS)
def test_it_gives_what_python_gives(function):
    check(function)


class Stepper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen = inner, []

    def forward(self, x, w):
        h = zero()
        for row in x:
            h = cell(self.inner(row + h), h, w)
        return h


def test_running_statistics():
    assert "batch normalisation" in check(Stepper(nn.BatchNorm1d(4)))


def test_hooks_run_at_every_step():
    x, w = sample()
    model, seen, gradients = bt.accelerate(Stepper(nn.Linear(4, 4))), [], []
    model(x, w)
    model.inner.register_forward_hook(lambda module, given, result: seen.append(result.detach()))
    model(x, w)
    assert "Compiled" in bt.explain(model)
    with bt.reference():
        model(x, w)
    torch.testing.assert_close(seen[:40], seen[40:])
    model.inner.register_full_backward_hook(lambda *_: gradients.append(1))
    model(x, w).sum().backward()
    assert len(gradients) == 40


def test_what_reaches_the_world_happens_once_a_step(capsys):
    def printing(x, w):
        h = zero()
        for t in range(len(x)):
            h = cell(x[t], h, w)
            print("step")
        for t in range(len(x)):
            h = cell(x[t], h, w)
            warnings.warn("step", stacklevel=1)
        times = []
        for t in range(len(x)):
            h = cell(x[t], h, w)
            times.append(time.perf_counter_ns())
        return times

    with pytest.warns(UserWarning, match="step") as caught:
        times = bt.accelerate(printing)(*sample())
    assert capsys.readouterr().out.count("step") == len(caught) == len(set(times)) == 40


def test_a_change_between_calls_takes_effect():
    settings = SimpleNamespace(gain=1.0, act=torch.tanh, mode=torch.tensor(0))

    def run(x, w):
        h = zero()
        for row in x:
            h = settings.act(row * settings.gain + h @ w) if settings.mode == 0 else h + row
        return h

    fast, given = bt.accelerate(run), sample()
    for change in (
        lambda: None,
        lambda: vars(settings).update(gain=2.0, act=torch.sin),
        lambda: settings.mode.add_(1),
    ):
        change()
        torch.testing.assert_close(fast(*given), run(*given), rtol=1e-3, atol=1e-3)
        assert "Compiled" in bt.explain(fast)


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
    for Spike.slope in (1.0, 1.0, 5.0):
        assert_same(observed(fast, sample, 0), observed(spiking, sample, 0))
        assert "Compiled" in bt.explain(fast)
    Spike.backward_calls = 0
    fast(*sample()).sum().backward()
    assert Spike.backward_calls == 39


def appending(x, w):
    h, hs = zero(), []
    for row in x:
        h = cell(row, h, w)
        hs.append(h)
    return hs


@pytest.mark.parametrize(
    "ask",
    [
        lambda hs: hs[9].retain_grad(),
        lambda hs: hs[9].register_hook(print),
        lambda hs: torch.autograd.grad(torch.stack(hs).sum(), hs, allow_unused=True),
        lambda hs: torch.autograd.grad(sum(hs).sum(), hs[9]),
        pytest.param(
            lambda hs: sum(hs).sum().backward(inputs=hs[9]),
            marks=pytest.mark.skipif(
                "has_torch_function" not in torch.autograd.backward.__code__.co_names,
                reason="This PyTorch does not tell a subclass that it is among the inputs.",
            ),
        ),
    ],
)
def test_the_gradient_of_an_appended_state_is_refused_aloud(ask):
    with pytest.raises(
        RuntimeError, match=r"test_traps.py:\d+, so its gradient would miss the path along time"
    ):
        ask(bt.accelerate(appending)(*sample()))


def test_a_function_that_asks_for_such_gradients_gets_them():
    def saliency(x, w):
        h, hs = zero(), []
        for row in x:
            h = cell(row, h, w)
            hs.append(h)
        return torch.autograd.grad(torch.stack(hs).sum(), hs)

    assert "own gradients" in check(saliency)
