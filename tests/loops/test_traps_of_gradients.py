"""A loop's values may be right while its gradients are not."""

import pytest
import torch
from loop_checks import Traps, assert_same, cell, check, sample, zero

import backthrough as bt

trap = Traps()


@trap
def a_weight_on_a_branch_that_is_never_taken(x, w):
    h = zero()
    for row in x:
        h = h @ w if h.max() > 5 else torch.tanh(row + h)
    return h


@trap
def a_row_read_without_gradients(x, w):
    h = zero()
    for t in range(len(x)):
        with torch.no_grad():
            row = x[t]
        h = cell(row, h, w)
    return h


@trap
def outputs_that_need_a_gradient_only_later(x, w):
    h, before, hs = zero(), zero(), []
    for row in x:
        hs.append(before * 2)
        before, h = h, cell(row, h, w)
    return hs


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
def items_before_padding_of_nan(x, w):
    h, hs = zero(), []
    for row in torch.cat([x[:30], torch.full((10, 3, 4), torch.nan)]):
        h = cell(row, h, w)
        hs.append(h)
    return hs[29]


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
def a_stack_whose_nan_the_loss_leaves_out(x, w):
    h, hs = zero(), []
    for row, count in zip(x, (torch.arange(40) != 17).float(), strict=True):
        h = cell(row, h, w)
        hs.append(h / count)
    return torch.stack(hs)[20:]


@pytest.mark.parametrize("function", trap.loops)
def test_it_gives_what_python_gives(function):
    check(function)


@pytest.mark.parametrize(
    "used", [lambda hs: hs[:17] + hs[18:], lambda hs: torch.stack(hs[20:]), lambda hs: hs[3]]
)
def test_an_item_that_the_loss_leaves_out_sends_no_nan_back(used):
    """One item is 0 / 0. Another is finite, but is the root of zero and so has an infinite slope."""

    def loop(x, w):
        h, ratios, roots = zero(), [], []
        for row, count in zip(x, (torch.arange(40) != 17).float(), strict=True):
            h = cell(row + 0.1 * torch.randn(3, 4), h, w)
            ratios.append(h * count / count)
            roots.append((h * h * count).sqrt())
        return used(ratios), used(roots), h

    assert "Compiled" in check(loop, tolerance=1e-3)


def test_second_and_batched_derivatives_with_items_left_out():
    def loop(x, w):
        h, hs = zero(), []
        for row, count in zip(x, (torch.arange(40) != 17).float(), strict=True):
            h = cell(row, h, w)
            hs.append(h / count)
        return hs[30]

    def derivatives(function):
        (slope,) = torch.autograd.grad(function(x, w).sum(), w, create_graph=True)
        rows = torch.autograd.functional.jacobian(lambda w: function(x, w), w, vectorize=True)
        return [slope, *torch.autograd.grad(slope.square().sum(), w), rows]

    (x, w), fast = sample(), bt.accelerate(loop)
    assert_same(derivatives(fast), expected := derivatives(loop), 1e-3)
    assert all(each.isfinite().all() for each in expected) and "Compiled" in bt.explain(fast)


@pytest.mark.parametrize("feeds_an_output", [False, True])
def test_the_last_state_has_its_own_gradient(feeds_an_output):
    def loop(x, w):
        h, ys = zero(), []
        for row in x:
            h = cell(row, h, w)
            ys.append(h.sin() if feeds_an_output else h)
        return torch.stack(ys), h

    given, found = sample(), []
    for function in (fast := bt.accelerate(loop), loop):
        ys, h = function(*given)
        found.append(torch.autograd.grad(ys.square().sum() + h.sum(), h))
        h.detach_()
    assert_same(*found)
    assert f"Compiled, {40 - feeds_an_output} of 40" in bt.explain(fast)


def unannounced(loss, row):
    """PyTorch 2.10 does not tell a subclass that it is among the inputs."""
    with torch._C.DisableTorchFunctionSubclass():
        loss.backward(inputs=row)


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
        lambda hs: (sum(hs).sum().backward(inputs=hs[9]), hs[9].grad),
        lambda hs: (unannounced(sum(hs).sum(), hs[9]), hs[9].grad),
        lambda hs: torch.autograd.graph.get_gradient_edge(hs[9]),
    ],
)
def test_the_gradient_of_an_appended_state_is_refused_aloud(ask):
    with pytest.raises(
        RuntimeError, match=r"test_traps_of_gradients.py:\d+, so its gradient would miss the path along time"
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
