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

# (inputs, states) -> (new states, outputs)
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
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
    step: Step,
    xs: Sequence[Tensor],
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    reverse: bool = False,
    steps: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` along the first axis of `xs`, or `steps` times if there are none. Return its outputs and last states.

    With lengths, every tensor of a step has the batch first. Past a sequence's length its state stands still and
    its outputs are zero.
    """
    steps = xs[0].shape[0] if xs else steps
    if steps == 0:
        _, outputs = step([x.sum(0).to(x.dtype) for x in xs], states)
        return [output.expand(0, *output.shape) for output in outputs], list(states)
    frames = [x.unbind(0) for x in (xs if lengths is None else without_padding(xs, lengths))]
    history = []
    for t in reversed(range(steps)) if reverse else range(steps):
        inputs = [frame[t] for frame in frames]
        if lengths is None:
            states, outputs = step(inputs, states)
        else:
            live = lengths > t
            # Cut the gradient on the way in too: an idle row's step may be undefined, and 0 · NaN is NaN.
            new, outputs = step(inputs, [_where(live, state, state.detach()) for state in states])
            states = [_where(live, after, before) for after, before in zip(new, states, strict=True)]
            outputs = [_where(live, output, output.new_zeros(())) for output in outputs]
        history.append(outputs)
    if reverse:
        history.reverse()
    return [torch.stack(column) for column in zip(*history, strict=True)], list(states)


def without_padding(xs: Sequence[Tensor], lengths: Tensor) -> list[Tensor]:
    """Put zeros past each sequence's length, in tensors of shape (T, B, ...)."""
    return [
        _where(torch.arange(x.shape[0], device=lengths.device)[:, None] < lengths, x, x.new_zeros(()))
        for x in xs
    ]


def _where(live: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(live.to(chosen.device)[(..., *[None] * (chosen.dim() - live.dim()))], chosen, other)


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

    def step(inputs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return interpret(program, weights, [*inputs, *constants, *states])

    padded = [layout.pad(x) for x in inputs]
    outputs, last = unroll(step, padded, states, layout.lengths_in_order(), layout.reverse, layout.steps)
    return [*map(layout.unpad, outputs), *last]
