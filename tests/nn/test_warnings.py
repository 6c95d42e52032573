"""A step that leaves the kernels says so once, at the user's own line."""

import functools
import inspect
import linecache
import warnings
from contextlib import contextmanager

import pytest
import torch

import backthrough as bt
from backthrough.structure import Recursive, from_terms


@contextmanager
def lines_warned_at(action="always"):
    lines = []
    with warnings.catch_warnings(record=True, action=action) as caught:
        yield lines
    ours = [each for each in caught if each.category is UserWarning]
    assert all(each.filename == __file__ for each in ours), [each.filename for each in ours]
    lines += [linecache.getline(__file__, each.lineno).strip() for each in ours]


def scanned(step):
    return bt.scan(step, torch.ones(2, 3), torch.ones(4, 2, 3))


def test_the_warning_is_at_the_line_at_fault():
    def helper(h):
        return h if h.sum() > 0 else -h

    class Branching(bt.Cell):
        def forward(self, x, h):
            return helper(h + x)

    layer = bt.nn.Recurrent(Branching, 3, 3)
    with lines_warned_at() as lines:
        for _ in range(2):
            scanned(lambda h, x: (helper(h + x), None))
            layer(torch.ones(4, 2, 3))
    assert lines == ["return h if h.sum() > 0 else -h"] * 2
    assert layer.explain().endswith(f"(test_warnings.py:{inspect.getsourcelines(helper)[1] + 1}).")


def test_one_steps_warning_does_not_hide_anothers():
    def decorated(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    steps = [
        lambda h, x: (h.logcumsumexp(1), None),
        lambda h, x: (h.logcumsumexp(1) + 1, None),
        decorated(lambda h, x: (h.logcumsumexp(1) + 2, None)),
        decorated(lambda h, x: (h.logcumsumexp(1) + 3, None)),
    ]
    with lines_warned_at("default") as lines:
        for step in steps * 2:
            scanned(step)
    assert len(set(lines)) == len(lines) == 4 and all("logcumsumexp" in line for line in lines)


def under_autocast(call, x):
    with torch.autocast("cpu"):
        return call(x)


def under_jvp(call, x):
    return torch.func.jvp(call, (x,), (x,))


@pytest.mark.parametrize(("mode", "cause"), [(under_autocast, "autocast"), (under_jvp, "torch.func")])
def test_a_mode_that_keeps_the_kernels_out_is_named_once(mode, cause):
    layer, drop_in, tree = bt.nn.Recurrent("mingru", 3, 3), bt.nn.GRU(3, 3), Recursive("rnn", 3, 3)
    step, forest, x = torch.nn.Identity(), from_terms("f(a)"), torch.ones(4, 2, 3)
    step.forward = lambda h, x: (h + x, None)
    calls = [
        lambda x: bt.scan(step, x[0], x)[0],
        lambda x: layer(x)[0],
        lambda x: drop_in(x, resets=torch.zeros(4, 2))[0],
        lambda x: tree(forest, x[0]),
    ]
    for call in calls[-1:] if mode is under_autocast else calls:  # Only trees have no kernels for it.
        with bt.reference(), lines_warned_at() as asked_for:
            mode(call, x)
        with pytest.warns(UserWarning, match=cause) as first:
            mode(call, x)
        with lines_warned_at() as again:
            mode(call, x)
        assert [each.filename for each in first if cause in str(each.message)] == [__file__]
        assert asked_for == again == []
