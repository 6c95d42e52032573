"""Capture one run of a loop's steps: find its symbolic step, run that as a scan, and check what was assumed."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from types import FunctionType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from backthrough.engine import torch_private
from backthrough.engine.places import raised_at
from backthrough.engine.watching import watcher
from backthrough.loops import costs
from backthrough.loops.ending import effects, finish
from backthrough.loops.kernels import Compiler, follow
from backthrough.loops.proof import check_against_python
from backthrough.loops.records import Memory
from backthrough.loops.sequences import Sequence
from backthrough.loops.symbolic.aliasing import appends_its_start
from backthrough.loops.symbolic.audit import Reach
from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.heap import VALUES
from backthrough.loops.symbolic.numbers import NUMBERS, Run
from backthrough.loops.symbolic.step import Lessons, Step
from backthrough.loops.symbolic.stops import Again, ForThisData, NotYet, Refusal, failure, this_thread
from backthrough.loops.syntax.rewriting import Site

_MOST_TRIES = 200  # Each function that the step calls takes one, the first time.
_LONGEST_RUN = 1 << 17
_LONGEST_GUESS = (
    1024  # A loop that tests its data and reads none may be meant to stop long before its range ends.
)
_MOST_PATHS = 6
_CHOOSE = "Choose with torch.where."

_shared: WeakKeyDictionary[Site, tuple[Reach, Compiler]] = WeakKeyDictionary()


class Capture:
    def __init__(self, site: Site, function: FunctionType, sequence: Sequence, memory: Memory) -> None:
        self.site, self.function, self.sequence, self.memory = site, function, sequence, memory
        self.reach, self.compiler = _shared.get(site) or _shared.setdefault(site, (Reach(), Compiler()))
        self.kernels = ""  # It describes those of the last run.
        if id(function.__code__) not in self.reach.code:
            self.reach.learn(function.__code__, function.__globals__)

    def run_from(self, start: int) -> tuple[int, int]:
        """Return the steps taken, and how many must follow as Python. A `Refusal` leaves everything as it was."""
        try:
            return self._run_from(start)
        finally:
            while this_thread.signals:
                signal.raise_signal(this_thread.signals.pop(0))

    def _run_from(self, start: int) -> tuple[int, int]:
        rewind = _random_state()
        try:
            steps, after, last, outputs = self._with_any_lessons(start, rewind)
        except (Refusal, Exception) as cause:
            if _is_a_checkpoints(cause):
                raise
            rewind()
            refusal = cause if isinstance(cause, Refusal) else failure(cause)
            refusal.place = refusal.place or raised_at(refusal)
            raise refusal from None
        finish(steps, last, outputs, str(self.site))
        return steps[0].run.steps, after

    def _with_any_lessons(
        self, start: int, rewind: Callable[[], None]
    ) -> tuple[list[Step], int, list[Tensor | None], list[Tensor]]:
        """The lessons of an earlier call may not fit this one, so they are never the last word."""
        if self.memory.lessons != Lessons():
            try:
                return self._attempt(start, rewind)
            except NotYet:
                raise
            except (Refusal, Exception) as cause:
                if _is_a_checkpoints(cause):
                    raise
                self.memory.lessons = Lessons()
        return self._attempt(start, rewind)

    def _attempt(
        self, start: int, rewind: Callable[[], None]
    ) -> tuple[list[Step], int, list[Tensor | None], list[Tensor]]:
        lessons, tried = self.memory.lessons, set[frozenset[tuple[bool, ...]]]()
        while True:
            steps = self._paths(start, lessons)
            rewind()
            after = self._leave_steps_to_python(steps, len(self.sequence) - start)
            self._check(steps)
            if (
                not start
                and watcher() is None
                and any(appends_its_start(step.tape, step.kept) for step in steps)
            ):
                raise NotYet("appends the very tensor that it starts from")
            if (look := watcher()) is not None:
                states, outputs = follow(look, steps, str(self.site))
            else:
                costs.check_gain(steps)
                states, outputs, self.kernels = self.compiler.run(steps, self.site.writes_its_inputs)
            count = len(steps[0].outputs)
            taken = _paths_taken(steps, outputs[count:])
            if set(taken) == set(map(_outcomes, steps)):
                lessons.paths = taken
                if look is None:
                    _check_finite(steps[0], states, outputs)
                    self._prove(steps, start, rewind)
                return steps, after, _unless_handed_on(steps, states), outputs[:count]
            rewind()
            if len(taken) > _MOST_PATHS or frozenset(taken) in tried:
                raise Refusal("branches on its data in too many ways", _CHOOSE, steps[0].tape.tests[0].place)
            tried.add(frozenset(taken))
            lessons.paths = taken

    def _prove(self, steps: list[Step], start: int, rewind: Callable[[], None]) -> None:
        if not self.memory.is_proven and not torch_private.saved_tensors_are_hooked():
            resume = _random_state()
            check_against_python(steps, self.function, self.sequence, start, rewind)
            resume()
            self.memory.is_proven = True

    def _paths(self, start: int, lessons: Lessons) -> list[Step]:
        """Take the step down each path that is known. What one teaches sends all of them round again."""
        item, sources = partial(self.sequence.stand_in, start), self.sequence.sources()
        with _unseen_by_checkpoints():
            for _ in range(_MOST_TRIES):
                run = Run(min(len(self.sequence) - start, _LONGEST_RUN))
                try:
                    steps = [
                        Step(self.function, item, sources, run, self.reach, lessons, outcomes)
                        for outcomes in lessons.paths
                    ]
                except Again:
                    continue
                return list({_outcomes(step): step for step in steps}.values())
        raise Refusal("keeps its state in other places at each step")

    def _leave_steps_to_python(self, steps: list[Step], left: int) -> int:
        """Have Python take the run's last step if anything can see its variables, which are then truly its own.

        A state that is handed down from another one is renewed a step later, and so is a temporary such as `old = h`.
        """
        run, (carried, read_later) = steps[0].run, self.site.variables
        if steps[0].tape.tests and not steps[0].tape.read_whole:
            run.end_after(_LONGEST_GUESS)
        if watcher() is not None:  # Gradient flow needs the values alone, and as many steps as it can get.
            count = int(bool(read_later - carried))
        elif (
            run.steps < left
            or read_later - carried
            or any(holder.path or key in read_later for holder, key in steps[0].heap.carried)
        ):
            count = 1 + max(map(_handed_down, steps))
        else:
            count = 0
        run.end_after(run.steps - count, "is too short to gain", "")
        return count

    def _check(self, steps: list[Step]) -> None:
        first = steps[0]
        if not first.starts:
            raise Refusal("carries no tensor from step to step", "Compute all of the steps at once.")
        if self.site.asks_for_gradients and first.kept and first.tape.training:
            raise Refusal("appends tensors whose own gradients the function may ask for")
        if not first.tape.tests:
            return
        place = first.tape.tests[0].place
        if torch_private.saved_tensors_are_hooked() or watcher() is not None:
            raise Refusal("branches on its data, and cannot be run twice here", _CHOOSE, place)
        if len(steps) > 1:
            if any(step.tape.draws for step in steps) or any(
                effects(step) != effects(first) for step in steps[1:]
            ):
                raise Refusal("branches on its data, and does more than compute on a branch", _CHOOSE, place)
            costs.check_paths(steps)


def _outcomes(step: Step) -> tuple[bool, ...]:
    return tuple(test.outcome for test in step.tape.tests)


def _paths_taken(steps: list[Step], agreements: list[Tensor]) -> list[tuple[bool, ...]]:
    """List the paths that the data took. If it left those that are known, add the start of the first new one.

    A path that was never taken is dropped, since a weight that only it reads must get no gradient at all.
    """
    if not agreements:
        return [()]
    series = iter(agreements)
    tests = {_outcomes(step): [next(series) for _ in step.tape.tests] for step in steps}
    taken = {path: reduce(torch.logical_and, own) for path, own in tests.items()}
    known = reduce(torch.logical_or, taken.values())
    if known.all():
        return [path for path, at in taken.items() if at.any()]
    at = int(known.logical_not().nonzero()[0])
    turns = ((path, [bool(test[at]) for test in own].index(False)) for path, own in tests.items())
    path, turn = max(turns, key=lambda pair: pair[1])
    return [*taken, (*path[:turn], not path[turn])]


def _handed_down(step: Step) -> int:
    values = step.tape.values
    old = {memory_of(values[slot]) for slot in step.starts}

    def may_hold_a_start(value: object) -> bool:
        if type(value) is tuple:
            return any(map(may_hold_a_start, value))
        if isinstance(value, Tensor):
            return value.layout is torch.strided and memory_of(value) in old
        return value.__class__ not in VALUES and value.__class__ not in NUMBERS

    return may_hold_a_start(step.temporaries) + sum(
        end != start and memory_of(values[end]) in old
        for start, end in zip(step.starts, step.ends, strict=True)
    )


def _check_finite(step: Step, states: list[Tensor], outputs: list[Tensor]) -> None:
    """The loss may use only the items before an overflow or padding. Python's gradient then never meets their NaN."""
    if step.kept and step.tape.training:
        appended = (each for slot, each in zip(step.kept, outputs, strict=False) if slot not in step.ends)
        for last in (*states, *(each[-1] for each in appended)):
            if last.requires_grad and last.is_floating_point() and not last.detach().max().item() < math.inf:
                raise ForThisData("ends on NaN or infinity")


def _unless_handed_on(steps: list[Step], states: list[Tensor]) -> list[Tensor | None]:
    def is_handed_on(step: Step, k: int) -> bool:
        return step.starts[k] == step.ends[k] and step.starts[k] not in step.tape.changed_in_place

    return [None if all(is_handed_on(step, k) for step in steps) else state for k, state in enumerate(states)]


def _random_state() -> Callable[[], None]:
    """Return a function that puts PyTorch's generators back as they are now."""
    cpu = torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

    def rewind() -> None:
        torch.set_rng_state(cpu)
        if gpus is not None:
            torch.cuda.set_rng_state_all(gpus)

    return rewind


def _is_a_checkpoints(error: BaseException) -> bool:
    """A checkpoint ends its second run by an exception, once it has the tensors that it wants."""
    return type(error).__module__ == "torch.utils.checkpoint"


@contextmanager
def _unseen_by_checkpoints() -> Iterator[None]:
    with ExitStack() as stack:
        if torch_private.saved_tensors_are_hooked():
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield
