"""What the tests of the kernels and the layers share."""

import copy
import math
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from unittest.mock import Mock, patch

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import backthrough as bt
from backthrough.engine import plans
from backthrough.engine.cpu import pool, staging
from backthrough.engine.cpu.launch import Call
from backthrough.engine.cpu.sequences import SequenceKernels
from backthrough.engine.trial.outcomes import Trial
from backthrough.nn import brief
from backthrough.nn.stepping import find_plan

CELLS = ["rnn", "lstm", "gru", "peephole", "gru-cho"]
GUARD = 256  # floats on each side
_GUARD_BITS = 0x7FC0BEEF  # a NaN that no arithmetic on other values gives


def assert_close(found, expected, tolerance=1e-4):
    """Each tensor agrees to `tolerance` of its largest value. Below 0.01, float32's cancellation sets the scale."""
    found, expected = tree_leaves(found), tree_leaves(expected)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = max(float(theirs.detach().abs().max()), 1e-2) if theirs.numel() else 1
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


def floats_in(nested):
    return [leaf for leaf in tree_leaves(nested) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def uneven_sum(results):
    """A loss in which no element can stand in for another."""
    return sum(
        (y.flatten() * torch.arange(y.numel(), device=y.device).cos()).sum() for y in floats_in(results)
    )


def results_and_gradients(layer, *arguments, call=None):
    """Of the arguments and the weights, in the layer's own precision."""
    dtype = next(layer.parameters()).dtype

    def leaf(tensor):
        return tensor.detach().to(dtype).requires_grad_() if tensor.is_floating_point() else tensor

    arguments = tree_map_only(torch.Tensor, leaf, arguments)
    results = (layer if call is None else call)(*arguments)
    if isinstance(arguments[0], PackedSequence):
        assert torch.equal(results[0].batch_sizes, arguments[0].batch_sizes)
    sources = [*floats_in(arguments), *(weight for weight in layer.parameters() if weight.requires_grad)]
    return floats_in(results), torch.autograd.grad(uneven_sum(results), sources, materialize_grads=True)


def assert_matches_float64(layer, *arguments):
    with launches() as calls:
        found = results_and_gradients(layer, *arguments)
    assert calls.call_count >= 2, layer.explain()
    assert_close(found, results_and_gradients(copy.deepcopy(layer).double(), *arguments))


def plain_scan(step, state, xs, reverse=False):
    ys = []
    for t in range(len(tree_leaves(xs)[0]))[:: -1 if reverse else 1]:
        state, y = step(state, tree_map(itemgetter(t), xs))
        ys.insert(0 if reverse else t, y)
    return state, tree_map(lambda *each: None if each[0] is None else torch.stack(each), *ys)


def scan_results(scan, step, state, xs, dtype=torch.float32, plain=False):
    """The results of a scan over a module, and the gradients of its arguments and weights, in that precision."""
    step.to(dtype)  # In place, as its closures may hold its weights.
    state, xs = tree_map(
        lambda t: t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t, (state, xs)
    )
    with bt.reference() if plain else nullcontext():
        results = scan(step, state, xs)
    sources = [*floats_in((state, xs)), *step.parameters()]
    gradients = torch.autograd.grad(uneven_sum(results), sources, materialize_grads=True)
    step.float()
    return [leaf.double() for leaf in tree_leaves(results) if leaf is not None], gradients


def assert_scan_matches(step, state, xs, reverse=False):
    with launches() as calls:
        found = scan_results(partial(bt.scan, reverse=reverse), step, state, xs)
    assert calls.call_count == 2
    assert_close(found, scan_results(partial(plain_scan, reverse=reverse), step, state, xs, torch.float64))


def random_state(layer, *batch):
    if isinstance(layer, nn.RNNBase):
        widths = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * (layer.mode == "LSTM")]
    else:
        widths = layer.cells[0].state_sizes
    states = [torch.randn(layer.num_layers * (1 + layer.bidirectional), *batch, w) / 2 for w in widths]
    return tuple(states) if len(states) > 1 else states[0]


def twins(kind, *sizes, **options):
    """Our layer and PyTorch's, with equal weights."""
    ours, theirs = (getattr(library, kind)(*sizes, **options) for library in (bt.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def plan_of(cell):
    return find_plan(cell, plans.survey(cell))


def however_brief():
    """A context in which even a single step goes to the kernels."""
    return patch.multiple(brief, _STEPS=dict.fromkeys(brief._STEPS, 0), is_single_step=lambda layout: False)


@contextmanager
def launches():
    """Counts the calls of generated code, but for those of trials."""
    calls, run = Mock(), Call.run

    def counted(*arguments):
        if not staging.current.get():
            calls(*arguments)
        run(*arguments)

    with however_brief(), patch.object(Call, "run", counted):
        yield calls


def untried():
    """A context in which kernels run without their trial."""
    return patch.object(Trial, "require", lambda *_: None)


@contextmanager
def real_threads(count, before=torch.get_num_threads):
    count_before = before()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(count_before)


def threads(count):
    """A context in which that many workers share a batch, however small the job."""
    return patch.multiple(
        SequenceKernels,
        workers=lambda self, layout: max(1, min(count, layout.batch)),
        _key=lambda *_: None,  # A call that was kept has its own number of workers.
    )


@contextmanager
def guarded():
    """All memory given to a kernel holds NaN and lies between guard zones, which must come back untouched.

    Yields a function that copies a tensor between such zones, so that a stray read shows too.
    """
    zones = []

    def take(count, dtype, slack=1):
        size = count * dtype.itemsize // 4
        block = np.full(size + 2 * GUARD + 16, _GUARD_BITS, np.int32)
        block = block[-block.ctypes.data % 64 // 4 :]
        zones.extend([block[:GUARD], block[GUARD + size :]])
        block[GUARD : GUARD + size] = -1  # These bits are NaN in either type.
        floats = block[GUARD : GUARD + size].view(np.float32)
        return pool.Buffer(floats, floats.ctypes.data, size)

    def empty(shape, dtype, training=False):
        return torch.from_numpy(
            take(math.prod(shape), dtype).floats.view(f"f{dtype.itemsize}").reshape(shape)
        )

    own = {
        "take": take,
        "empty": empty,
        "zeros": lambda shape, dtype: empty(shape, dtype).zero_(),
        "give": lambda buffer: None,
    }
    with however_brief(), patch.multiple(pool, **own):
        yield lambda tensor: empty(tensor.shape, tensor.dtype).copy_(tensor.detach())
    assert zones and all((zone == _GUARD_BITS).all() for zone in zones)
