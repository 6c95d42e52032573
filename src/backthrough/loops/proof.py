"""Compare the first steps of a capture with Python's own, once. The kernels' trial sees only the tape."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.reference import reference
from backthrough.loops.ending import finish
from backthrough.loops.pure import PureStep, inputs_of, states_of
from backthrough.loops.sequences import Sequence
from backthrough.loops.symbolic.forms import items_of
from backthrough.loops.symbolic.heap import VALUES, Heap
from backthrough.loops.symbolic.numbers import NUMBERS
from backthrough.loops.symbolic.step import Step
from backthrough.loops.symbolic.stops import Refusal

_STEPS = 4
_TOLERANCE = 1e-3  # of a tensor's largest value, or `_ROUNDINGS` of its type if that is more
_ROUNDINGS = 16


def check_against_python(
    steps: list[Step], function: FunctionType, sequence: Sequence, start: int, rewind: Callable[[], None]
) -> None:
    """Take a few steps each way, and undo them. Raises a `Refusal` unless they leave the same values.

    A write into a tensor from outside cannot be undone, so a loop that makes one is passed over.
    """
    first = steps[0]
    if first.tape.writes or first.tape.changed_in_place:
        return
    try:
        heap = Heap(function, sequence.sources(), first.heap.reach, {}, set())
    except Refusal:  # This search also enters the lists that grow, whose earlier items may be anything.
        return

    def by_python() -> None:
        for at in range(start, start + _STEPS):
            function(sequence.at(at))

    def left_by(work: Callable[[], None]) -> list[Any]:
        rewind()
        try:
            with reference():
                work()
            return [torch.get_rng_state(), *(holder.read() for holder in heap.holders)]
        finally:
            heap.undo()

    if not _same(left_by(lambda: _by_tape(steps)), left_by(by_python), set()):
        raise Refusal(
            "leaves other values than its capture does",
            "That is a fault of Backthrough, so please report it.",
        )


def _by_tape(steps: list[Step]) -> None:
    first, pure = steps[0], PureStep(steps)
    whole, first.run.steps = first.run.steps, _STEPS
    try:
        xs, states, rows = [x for step in steps for x in inputs_of(step)], states_of(first), []
        for at in range(_STEPS):
            results = pure(*(x[at] for x in xs), *states)
            states = results[: len(states)]
            rows.append(results[len(states) : len(states) + len(first.outputs)])
        finish(steps, states, [torch.stack(column) for column in zip(*rows, strict=True)], "")
    finally:
        first.run.steps = whole


def _same(ours: Any, theirs: Any, met: set[tuple[int, int]]) -> bool:
    if ours is theirs or (id(ours), id(theirs)) in met:
        return True
    met.add((id(ours), id(theirs)))
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return _close(ours.detach(), theirs.detach())
    if type(ours) is not type(theirs):
        return False
    if type(ours) in VALUES or type(ours) in NUMBERS:
        return repr(ours) == repr(theirs)
    a, b = (each if type(each) is dict else items_of(each) for each in (ours, theirs))
    return a.keys() == b.keys() and all(_same(a[key], b[key], met) for key in a)


def _close(ours: Tensor, theirs: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not theirs.numel() or not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.equal(ours, theirs)
    share = max(_TOLERANCE, _ROUNDINGS * torch.finfo(theirs.dtype).eps)
    return torch.allclose(ours, theirs, 0, share * float(theirs.abs().nan_to_num(0, 0).max()), equal_nan=True)
