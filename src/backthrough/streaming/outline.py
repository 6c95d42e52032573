"""Compare recordings of two lengths, to learn which axes and which numbers follow the length T."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.places import Place
from backthrough.engine.tracing.calls import NOISE, Call, Ref, replaced, without_dead
from backthrough.streaming.late_steps import check_late_steps
from backthrough.streaming.model import MaybeTooShort, Model, Refusal
from backthrough.streaming.recording import PYTHON_LOOP, Whole, record_whole
from backthrough.streaming.rolling import rolled

_SHORT, _LONGEST = 37, 1 << 17
_MOST_FLOATS = 1 << 24  # A long recording holds about so many.
_APART = 101  # A prime, so that no stride or block along time divides it.
_USES_LENGTH = "uses the length of the sequence, which a stream cannot know"


class Growing(NamedTuple):
    """This stands for the whole number slope · T + offset."""

    slope: int
    offset: int


class TimeAxis(NamedTuple):
    """This axis has T + extra positions, each of which takes `size` places along it."""

    axis: int
    size: int
    extra: int


@dataclass(frozen=True)
class Outline:
    """An outline is the model's call for any length."""

    calls: list[Call]  # A `Growing` stands for each argument that follows the length.
    axes: dict[Ref, TimeAxis]
    tensors: dict[Ref, Tensor]
    input: Ref
    output: Ref
    output_number: int  # among the tensors that the model returns
    places: dict[int, Place | None]

    def shape(self, ref: Ref, positions: int) -> tuple[int, ...]:
        if ref not in self.axes:
            return tuple(ref.shape)
        axis, size, _ = self.axes[ref]
        return (*ref.shape[:axis], size * positions, *ref.shape[axis + 1 :])


def outline_of(model: Model) -> Outline:
    try:
        return _outline(model, _SHORT)
    except MaybeTooShort:
        if (steps := model.example.shape[model.time]) <= _SHORT:
            raise
    return _outline(model, steps)


