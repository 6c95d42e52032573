"""Hold an accelerated function or module to what it gives as plain Python."""

import copy
import dataclasses
import random
import re

import numpy as np
import torch
from torch import nn

import backthrough as bt

STEPS = 40


def sample(steps=STEPS, batch=3):
    """An input (T, B, 4) and a weight (4, 4), both with gradients."""
    x, w = torch.randn(steps, batch, 4), 0.5 * torch.randn(4, 4)
    return x.requires_grad_(), w.requires_grad_()


def cell(x, h, w):
    return torch.tanh(x + h @ w)


def zero():
    return torch.zeros(3, 4)


class Traps:
    """This collects loops that would be wrong in silence if one step were taken to stand for all. None need compile."""

    def __init__(self):
        self.loops = []

    def __call__(self, function):
        self.loops.append(function)
        return function


def flattened(value):
    if isinstance(value, nn.Module):
        public = {name: each for name, each in vars(value).items() if name[0] != "_"}
        return flattened([public, dict(value.named_buffers()), list(value.children())])
    if dataclasses.is_dataclass(value):
        value = {"kind": type(value).__name__, **vars(value)}
    if isinstance(value, dict):
        return [type(value).__name__, *flattened(list(value.items()))]
    if isinstance(value, list | tuple):
        return [type(value).__name__, len(value), *(leaf for each in value for leaf in flattened(each))]
    return [value]


def observed(subject, make_inputs, seed):
    """All that a caller can see: results or the error, the arguments afterwards, gradients and random numbers."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    inputs = make_inputs()
    weights = list(subject.parameters()) if isinstance(subject, nn.Module) else []
    try:
        result = subject(*inputs)
    except Exception as error:
        result = type(error).__name__, str(error)
    seen = flattened([result, inputs, subject if weights else None])
    terms = [
        (each * torch.arange(each.numel()).cos().view(each.shape)).real.sum()
        for each in flattened(result)
        if isinstance(each, torch.Tensor) and each.requires_grad
    ]
    sources = [
        *weights,
        *(each for each in flattened(inputs) if getattr(each, "requires_grad", 0) and each.is_leaf),
    ]
    gradients = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms and sources else ()
    return [*seen, *gradients, torch.rand(()), random.random(), np.random.rand()]


def assert_same(found, expected, tolerance=1e-4):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.requires_grad == theirs.requires_grad
            scale = (
                float(theirs.detach().abs().nan_to_num(0, 0, 0).max())
                if theirs.numel() and theirs.is_floating_point()
                else 0
            )
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        elif isinstance(theirs, np.ndarray):
            np.testing.assert_array_equal(ours, theirs)
        elif type(theirs) in (int, float, bool, str, type(None)):
            assert (type(ours), ours) == (type(theirs), theirs)


def check(subject, make_inputs=sample, calls=3, tolerance=1e-4):
    """Compare over several calls, as the second uses what the first has learned, and the third its recipe.

    Return the explanation.
    """
    fast = bt.accelerate(copy.deepcopy(subject))
    for seed in range(calls):
        assert_same(observed(fast, make_inputs, seed), observed(subject, make_inputs, seed), tolerance)
    # A fault of the capture's own would also send the loop to Python, and so pass unseen.
    assert not re.search("raises (Attribute|Type|Key|Name|Value|Assertion|Stop)", bt.explain(fast))
    return bt.explain(fast)
