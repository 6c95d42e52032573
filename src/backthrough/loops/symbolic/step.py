"""Run a loop's body once, with a stand-in at every place that it rebinds, and check that it comes back to its start.

If what the step leaves has the form of what it found, the next step would take the same path through the same Python
objects. By induction its tape then stands for every step of the run.
"""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.reference import reference
from backthrough.loops.symbolic import aliasing
from backthrough.loops.symbolic.audit import Audit, Reach
from backthrough.loops.symbolic.calls import Calls
from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.forms import Form, Parts, built
from backthrough.loops.symbolic.gradients import check_gradients
from backthrough.loops.symbolic.heap import Changes, Heap, readable
from backthrough.loops.symbolic.holders import MISSING, Holder
from backthrough.loops.symbolic.numbers import Rule, Run, Varying, counted, real, values_of
from backthrough.loops.symbolic.sinks import Sink
from backthrough.loops.symbolic.stops import Again, NotYet, Refusal, Stop, failure, this_thread
from backthrough.loops.symbolic.tape import Tape

Outcomes = tuple[bool, ...]  # A path through a step is named by those of its tests on data.


@dataclass
class Lessons:
    """Earlier tries found where a loop keeps its state. These are only guesses, which each step checks afresh."""

    carried: dict[str, list[Hashable]] = field(default_factory=dict)  # the keys that are rebound, by holder
    growing: set[str] = field(default_factory=set)  # the lists that are appended to
    in_place: set[int] = field(default_factory=set)  # See `Tape`.
    joined: set[int] = field(default_factory=set)  # the leaves that grow by `torch.cat`
    rules: dict[int, Rule] = field(default_factory=dict)  # the leaves that are counters
    paths: list[Outcomes] = field(default_factory=lambda: [()])
    exits: frozenset[Outcomes] = frozenset()  # the starts of the paths that only Python can take


