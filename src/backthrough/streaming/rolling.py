"""Roll a Python loop over time, which a recording shows step by step, up into the marks of a scan.

A loop ends in a join of T pieces, made at equal distances in the list of calls. That cuts the list into T blocks,
which must be equal but for the step that they read from each sequence.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from backthrough.engine.tracing.calls import FILL, Call, Ref, Varies, replaced, without_dead
from backthrough.streaming.recording import FRAME, LAST, NO_END, SERIES, STATE, Whole

aten = torch.ops.aten


class _Frame(NamedTuple):
    """At step t, this is the position t + shift of a sequence."""

    source: Ref
    dim: int
    shift: int
    keeps_axis: bool


def rolled(whole: Whole) -> Whole:
    """The tensors are numbered anew, so that every length gives the same numbers."""
    recording, loops = whole.recording, 0
    calls, results = _stacking(recording.calls, whole.steps), recording.results
    numbers = count(len(whole.places))
    while loop := next(filter(_Loop.is_regular, _candidates(calls, whole.steps, numbers)), None):
        calls, results = loop.rolled(results)
        loops += 1
    calls = without_dead(calls, results)
    refs = [*recording.rows, *recording.tensors, *(ref for call in calls for ref in call.results)]
    new = {ref: ref._replace(number=number) for number, ref in enumerate(refs)}

    def renamed(value: Any) -> Any:
        return replaced(value, Ref, new.__getitem__)

    recording = recording._replace(
        rows=renamed(recording.rows),
        tensors=renamed(recording.tensors),
        calls=[Call(*renamed(list(call))) for call in calls],
        results=renamed(results),
    )
    places = {each.number: whole.places.get(ref.number) for ref, each in new.items()}
    return whole._replace(recording=recording, places=places, loops=loops)


def _stacking(calls: list[Call], steps: int) -> list[Call]:
    """Turn `buffer[t] = value`, done for each t in turn with no other use of the buffer, into a stack of the values."""
    readers = defaultdict[Ref, list[Call]](list)
    for call in calls:
        for ref in call.reads:
            readers[ref].append(call)
    for first in [call for call in calls if call.name == "select_scatter" and call.args[3] == 0]:
        buffer, dim, parts = first.args[0], first.args[2], list[Ref]()
        changes: dict[Ref, list[Call]] = {}  # These stand in for the call that makes each tensor.
        while len(parts) < steps and [each.name for each in readers[buffer]] == ["select", "select_scatter"]:
            take, put = readers[buffer]
            (old,), new = take.results, put.args[1]
            uses = [(each.name, each.reads.count(old), *each.results) for each in readers[old]]
            if uses != [("copy", 1, new)] or not take.args[1:] == put.args[2:] == [dim, len(parts)]:
                break
            buffer, parts = put.results[0], [*parts, new]
            changes[old] = [Call(FILL, torch.full, [old.shape, 0], {"dtype": old.dtype}, [], [old])]
            changes[buffer] = []
        if len(parts) == steps == buffer.shape[dim]:
            calls = [each for call in calls for each in changes.get(call.results[0], [call])]
            # The stack goes before its first reader, so that it does not lie within the last step.
            place = next((at for at, call in enumerate(calls) if buffer in call.reads), len(calls))
            calls.insert(place, Call("stack", aten.stack.default, [parts, dim], {}, parts, [buffer]))
    return calls


def _candidates(calls: list[Call], steps: int, numbers: Iterator[int]) -> Iterator["_Loop"]:
    makers = {ref: (at, k) for at, call in enumerate(calls) for k, ref in enumerate(call.results)}
    for call in calls:
        if call.name in ("stack", "cat") and len(call.reads) == steps and makers.keys() >= set(call.reads):
            first, second = (makers[ref][0] for ref in call.reads[:2])
            for start in range(max(2 * first - second + 1, 0), first + 1):
                yield _Loop(
                    calls, makers, range(start, start + steps * (second - first), second - first), numbers
                )


class _Loop:
    def __init__(
        self, calls: list[Call], makers: dict[Ref, tuple[int, int]], starts: range, numbers: Iterator[int]
    ) -> None:
        self.calls, self.makers, self.starts, self.numbers = calls, makers, starts, numbers
        self.steps, self.firsts = len(starts), dict[Ref, Ref]()  # the first value of each state

    def is_regular(self) -> bool:
        """Say whether every block does what the second does. The first reads first values in place of states."""
        if self.starts.stop > len(self.calls) or not any(map(self._piece, self.calls[self.starts.stop :])):
            return False
        for first, second in zip(self._block(0), self._block(1), strict=True):
            for start, state in zip(first.reads, second.reads, strict=False):
                if self._step_of(state) == 0 and (
                    self.firsts.setdefault(state, start) != start
                    or self._step_of(start) == 0
                    or start[1:3] != state[1:3]
                ):
                    return False
        for place, call in enumerate(self._block(1)):
            form, opening = self._form(call, 1), self._form(self._read_from(call, self.firsts), 1)
            if self._form(self.calls[self.starts[0] + place], 0) != opening:
                return False
            if any(self._form(self.calls[self.starts[t] + place], t) != form for t in range(2, self.steps)):
                return False
        return True

    def rolled(self, results: list[Ref]) -> tuple[list[Call], list[Ref]]:
        calls, frames = self.calls[: self.starts.start], dict[Ref, Ref]()
        calls += [_call(STATE, [first], state) for state, first in self.firsts.items()]
        for call in self._block(1):
            for ref in call.reads:
                if self._step_of(ref) is None and ref not in frames and (frame := self._frame(ref, 1)):
                    frames[ref] = self._new(ref.shape, ref)
                    calls += self._reading(frame, frames[ref])
            frame = self._frame(call.results[0], 1) if len(call.results) == 1 else None
            calls += self._reading(frame, call.results[0]) if frame else [self._read_from(call, frames)]
        pairs = [ref for state in self.firsts for ref in (state, self._at(1, state))]
        # Whatever else the later calls read of the loop is one step's value, which no stream has.
        later, last = self.calls[self.starts.stop :], dict[Ref, Ref]()
        for ref in [*(ref for call in later if not self._piece(call) for ref in call.reads), *results]:
            if self._step_of(ref) is not None and ref not in last:
                last[ref] = self._new(ref.shape, ref)
                calls.append(_call(LAST, [self._at(1, ref)], last[ref]))
        for call in later:
            piece = self._piece(call)
            calls += self._joining(call, piece, pairs) if piece else [self._read_from(call, last)]
        return calls, [last.get(ref, ref) for ref in results]

    def _block(self, step: int) -> list[Call]:
        return self.calls[self.starts[step] : self.starts[step] + self.starts.step]

    def _step_of(self, ref: Ref) -> int | None:
        at = self.makers.get(ref, (-1,))[0]
        return (
            (at - self.starts.start) // self.starts.step
            if self.starts.start <= at < self.starts.stop
            else None
        )

    def _at(self, step: int, ref: Ref) -> Ref:
        """Find what this step makes in the place of `ref`."""
        at, k = self.makers[ref]
        return self.calls[self.starts[step] + (at - self.starts.start) % self.starts.step].results[k]

    def _piece(self, call: Call) -> Ref | None:
        """If the call joins one value of every step, return that of the second."""
        if call.name not in ("stack", "cat") or list(map(self._step_of, call.reads)) != [*range(self.steps)]:
            return None
        places = {
            ((at - self.starts.start) % self.starts.step, k)
            for at, k in map(self.makers.__getitem__, call.reads)
        }
        flat = call.name == "stack" or call.reads[1].shape[_dim(call)] == 1
        return call.reads[1] if len(places) == 1 and flat else None

    def _frame(self, ref: Ref, step: int) -> _Frame | None:
        """Recognise a value that moves along a tensor from before the loop, by its index at this and another step."""
        if ref not in self.makers:
            return None
        at, k = self.makers[ref]
        call, inside = self.calls[at], self._step_of(ref) is not None
        if len(call.reads) != 1 or self._step_of(source := call.reads[0]) is not None:
            return None
        if not inside and len(call.results) >= self.steps:
            if call.name == "unbind":
                return _Frame(source, _dim(call), k - step, keeps_axis=False)
            if call.name == "split" and call.args[1] == 1:
                return _Frame(source, _dim(call, 2), k - step, keeps_axis=True)
        if inside and call.name in ("select", "slice"):
            twin = self.calls[at + (self.starts.step if step < self.steps - 1 else -self.starts.step)]
            index = 0 if call.args[2] == -NO_END else call.args[2]
            single = call.name == "select" or list(call.args[3:]) in ([index + 1], [index + 1, 1])
            if single and twin.args[2:3] != call.args[2:3]:
                return _Frame(source, call.args[1] % len(source.shape), index - step, call.name == "slice")
        return None

    def _form(self, call: Call, step: int) -> Hashable:
        """Describe a call in terms that are the same at every step."""

        def described(ref: Ref) -> object:
            if (made := self._step_of(ref)) is None:
                return self._frame(ref, step) or ref
            at, k = self.makers[ref]
            return step - made, at - self.starts[made], k

        if len(call.results) == 1 and (frame := self._frame(call.results[0], step)):
            return frame
        return call.name, call.op, repr(replaced((call.args, call.kwargs), Ref, described))

    def _read_from(self, call: Call, others: dict[Ref, Ref]) -> Call:
        args, kwargs, reads = replaced(
            (call.args, call.kwargs, list(call.reads)), Ref, lambda ref: others.get(ref, ref)
        )
        return call._replace(args=args, kwargs=kwargs, reads=reads)

    def _new(self, shape: Sequence[int], like: Ref) -> Ref:
        return Ref(next(self.numbers), tuple(shape), like.dtype, Varies.WITH_STATE)

    def _reading(self, frame: _Frame, result: Ref) -> list[Call]:
        source, dim, shift, keeps_axis = frame
        order = [dim, *(axis for axis in range(len(source.shape)) if axis != dim)]
        size, *rest = (source.shape[axis] for axis in order)
        moved, cut = self._new([size, *rest], source), self._new([size - shift, *rest], source)
        one = self._new(rest, source) if keeps_axis else result
        calls = [
            _call(aten.permute.default, [source, order], moved),
            _call(aten.slice.Tensor, [moved, 0, shift], cut),
        ]
        calls.append(_call(FRAME, [cut], one))
        return calls + [_call(aten.unsqueeze.default, [one, dim], result)] * keeps_axis

    def _joining(self, call: Call, piece: Ref, pairs: list[Ref]) -> list[Call]:
        dim, (result,), calls = _dim(call), call.results, []
        if call.name == "cat":
            flat = self._new([size for axis, size in enumerate(piece.shape) if axis != dim], piece)
            calls, piece = [_call(aten.squeeze.dim, [piece, dim], flat)], flat
        series = self._new([self.steps, *piece.shape], piece)
        order = [*range(1, dim + 1), 0, *range(dim + 1, len(result.shape))]
        return [
            *calls,
            _call(SERIES, [piece, *pairs], series),
            _call(aten.permute.default, [series, order], result),
        ]


def _dim(call: Call, place: int = 1) -> int:
    rank = len((call.results[0] if call.name == "stack" else call.reads[0]).shape)
    return int([*call.args, 0][place] % rank)


def _call(op: Any, args: list[Any], result: Ref) -> Call:
    name, reads = (
        op if isinstance(op, str) else op.overloadpacket.__name__,
        [a for a in args if isinstance(a, Ref)],
    )
    return Call(name, None if isinstance(op, str) else op, args, {}, reads, [result])
