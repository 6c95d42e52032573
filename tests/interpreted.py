"""Run a scan's program in PyTorch, which checks the tracer's formulas without the cost of machine code."""

import warnings
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import backthrough as bt
from backthrough.engine.reference import replay
from backthrough.engine.trial.outcomes import Trial
from backthrough.nn import scanning

_calls = count()


def _replayed(kernels, layout, arguments):
    return replay(kernels.program, layout, arguments)


@contextmanager
def interpreted():
    with (
        patch.object(Trial, "require", lambda *_: None),
        patch.object(scanning._run_plan, "__defaults__", (_replayed,)),
    ):
        yield


@contextmanager
def compiled():
    """A context in which it is an error to fall back."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Running on the reference loop")
        yield


def is_number(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def through_the_state(function, *arguments):
    """Call a function as one step of a scan whose states are its arguments and its results. So no part of it can be
    left to the prologue or the epilogue."""
    with torch.no_grad(), torch.random.fork_rng([]):
        blanks = tree_map_only(torch.Tensor, torch.zeros_like, tree_leaves(function(*arguments)))

    def step(state, _):
        return (state[0], [each.clone() for each in tree_leaves(function(*state[0]))]), None

    # A step's warnings are given once for its code, so each call has its own.
    step.__code__ = step.__code__.replace(co_name=f"step{next(_calls)}")
    return bt.scan(step, (arguments, blanks), 1)[0][1]


def with_gradients(function, *arguments, twice=False):
    arguments = [each.detach().requires_grad_(is_number(each)) for each in arguments]
    results = tree_leaves(function(*arguments))
    reals = [
        torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results if y.requires_grad
    ]
    loss = sum((y.flatten() * torch.arange(y.numel()).cos()).sum() for y in reals)
    sources = [each for each in arguments if each.requires_grad]
    if not reals:
        return results, [torch.zeros_like(each) for each in sources]
    slopes = list(torch.autograd.grad(loss, sources, create_graph=twice, materialize_grads=True))
    if twice:
        size = sum(each.square().sum() for each in (*slopes, *sources))
        slopes += torch.autograd.grad(size, sources)
    return results, [each.to_dense() for each in slopes]