class Step:
    """Making a step runs it, and leaves all as it was. It raises a `Stop` unless it stands for the whole run."""

    def __init__(
        self,
        function: FunctionType,
        item: Callable[[Tape], Any],
        sources: Sequence[object],
        run: Run,
        reach: Reach,
        lessons: Lessons,
        outcomes: Sequence[bool],
    ) -> None:
        self.run, self.lessons = run, lessons
        self.heap = heap = Heap(function, sources, reach, lessons.carried, lessons.growing)
        self.audit = Audit(reach, heap.searched, heap.bystanders)
        self.tape = Tape(run, heap.seen, lessons.in_place, outcomes)
        self.calls = Calls(self.tape, self.audit)
        self.before, self.after = Parts(heap.seen, lessons.joined), Parts(heap.seen, lessons.joined)
        self.stand_ins: list[Any] = []  # There is one for each leaf of what the step starts from.
        self.forms: list[Form] = []
        self.names: list[str] = []
        self.sinks: list[tuple[list[Any], Sink]] = []
        self.temporaries: tuple[Any, ...] = ()  # These are the ones that are read after the loop.
        self._leaf_names: dict[int, str] = {}
        self._given: list[Any] = []
        self._containers: dict[int, Any] = {}
        self._tails: dict[int, tuple[Sink, Any]] = {}
        self._sink_places: list[tuple[Holder, Any, Sink]] = []
        try:
            self._put_stand_ins()
            self._watched(lambda: self._call(function, item))
            self.left = left = [holder.read().get(key, MISSING) for holder, key in heap.carried]
            kept = {
                (id(holder), key) for holder, key, sink in self._sink_places if holder.read().get(key) is sink
            }
        finally:
            changes = heap.undo()
        self._learn(changes, kept)
        self.untouched = list(map(operator.is_, left, self._given))
        self._check_fixed_point(left + [(sink.added or [tail])[-1] for sink, tail in self._tails.values()])
        self.appended = Parts(heap.seen)
        self.items = [[self.appended.form(item) for item in sink.added] for _, sink in self.sinks]
        self._sort_slots()
        if self.kept and self.tape.training:
            check_gradients(self.tape, self.starts, self.ends, self.kept)
        if self.calls.customs and self.tape.training:
            self._log_backward_halves()

    def _put_stand_ins(self) -> None:
        heap = self.heap
        for holder, key in heap.carried:
            stand_in = self._stand_in(f"{holder.path}{key}", holder.before.get(key, MISSING))
            if stand_in is not MISSING:
                heap.put(holder, key, stand_in)
        sinks = {
            at: Sink(path, items, weakref.WeakMethod(self._tail))
            for at, (path, items) in heap.growing.items()
        }
        self.sinks = [(heap.growing[at][1], sink) for at, sink in sinks.items()]
        for place, key, items in heap.lists:
            if id(items) in sinks:
                if place is None:
                    raise _held_elsewhere(heap.growing[id(items)][0])
                heap.put(place, key, sinks[id(items)])
                self._sink_places.append((place, key, sinks[id(items)]))

    def _stand_in(self, name: str, value: Any) -> Any:
        form = self.before.form(value)
        if classes := self.before.classes - {tuple, list, dict}:
            self.heap.search(classes)
        if hidden := self.before.fixed & self.heap.growing.keys():
            raise _held_elsewhere(self.heap.growing[hidden.pop()][0])
        for number, leaf in enumerate(self.before.leaves[len(self.stand_ins) :], len(self.stand_ins)):
            self._leaf_names[number] = readable(name)
            if isinstance(leaf, Tensor):
                self.stand_ins.append(self.tape.state(leaf, grows=number in self.lessons.joined))
            else:
                self.stand_ins.append(counted(self.run, leaf, self.lessons.rules.get(number)))
        self.forms.append(form)
        self.names.append(readable(name))
        self._given.append(built(form, self.stand_ins, self._containers))
        return self._given[-1]

    def _tail(self, sink: Sink, path: str, item: Any) -> Any:
        if id(sink) not in self._tails:
            self._tails[id(sink)] = sink, self.audit.unwatched(self._stand_in, path, item)
        return self._tails[id(sink)][1]

    def _call(self, function: FunctionType, item: Callable[[Tape], Any]) -> None:
        given = item(self.tape)
        with self.calls:
            self.temporaries = self.audit.call(function, given)
        if torch.is_grad_enabled() != self.tape.training:
            raise Refusal("leaves gradients switched on or off")

    def _watched(self, work: Callable[[], None]) -> None:
        """Raise the first `Stop` that the work meets, even if the user's code has swallowed it."""
        this_thread.tape, this_thread.audit, this_thread.stop = self.tape, self.audit, None
        self.audit.on_custom_function = self.calls.custom_function
        try:
            with reference(), torch.set_grad_enabled(self.tape.training):
                work()
        except Exception as error:
            raise this_thread.stop or failure(error) from error
        except Stop:
            if this_thread.stop is None:
                raise
        finally:
            stop = this_thread.stop
            this_thread.tape = this_thread.audit = this_thread.stop = None
            del self.audit.on_custom_function  # A cycle would keep the step's tensors alive.
        if stop:
            raise stop

    def _log_backward_halves(self) -> None:
        """Where a log cannot be had, the compiler reads the custom functions anew at every call."""
        try:
            self._watched(self.calls.log_backward_halves)
        except Refusal:
            self.tape.reads_values = True
        finally:
            changes = self.heap.undo()
        changes.check_undisturbed()
        if any(changes):
            raise Refusal("calls a custom autograd.Function whose backward half changes Python's state")

    def _learn(self, changes: Changes, sinks_kept: set[tuple[int, Any]]) -> None:
        changes.check_undisturbed()
        if changes.others:
            advice = "Append to a list, or keep a state of one size."
            raise Refusal(f"changes {readable(changes.others[0])} in a way that cannot be carried", advice)
        lessons, known = self.lessons, sinks_kept | {(id(holder), key) for holder, key in self.heap.carried}
        places = [(holder, key) for holder, key in changes.places if (id(holder), key) not in known]
        for holder, key in places:
            lessons.carried[holder.path] = [*lessons.carried.get(holder.path, ()), real(key)]
        lessons.growing.update(holder.path for holder in changes.grown)
        if places or changes.grown:
            # These lessons go by numbers, which have now moved.
            lessons.in_place, lessons.joined, lessons.rules = set(), set(), {}
            raise Again
        tape = self.tape
        if idle := {
            k for slot, k in tape.changed_in_place.items() if memory_of(tape.values[slot]) not in tape.written
        }:
            lessons.in_place -= idle
            raise Again

    def _check_fixed_point(self, left: list[Any]) -> None:
        again = Parts(self.heap.seen, self.lessons.joined)
        unchanged = [again.form(given) for given in self._given] == self.forms
        if not unchanged or any(map(operator.is_not, again.leaves, self.stand_ins)):
            raise Refusal("changes a container, and then replaces it", "Do only one of the two.")
        forms = [self.after.form(value) for value in left]
        if copies := again.containers.keys() & self.after.containers.keys():  # The user's own would be lost.
            kind = type(again.containers[copies.pop()][1]).__name__
            raise Refusal(
                f"hands a {kind} on unchanged within its state", "Keep it in a variable of its own."
            )
        for number, (old, new) in enumerate(zip(self.stand_ins, self.after.leaves, strict=False)):
            if (
                isinstance(old, Tensor)
                and number not in self.lessons.joined
                and self.tape.is_joined(old, new)
            ):
                self.lessons.joined.add(number)
                raise Again
        for name, old, new in zip(self.names, self.forms, forms, strict=True):
            if old != new:
                advice = "Give it one shape and type before the loop, and keep to them."
                raise NotYet(f"leaves {name} in another form than it found it", advice)
        for number, (old, new) in enumerate(zip(self.stand_ins, self.after.leaves, strict=True)):
            if type(old) is Varying:
                self._check_counter(number, old, new)

    def _check_counter(self, number: int, old: Varying, new: Any) -> None:
        guessed, found = values_of(old)[1:], self.numbers(new)[:-1]
        if guessed == found or list(guessed) == list(found):
            return
        if type(new) is Varying:
            follows = new.made_from and new.made_from[0] is old
            rule = (
                new.made_from[1] if new.made_from and follows else (operator.add, found[1] - found[0], False)
            )
            if rule != self.lessons.rules.get(number):
                self.lessons.rules[number], self.lessons.in_place = rule, set()
                raise Again
        right = next(k for k, (guess, value) in enumerate(zip(guessed, found, strict=True)) if guess != value)
        self.run.end_after(
            right + 1, "has a Python number that changes by no simple rule", "Keep it in a tensor."
        )

    def numbers(self, leaf: Any) -> Sequence[Any]:
        return values_of(leaf) if type(leaf) is Varying else [leaf] * self.run.steps

    def hands_on(self, state: int) -> bool:
        return self.starts[state] == self.ends[state] and self.starts[state] not in self.tape.changed_in_place

    def state_names(self) -> list[str]:
        """Name each state after the first place that holds it, and number those that share one."""
        places = {id(self.stand_ins[k]): name for k, name in self._leaf_names.items()}
        names = [
            places.get(id(self.tape.values[slot]), "state").rpartition("self.")[2] for slot in self.starts
        ]
        return [
            f"{name}[{names[:k].count(name)}]" if names.count(name) > 1 else name
            for k, name in enumerate(names)
        ]

    def _sort_slots(self) -> None:
        """List the slots of the states before and after the step, and of all that is kept from each step."""
        tape = self.tape
        self.starts, self.ends = list(tape.changed_in_place), list(tape.changed_in_place)
        self.joins: dict[int, tuple[int, tuple[int, ...]]] = {}  # For each leaf, the axis and the pieces.
        for number, (old, new) in enumerate(zip(self.stand_ins, self.after.leaves, strict=True)):
            if number in self.lessons.joined and isinstance(old, Tensor):
                start, *join = tape.growing.get(tape.slot(new), (None, 0, ()))
                if start != tape.slot(old):
                    raise Refusal("replaces a tensor that grows at each step")
                self.joins[number] = tuple(join)  # type: ignore[assignment]
            elif isinstance(old, Tensor):
                self.starts.append(tape.slot(old))
                self.ends.append(tape.result(new))
        self.kept = [tape.result(leaf) for leaf in self.appended.leaves if isinstance(leaf, Tensor)]
        joined = [slot for _, pieces in self.joins.values() for slot in pieces]
        self.outputs = [*self.kept, *joined, *(write.slot for write in tape.writes)]
        rebound = [slot for slot in tape.originals if slot not in tape.changed_in_place]
        read_back = aliasing.carry_rows_read_back(tape)
        aliasing.check_writes(tape, rebound, self.heap.arrays)
        aliasing.check_results(tape, self.ends[len(tape.changed_in_place) :], self.kept)
        self.starts += read_back
        self.ends += read_back.values()


def _held_elsewhere(path: str) -> Refusal:
    return Refusal(
        f"appends to {readable(path)}, which it can also read by another way", "Give the list one name."
    )
