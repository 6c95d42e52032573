"""What a step draws from the world, or does to it, must happen once at every step."""

import functools
import random
import time
import warnings

import numpy as np
import pytest
import torch
from loop_checks import Traps, cell, check, sample, zero
from torch import nn

import backthrough as bt

trap = Traps()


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


@pytest.mark.parametrize("function", trap.loops)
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