def _outline(model: Model, steps: int) -> Outline:
    """Record at about this length, and then on as long a sequence as is cheap.

    The long pair is the one that counts, as a short sequence can hide a delay or a late change.
    """
    short = [rolled(record_whole(model, each)) for each in (steps, steps + 2)]
    number = _output_number(*short)
    names = [call.name for call in _calls(short, number)[0]]
    floats = 1
    for one, other in zip(*(_made(calls) for calls in _calls(short, number)), strict=True):
        if len(axes := _differing(one, other)) > 1:
            cause = "relates every step to every other, as attention does"
            raise Refusal(cause, place=short[0].places.get(one.number))
        floats += len(axes) * math.prod(one.shape) // steps
    longest = max(min(_MOST_FLOATS // floats, _LONGEST), steps + 2 * _APART)
    steps = steps + _APART + 1 if short[0].loops else longest
    long = [rolled(record_whole(model, each)) for each in (steps, steps - _APART)]
    if _output_number(*long) != number or [call.name for call in _calls(long, number)[0]] != names:
        raise Refusal(f"computes something else for {steps:,} steps than for {short[0].steps:,}")
    # The short try spares a loop that is not compiled a long run in Python.
    for each in (steps, longest) if short[0].loops else ():
        check_late_steps(model, short[0].loops, each)
    outline = _compared(long[0], long[1], number)
    for call, early in zip(outline.calls, _calls(short, number)[0], strict=True):
        if not _alike([call.args, call.kwargs], [early.args, early.kwargs]):
            raise Refusal(_USES_LENGTH, place=outline.places.get(call.results[0].number))
    return outline


def _alike(long: Any, short: Any) -> bool:
    """Say whether the arguments that have stopped changing with the length were the same for a short one."""
    if isinstance(long, dict):
        return _alike(list(long.items()), list(short.items()))
    if type(long) in (list, tuple):
        return isinstance(short, list | tuple) and len(long) == len(short) and all(map(_alike, long, short))
    return isinstance(long, Ref | Growing) or repr(long) == repr(short)


def _output_number(one: Whole, other: Whole) -> int:
    results = zip(one.recording.results, other.recording.results, strict=False)
    numbers = [number for number, (a, b) in enumerate(results) if a.shape != b.shape]
    if len(one.recording.results) != len(other.recording.results):
        raise Refusal("returns a tensor for each step", "Stack them.")
    if not numbers:
        advice = "Return the output of every step, and give an example that is longer than any delay."
        raise MaybeTooShort("returns no sequence", advice)
    if len(numbers) > 1:
        raise Refusal(f"returns {len(numbers)} sequences", "Return one, or join them with torch.cat.")
    return numbers[0]


def _calls(pair: Sequence[Whole], number: int) -> list[list[Call]]:
    """Keep the calls that the output needs, which must be the same for both lengths."""
    both = [without_dead(each.recording.calls, [each.recording.results[number]]) for each in pair]
    if len({tuple((call.op, call.name, len(call.results)) for call in calls) for calls in both}) > 1:
        raise Refusal(*PYTHON_LOOP)
    return both


def _made(calls: Sequence[Call]) -> list[Ref]:
    return [ref for call in calls for ref in call.results]


def _differing(one: Ref, other: Ref) -> list[int]:
    if len(one.shape) != len(other.shape):
        raise Refusal(*PYTHON_LOOP)
    return [axis for axis, size in enumerate(one.shape) if size != other.shape[axis]]


def _compared(one: Whole, other: Whole, number: int) -> Outline:
    calls, others = _calls([one, other], number)
    axes, apart = {}, one.steps - other.steps

    def growing(a: int, b: int) -> Growing:
        if (a - b) % apart:
            raise Refusal("changes the rate of its frames, or cuts time into blocks")
        return Growing((a - b) // apart, a - (a - b) // apart * one.steps)

    def merged(a: Any, b: Any) -> Any:
        if isinstance(a, Ref) and isinstance(b, Ref) and a.number == b.number:
            return a
        if type(a) is type(b) and type(a) in (list, tuple, torch.Size) and len(a) == len(b):
            return list(map(merged, a, b))
        if isinstance(a, dict) and a.keys() == b.keys():
            return {key: merged(a[key], b[key]) for key in a}
        if type(a) is type(b) is int and a != b:
            return growing(a, b)
        if repr(a) != repr(b):
            raise Refusal(_USES_LENGTH)
        return a

    def note(a: Ref, b: Ref) -> None:
        for axis in _differing(a, b):
            slope, offset = growing(a.shape[axis], b.shape[axis])
            if a in axes or slope < 0 or offset % slope:
                raise Refusal("joins time with another axis in a way that cannot be followed")
            axes[a] = TimeAxis(axis, slope, offset // slope)

    note(one.recording.rows[0], other.recording.rows[0])
    for k, (call, twin) in enumerate(zip(calls, others, strict=True)):
        try:
            if call.name == NOISE:
                raise Refusal("draws random numbers", "If that is dropout, call eval() on its module.")
            list(map(note, call.results, twin.results))
            calls[k] = call._replace(
                args=merged(call.args, twin.args), kwargs=merged(call.kwargs, twin.kwargs)
            )
        except Refusal as refusal:
            refusal.place = one.places.get(call.results[0].number)
            raise
    tensors = dict(zip(one.recording.tensors, one.tensors, strict=True))
    for a, b in zip(one.tensors, other.tensors, strict=True):
        if a is not b and not torch.equal(a, b):
            raise Refusal("reads a tensor that changes from call to call")
    if any(not tensor.is_cpu for tensor in one.tensors):
        raise Refusal("has weights on another device", "Move it to the CPU.")
    output = one.recording.results[number]
    return Outline(calls, axes, tensors, one.recording.rows[0], output, number, one.places)


def has_growing(call: Call) -> bool:
    found: list[Growing] = []
    replaced((call.args, call.kwargs), Growing, found.append)
    return bool(found)
