"""Cut a case for a trial along time from a call: a few steps of a few of its sequences.

The user's step runs on the call's whole batch, as it may depend on its size. The kernels get a few of those
sequences, repeated until there are enough to take each of their paths.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.autograd import run_fused
from backthrough.engine.backend import Kernels, Way
from backthrough.engine.layout import Integers, Layout
from backthrough.engine.reference import unroll
from backthrough.engine.trial.judging import Case
from backthrough.engine.trial.ways import InWays

_CHOSEN = 5  # It divides no tile or vector, so a row that is mistaken for another holds a different sequence.

Launch = Callable[[Kernels[Layout], Layout, Sequence[Any]], Sequence[Tensor]]


class Arguments(NamedTuple):
    """A loop is called on these. Time is the first axis of `xs`, and the step reads `tensors` of its own accord."""

    xs: Sequence[Tensor]
    constants: Sequence[Tensor]
    states: Sequence[Any]  # A state of None is zero.
    tensors: Sequence[Tensor]


class Loop(NamedTuple):
    """`step(*xs, *constants, *states)` is the user's code, and returns (*new states, *outputs).

    `fused` does all that a call does around the kernels, which it starts with the `Launch` that it is given. It
    returns (*outputs, *last states).
    """

    step: Callable[..., Sequence[Tensor]]
    fused: Callable[[Layout, Arguments, Launch], Sequence[Tensor]]
    originals: Sequence[Tensor]  # The step knows the call's `tensors` as these.
    any_batch: bool = False  # The step is known not to depend on the size of the batch.


def case_along_time(
    kernels: Kernels[Layout], loop: Loop, layout: Layout, given: Arguments, mixes: bool = False
) -> Case:
    """A loop that `mixes` its sequences after the kernels needs all of them."""
    every = (each for group in given for each in group if each is not None)
    training = torch.is_grad_enabled() and any(each.requires_grad for each in every)
    ways, steps, rows = kernels.rehearsal(layout, training)
    small, chosen, xs, others = _cut(layout, given, kernels.program.signature.states, steps, loop.any_batch)
    chosen = np.arange(small.batch) if mixes else chosen
    inputs, fixed = len(xs), len(xs) + len(given.constants)

    def plain(values: Sequence[Tensor]) -> list[Tensor]:
        def step(frames: Sequence[Tensor], before: Sequence[Tensor]) -> tuple[Any, Any]:
            results = loop.step(*frames, *values[inputs:fixed], *before)
            return results[: len(before)], results[len(before) :]

        lengths = small.lengths_in_order()
        outputs, last = unroll(step, values[:inputs], values[fixed:], lengths, small.reverse, steps)
        return [*outputs, *last]

    def fused(launch: Launch, values: Sequence[Tensor], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return loop.fused(
            small, Arguments(values[:inputs], values[inputs:fixed], values[fixed:], tensors), launch
        )

    picks = np.resize(chosen, max(rows, len(chosen)))
    runs = [partial(fused, partial(_launch, picks, group, k % 2 == 1)) for k, group in enumerate(ways)]
    compared = None if mixes else partial(fused, partial(_mark, chosen))
    return Case([*xs, *others], given.tensors, loop.originals, plain, runs, compared)


def _cut(
    layout: Layout, given: Arguments, widths: Sequence[int], steps: int, any_batch: bool
) -> tuple[Layout, Integers, list[Tensor], list[Tensor]]:
    """Return the case's layout, the sequences that are compared, its inputs, and its constants and states."""
    own, everyone = _lengths(layout), np.arange(layout.batch)
    chosen = (everyone if layout.order is None else layout.order)[:_CHOSEN]
    lengths = np.where(own > 0, steps, 0)
    lengths[chosen] = np.minimum(lengths[chosen], [steps, steps - 1, 1, steps, 0][: len(chosen)])
    kept = chosen if any_batch else everyone
    # A sequence of too few steps starts again, as its padding may hold anything.
    times = np.arange(steps)[:, None] % np.maximum(own[kept], 1)
    xs = [
        x[times[:, 0]] if layout.lengths is None and not any_batch else layout.pad(x)[times, kept]
        for x in given.xs
    ]
    states = [
        xs[0].new_zeros(layout.batch, width) if state is None else state
        for state, width in zip(given.states, widths, strict=True)
    ]
    others = [each[kept] if any_batch else each for each in (*given.constants, *states)]
    small = Layout.padded(
        steps, len(kept), None if layout.lengths is None else torch.from_numpy(lengths[kept])
    )
    return small._replace(reverse=layout.reverse), np.arange(len(kept)) if any_batch else chosen, xs, others


