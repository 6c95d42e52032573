"""A recipe is all that a run needs of its symbolic steps. It holds no object of the call, so it can serve again."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.places import Place
from backthrough.engine.tracing.calls import Recording
from backthrough.engine.watching import watcher
from backthrough.loops import costs
from backthrough.loops.ending import Ending, effects
from backthrough.loops.objects import Numbering, Scene
from backthrough.loops.pure import PureStep
from backthrough.loops.symbolic import aliasing, handover
from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.entries import needed
from backthrough.loops.symbolic.numbers import SHORTEST_RUN
from backthrough.loops.symbolic.step import Step
from backthrough.loops.symbolic.stops import NotYet, Refusal
from backthrough.loops.symbolic.tape import Tape
from backthrough.loops.syntax.rewriting import Site

CHOOSE = "Choose with torch.where."

_LONGEST_GUESS = 1024  # A loop that tests its data and reads none may be meant to stop long before its end.
_LARGEST_COMPARED = 4096
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Recipe:
    """Making a recipe raises a `Refusal` unless the steps, one for each path, can be run as one scan."""

    def __init__(
        self, site: Site, steps: list[Step], start: int, left: int, may_leave: bool, number: Numbering
    ) -> None:
        first, tapes = steps[0], [step.tape for step in steps]
        tape, run, followed = first.tape, first.run, watcher() is not None
        if tape.tests and not tape.read_whole:
            run.end_after(_LONGEST_GUESS)
        self.renewal = max(map(handover.steps_to_renew, steps))  # Python takes so many before any other path.
        self.after, seen = _handover(site, steps, self.renewal, run.steps < left)
        run.end_after(run.steps - self.after, "is too short to gain", "")
        _check(site, steps)
        if not start and not followed and any(aliasing.appends_its_start(s.tape, s.kept) for s in steps):
            raise NotYet("appends the very tensor that it starts from")
        self.steps = run.steps
        self.fewest = SHORTEST_RUN if followed else max(SHORTEST_RUN, costs.steps_to_gain(steps))
        self.paths = list(map(outcomes_of, steps))
        self.test_place = tape.tests[0].place if tape.tests else None
        self.draws = any(each.draws for each in tapes)
        self.pure = PureStep(steps, number, may_leave and not tape.training and not self.draws)
        self.ending = Ending(steps, number, seen)
        self.appends = len(first.kept)
        self.written = {*self.ending.in_place, *(buffer for buffer, _, _ in self.ending.writes)}
        self.customs = [call.kind.apply for step in steps for call in step.calls.customs]
        self.key: Hashable = self.pure.key(), *(tuple(call.log) for s in steps for call in s.calls.customs)
        self.is_settled = not any(each.reads_values or _read_from_memory(each) for each in tapes)
        self.state_names = first.state_names() if followed else []
        self.in_turn = all(each.in_turn for each in tape.inputs)
        self.recording: Recording | None = None
        self.kernels = ""  # It describes them.
        self.is_proven = False
        self._origins = [
            origin
            for each in tapes
            for entry, origin in zip(each.entries, each.origins, strict=True)
            if entry.varies
        ]
        decisive = {number(tensor): tensor for step in steps for tensor in _decisive(step)}
        self.can_be_kept = (
            not any(step.tape.reads_values or step.audit.asked_pytorch for step in steps)
            and not (self.written and first.heap.arrays)
            and all(tensor.numel() <= _LARGEST_COMPARED for tensor in decisive.values())
        )
        self._values = [(k, tensor.detach().clone()) for k, tensor in decisive.items() if self.can_be_kept]

    def fits(self, scene: Scene) -> bool:
        """Check what the forms of a call's objects do not show: a few values, and that what is written lies apart."""
        if self.written:
            memories = {
                k: memory_of(each) for k, each in enumerate(scene.objects) if isinstance(each, Tensor)
            }
            if any([*memories.values()].count(memories[k]) > 1 for k in self.written):
                return False
        return all(_is_same(scene.objects[k], values) for k, values in self._values)

    def line_of(self, cause: str) -> Place | None:
        """Find the first call that uses an operator which the compiler names."""
        words = set(re.findall(r"(?:calls|with|in|through) (\w+)", cause))
        return next((place for place, operators in self._origins if not words.isdisjoint(operators)), None)


def outcomes_of(step: Step) -> tuple[bool, ...]:
    return tuple(test.outcome for test in step.tape.tests)


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    """Python can tell −0.0 from 0.0."""
    if tensor.is_complex():
        return _is_same(tensor.real, other.real) and _is_same(tensor.imag, other.imag)
    return torch.equal(tensor, other) and (
        not tensor.is_floating_point() or torch.equal(tensor.signbit(), other.signbit())
    )


def _handover(
    site: Site, steps: list[Step], renewal: int, goes_on: bool
) -> tuple[int, dict[int, int | None]]:
    """Return how many last steps Python must take, and the states that the user may get from the kernels."""
    carried, read_later = site.variables
    if watcher() is not None:  # Gradient flow needs the values alone, and as many steps as it can get.
        return int(bool(read_later - carried)), {}
    if not goes_on and not read_later - carried:
        seen, *others = (handover.seen_states(step, read_later) for step in steps)
        if seen is not None and all(each == seen for each in others):
            return 0, seen
    # A test may end the loop before Python has renewed a state, which must then be the item that was appended.
    appended, *rest = map(handover.appended_states, steps)
    return renewal, appended if steps[0].tape.tests and all(each == appended for each in rest) else {}


def _check(site: Site, steps: list[Step]) -> None:
    first = steps[0]
    if not first.starts:
        raise Refusal("carries no tensor from step to step", "Compute all of the steps at once.")
    if site.asks_for_gradients and first.kept and first.tape.training:
        raise Refusal("appends tensors whose own gradients the function may ask for")
    if not first.tape.tests:
        return
    place = first.tape.tests[0].place
    if torch_private.saved_tensors_are_hooked() or watcher() is not None:
        raise Refusal("branches on its data, and cannot be run twice here", CHOOSE, place)
    if len(steps) > 1:
        if any(step.tape.draws for step in steps) or any(effects(s) != effects(first) for s in steps[1:]):
            raise Refusal("branches on its data, and does more than compute on a branch", CHOOSE, place)
        aliasing.check_paths([(s.tape, s.ends[len(s.tape.changed_in_place) :], s.kept) for s in steps])
        costs.check_paths(steps)


def _read_from_memory(tape: Tape) -> set[int]:
    """A function may read whole numbers straight from memory, as `tensor_split` does. Indexing does not."""
    whole = {slot for slot, tensor in tape.outside.items() if tensor.dtype in _WHOLE_NUMBERS}
    readers = (each for each in tape.entries if not each.varies or each.function.__name__ != "__getitem__")
    return whole.intersection(slot for each in readers for slot in each.reads)


def _decisive(step: Step) -> Sequence[Any]:
    """List the tensors from outside whose values the step depends on in a way that no run would check.

    Python has read something of them, or they lead to a call whose result is dropped, and which might raise.
    """
    tape = step.tape
    bases = (each.base for each in tape.inputs if each.base is not None)
    used = needed(tape.entries, (*step.ends, *step.outputs, *bases), varying=True)[1]
    dropped = (each.results[0] for each in tape.entries if not each.varies and used.isdisjoint(each.results))
    read = needed(tape.entries, (*tape.asked, *dropped, *_read_from_memory(tape)), varying=False)[1]
    return [tensor for slot, tensor in tape.outside.items() if slot in read]
