"""The reference loops run any step on any device, in any precision, differentiably to any order."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.interpret import interpret
from backthrough.engine.layout import NONE, Integers, Layout, Levels

# (x, states) -> (new states, outputs), each tensor (B, width)
Step = Callable[[Tensor, Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
# (x, the first child's states, the second's, ...) -> the node's states, each tensor (nodes, width)
NodeStep = Callable[..., Sequence[Tensor]]


class _Choice(threading.local):
    def __init__(self) -> None:
        self.reference = False


_choice = _Choice()


@contextmanager
def reference() -> Iterator[None]:
    """Run this thread's layers on the plain PyTorch loop."""
    before, _choice.reference = _choice.reference, True
    try:
        yield
    finally:
        _choice.reference = before


def reference_requested() -> bool:
    return _choice.reference


def unroll(
    step: Step, x: Tensor, states: Sequence[Tensor], lengths: Tensor | None = None, reverse: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` along x, which is (T, B, I). Returns the (T, B, width) outputs and the last states.

    Past a sequence's length its state stands still and its outputs are zero.
    """
    if x.shape[0] == 0:
        _, outputs = step(x.sum(0), states)
        return [output.expand(0, *output.shape) for output in outputs], list(states)
    live = None
    if lengths is not None:
        live = (torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device))[..., None]
        x = torch.where(live, x, 0)
    frames = x.unbind(0)
    history = []
    for t in reversed(range(len(frames))) if reverse else range(len(frames)):
        if live is None:
            states, outputs = step(frames[t], states)
        else:
            # Cut the gradient on the way in too: an idle row's step may be undefined, and 0 · NaN is NaN.
            new, outputs = step(frames[t], [torch.where(live[t], state, state.detach()) for state in states])
            states = [torch.where(live[t], after, before) for after, before in zip(new, states, strict=True)]
            outputs = [torch.where(live[t], output, 0) for output in outputs]
        history.append(outputs)
    if reverse:
        history.reverse()
    return [torch.stack(column) for column in zip(*history, strict=True)], list(states)


def fold(step: NodeStep, x: Tensor, widths: Sequence[int], levels: Levels) -> list[Tensor]:
    """Run `step` once on each level. Returns a (nodes, width) table for each state.

    Reading children from one growing table would cost autograd a copy of it at every level. So each level
    deals its states out, once, to the levels that want them.
    """
    sizes, arity = np.diff(levels.bounds), levels.arity
    level_of = np.repeat(np.arange(len(sizes)), sizes)
    parents, slots = np.nonzero(levels.children != NONE)
    children = levels.children[parents, slots]
    source, reader = level_of[children], level_of[parents]

    # Edges are sent in the order of (source, reader), and so arrive in the order of (reader, source).
    sent, arrived = np.lexsort((reader, source)), np.lexsort((source, reader))
    picks = _split(children[sent] - levels.bounds[source[sent]], np.bincount(source, minlength=len(sizes)), x)
    places = np.zeros(levels.children.shape, np.int64)  # in the reader's inbox, whose first row is zeros
    places[parents[arrived], slots[arrived]] = (
        1 + np.arange(len(arrived)) - np.searchsorted(reader[arrived], reader[arrived])
    )
    routes, counts = np.unique(source * len(sizes) + reader, return_counts=True)
    first_routes = np.searchsorted(routes, np.arange(len(sizes) + 1) * len(sizes))

    inboxes = [[x.new_zeros(1, sum(widths))] for _ in sizes]
    rows = torch.from_numpy(levels.inputs + 1).to(x.device)
    inputs = torch.cat([x.new_zeros(1, x.shape[1]), x]).index_select(0, rows).split(sizes.tolist())
    tables = []
    for inbox, given, place, pick, (first, last) in zip(
        inboxes, inputs, _split(places, sizes, x), picks, pairwise(first_routes), strict=True
    ):
        below = torch.cat(inbox).index_select(0, place.flatten()).view(len(place), arity * sum(widths))
        tables.append(torch.cat(list(step(given, *below.split(list(widths) * arity, 1))), 1))
        if first < last:
            parcels = tables[-1].index_select(0, pick).split(counts[first:last].tolist())
            for route, parcel in zip(routes[first:last], parcels, strict=True):
                inboxes[route % len(sizes)].append(parcel)
    return list(torch.cat(tables).split(list(widths), 1))


def _split(indices: Integers, sizes: Integers, like: Tensor) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = torch.from_numpy(indices).to(like.device).split(sizes.tolist())
    return parts


def replay(program: Program, layout: Layout | Levels, arguments: Sequence[Any]) -> list[Tensor]:
    """Compute in PyTorch what the program's kernels compute from these arguments."""
    if isinstance(layout, Levels):
        x, *rest = arguments
        return fold(lambda *rows: interpret(program, rest, rows)[1], x, program.output_widths, layout)
    signature = program.signature
    inputs, constants, given, weights = signature.split(arguments)
    states = [
        inputs[0].new_zeros(layout.batch, width) if state is None else state
        for state, width in zip(given, signature.states, strict=True)
    ]

    def step(x: Tensor, states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return interpret(program, weights, [*x.split(list(signature.inputs), 1), *constants, *states])

    padded = layout.pad(torch.cat(list(inputs), -1))
    outputs, last = unroll(step, padded, states, layout.lengths_in_order(), layout.reverse)
    return [*map(layout.unpad, outputs), *last]
