"""The reference loops run any step on any device, in any precision, differentiably to any order."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.cells.base import is_observed
from backthrough.engine.ir.branching import Branching
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.interpret import interpret
from backthrough.engine.layout import Integers, Layout, Levels

# (inputs, states) -> (new states, outputs)
Step = Callable[[Sequence[Tensor], Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
# It takes x and some states or sums, and returns states or messages. Each tensor is (rows, width).
NodeStep = Callable[..., Sequence[Tensor]]
Unroll = Callable[..., tuple[list[Tensor], list[Any]]]  # It takes the arguments of `unroll`, in their order.


class _Choice(threading.local):
    def __init__(self) -> None:
        self.reference = False
        self.unroll: Unroll | None = None


_choice = _Choice()


@contextmanager
def reference() -> Iterator[None]:
    """Run this thread's layers on the plain PyTorch loop."""
    before, _choice.reference = _choice.reference, True
    try:
        yield
    finally:
        _choice.reference = before


@contextmanager
def instead_of_unroll(loop: Unroll | None) -> Iterator[None]:
    """Hand this thread's loops along time to `loop`, or with None to nobody."""
    before, _choice.unroll = _choice.unroll, loop
    try:
        yield
    finally:
        _choice.unroll = before


def why_reference() -> str | None:
    """Say why the plain loop is the very thing that is wanted just now, or return None if it is not."""
    if _choice.reference:
        return "backthrough.reference() is active"
    if is_observed():
        return "the cell's marks are being observed"
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "the model is being exported"
    return None


def unroll(
    step: Step,
    xs: Sequence[Tensor],
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    reverse: bool = False,
    steps: int = 0,
    owner: object = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run `step` along the first axis of `xs`, or `steps` times if there are none. Return its outputs and last states.

    With lengths, every tensor of a step has the batch first. Past a sequence's length its state stands still and
    its outputs are zero. `owner` is the user's code that the step calls, if the step does not show it.
    """
    if _choice.unroll:
        return _choice.unroll(step, xs, states, lengths, reverse, steps, owner)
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


def fold(
    step: NodeStep, message: NodeStep | None, branching: Branching, x: Tensor, levels: Levels
) -> list[Tensor]:
    """Run `step` once on each level, after `message` on its edges. Returns a (nodes, width) table for each state.

    Reading children from one growing table would cost autograd a copy of it at every level. So each level
    deals its states out, once, to the levels that want them.
    """
    sizes, widths = np.diff(levels.bounds), list(branching.states)
    level_of = np.repeat(np.arange(len(sizes)), sizes)
    parents, children = levels.parents, levels.children
    source, reader = level_of[children], level_of[parents]

    # Edges are sent in the order of (source, reader), and so arrive in the order of (reader, source).
    sent, arrived = np.lexsort((reader, source)), np.lexsort((source, reader))
    picks = _split(children[sent] - levels.bounds[source[sent]], np.bincount(source, minlength=len(sizes)), x)
    places = np.empty(levels.edges, np.int64)  # in the reader's inbox, whose first row is zeros
    places[arrived] = 1 + np.arange(len(arrived)) - np.searchsorted(reader[arrived], reader[arrived])
    edge_counts = np.diff(levels.starts[levels.bounds])
    if branching.arity is None:
        wanted = _split(np.stack([places, parents - levels.bounds[reader]], 1), edge_counts, x)
    else:
        wanted = _split(levels.in_places(places, branching.arity, 0), sizes, x)

    def from_children(inbox: Tensor, given: Tensor, place: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor]
        if message is None:
            below = inbox.index_select(0, place.flatten()).view(len(place), place.shape[1] * sum(widths))
            parts = below.split(widths * place.shape[1], 1)
            return parts
        sums = x.new_zeros(len(given), sum(branching.messages))
        if len(place):
            child, parent = place.T
            messages = message(given.index_select(0, parent), *inbox.index_select(0, child).split(widths, 1))
            sums = sums.index_add(0, parent, torch.cat(list(messages), 1).to(sums.dtype))
        parts = sums.split(list(branching.messages), 1)
        return parts

    routes, counts = np.unique(source * len(sizes) + reader, return_counts=True)
    first_routes = np.searchsorted(routes, np.arange(len(sizes) + 1) * len(sizes))

    inboxes = [[x.new_zeros(1, sum(widths))] for _ in sizes]
    rows = torch.from_numpy(levels.inputs + 1).to(x.device)
    inputs = torch.cat([x.new_zeros(1, x.shape[1]), x]).index_select(0, rows).split(sizes.tolist())
    tables = []
    for inbox, given, place, pick, (first, last) in zip(
        inboxes, inputs, wanted, picks, pairwise(first_routes), strict=True
    ):
        tables.append(torch.cat(list(step(given, *from_children(torch.cat(inbox), given, place))), 1))
        if first < last:
            parcels = tables[-1].index_select(0, pick).split(counts[first:last].tolist())
            for route, parcel in zip(routes[first:last], parcels, strict=True):
                inboxes[route % len(sizes)].append(parcel)
    # Unlike the parts of a split, slices may be changed in place.
    table = torch.cat(tables)
    return [table[:, start:end] for start, end in pairwise(accumulate(widths, initial=0))]


def _split(indices: Integers, sizes: Integers, like: Tensor) -> Sequence[Tensor]:
    parts: Sequence[Tensor] = torch.from_numpy(indices).to(like.device).split(sizes.tolist())
    return parts


def replay(program: Program, layout: Layout | Levels, arguments: Sequence[Any]) -> list[Tensor]:
    """Compute in PyTorch what the program's kernels compute from these arguments."""
    if isinstance(layout, Levels):
        return _replay_levels(program, layout, *arguments)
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


def _replay_levels(program: Program, levels: Levels, x: Tensor, *weights: Tensor) -> list[Tensor]:
    branching = Branching.of(program)
    if not branching.messages:
        return fold(lambda *rows: interpret(program, weights, rows)[1], None, branching, x, levels)
    count = len(branching.states)

    # Neither half of the program reads the other's arguments.
    def step(x: Tensor, *sums: Tensor) -> list[Tensor]:
        child = [x.new_zeros(len(x), width) for width in branching.states]
        return interpret(program, weights, [x, *child, *sums])[1][:count]

    def message(x: Tensor, *child: Tensor) -> list[Tensor]:
        sums = [x.new_zeros(len(x), width) for width in branching.messages]
        return interpret(program, weights, [x, *child, *sums])[1][count:]

    return fold(step, message, branching, x, levels)