def _lengths(layout: Layout) -> Integers:
    lengths = layout.lengths_in_order()
    return np.full(layout.batch, layout.steps) if lengths is None else lengths.numpy()


def _mark(
    chosen: Integers, kernels: Kernels[Layout], layout: Layout, arguments: Sequence[Any]
) -> list[Tensor]:
    """Stand in for the kernels, with ones in the rows that they would fill."""
    program = kernels.program
    ones = program.signature.split(arguments)[2][0].new_zeros(layout.batch, 1)
    ones[chosen] = 1
    return [
        *(ones.expand(layout.steps, -1, width) for width in program.output_widths),
        *(ones.expand(-1, width) for width in program.signature.states),
    ]


def _launch(
    picks: Integers,
    ways: Sequence[Way],
    turned: bool,
    kernels: Kernels[Layout],
    layout: Layout,
    arguments: Sequence[Any],
) -> list[Tensor]:
    """Run the kernels on the picked rows, and give each sequence a weighted mean of its copies' results.

    A `turned` run goes the other way along flipped sequences, and packs them if their lengths differ.
    """
    inputs, constants, states, weights = kernels.program.signature.split(arguments)
    ragged, steps = layout.lengths is not None, np.arange(layout.steps)[:, None]
    if turned:
        picks = picks[np.argsort(-_lengths(layout)[picks], kind="stable")]
    lengths = _lengths(layout)[picks]
    times = np.where(turned & (steps < lengths), lengths - 1 - steps, steps)
    wide = Layout.padded(layout.steps, len(picks), torch.from_numpy(lengths) if ragged else None)
    if turned and ragged:
        sizes = (steps < lengths).sum(1)
        wide = wide._replace(order=None, offsets=np.cumsum(sizes) - sizes)
    rows = [*(wide.unpad(x[times, picks]) for x in inputs), *(each[picks] for each in (*constants, *states))]
    results = run_fused(
        InWays(kernels, ways), wide._replace(reverse=layout.reverse != turned), [*rows, *weights]
    )
    count = len(kernels.program.outputs)
    found = [*(wide.pad(y)[times, np.arange(len(picks))] for y in results[:count]), *results[count:]]
    index, shares = (torch.from_numpy(each).to(found[0].device) for each in (picks, _shares(picks)))
    # In float64 the mean of a large integer's copies is still exact.
    means = (y.new_zeros(*y.shape[:-2], layout.batch, y.shape[-1], dtype=torch.float64) for y in found)
    return [
        mean.index_add(-2, index, y * shares[:, None]).to(y.dtype)
        for mean, y in zip(means, found, strict=True)
    ]


def _shares(picks: Integers) -> Any:
    """Shares are unequal, so that no copy can stand for another, and binary fractions, so that 3 stays exactly 3.

    A sequence's last copy takes what is left, as faults gather in the last rows of a tile.
    """
    sequences, from_end = np.unique(picks[::-1], return_index=True)
    shares = (1 + np.arange(len(picks)) % 3) / (4 << (len(picks) // len(sequences)).bit_length())
    shares[-1 - from_end] += 1 - np.bincount(picks, shares)[sequences]
    return shares
