"""Number the tensors that a step meets, and keep track of which may differ from step to step.

A tensor in a slot is a *state*, an *input* that is new at each step, one from *outside* the loop, or made by the step.
Nothing outside is changed: a write to it is either noted for later, or made to a copy that is carried as a state.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backthrough.engine.torch_private import without_subclasses
from backthrough.loops.rows import Row
from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.heap import VALUES
from backthrough.loops.symbolic.indexing import Rows
from backthrough.loops.symbolic.numbers import NUMBERS, Run
from backthrough.loops.symbolic.stops import Again, Refusal

_TENSORS = (Tensor, nn.Parameter, Row)


class Input(NamedTuple):
    slot: int
    base: int | None  # It is the slot of the tensor whose rows these are.
    items: Sequence[Tensor]
    gather: Callable[[Any, int], Tensor]  # It takes the base or else the items, and the number of steps.
    rows: Rows | None
    in_turn: bool  # Each step takes the next row or item, and the input is not made from the step's number.
    requires_grad: bool


class Slots:
    """`in_place` has the numbers, in order of meeting, of the tensors from outside that the step is known to change."""

    def __init__(self, run: Run, lasting: Container[int], in_place: set[int]) -> None:
        self.run, self.lasting, self.in_place = run, lasting, in_place
        self.values: list[Tensor] = []
        self.numbers: dict[int, int] = {}  # These are the slots, by their tensors' ids.
        self.varying: set[int] = set()
        self.inputs: list[Input] = []
        self.outside: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}  # For each state, this is the user's tensor.
        self.read_back: dict[int, tuple[Tensor, Rows]] = {}  # These states start as a row of a buffer.
        self.changed_in_place: dict[int, int] = {}  # These states' numbers among the tensors from outside.
        self.written: set[int] = set()  # This is the memory that the step has changed.
        self.read_whole: list[Tensor] = []  # Inputs are taken from these before the first step.
        # These have another size at each step, so only the tape may touch them.
        self.growing: dict[int, tuple[int, int, tuple[int, ...]]] = {}  # (state, axis, what was joined to it)
        self.selections: dict[int, tuple[int, int, int]] = {}  # (mask, whole tensor, entries so far)
        self.picked: set[int] = set()  # These come from what a mask selects. Only the compiler may size them.
        self._rows: dict[object, Tensor] = {}

    def add(self, tensor: Tensor, varies: bool) -> int:
        slot = self.numbers[id(tensor)] = len(self.values)
        self.values.append(tensor)
        if varies:
            self.varying.add(slot)
        return slot

    def slot(self, tensor: Tensor) -> int:
        if (slot := self.numbers.get(id(tensor))) is not None:
            return slot
        if id(tensor) not in self.lasting:
            advice = "Make it before the loop, or with torch.zeros and its like."
            raise Refusal("uses a tensor that was not made by one of PyTorch's functions", advice)
        check_type(tensor)
        number = len(self.outside) + len(self.changed_in_place)
        if number in self.in_place:
            slot = self.numbers[id(tensor)] = self.slot(self.state(tensor))
            self.changed_in_place[slot] = number
        else:
            slot = self.add(tensor, False)
            self.outside[slot] = tensor
        return slot

    def result(self, tensor: Tensor) -> int:
        """Find the slot of a tensor that must have the same size at every step."""
        self.check_sizes([slot := self.slot(tensor)])
        if slot not in self.outside:
            check_bare(tensor)
        return slot

    def state(self, original: Tensor, grows: bool = False) -> Tensor:
        """Make a stand-in. Nothing but the place that it is put in leads to it."""
        check_type(original)
        check_bare(original)
        stand_in = _as_if_learned(original).clone()
        self.originals[slot := self.add(stand_in, True)] = original
        if grows:
            self.growing[slot] = slot, 0, ()
        return stand_in

    def input(
        self,
        first: Tensor,
        gather: Callable[[Any, int], Tensor],
        base: int | None = None,
        rows: Rows | None = None,
        in_turn: bool = False,
        items: Sequence[Tensor] = (),
    ) -> Tensor:
        check_type(first)
        stand_in = _as_if_learned(first)
        self.inputs.append(
            Input(self.add(stand_in, True), base, items, gather, rows, in_turn, first.requires_grad)
        )
        return stand_in

    def rows(self, tensor: Tensor, rows: Rows) -> Tensor:
        if (base := self.slot(tensor)) in self.varying:
            raise Refusal("indexes, by the step's number, a tensor that changes", "Carry it in a variable.")
        key = base, rows.axis, rows.window, rows.places if type(rows.places) is range else tuple(rows.places)
        if key not in self._rows:
            self.read_whole.append(tensor)
            in_turn = type(rows.places) is range and rows.places.step == 1
            self._rows[key] = self.input(rows.first(tensor), rows.all, base, rows, in_turn)
        return self._rows[key]

    def items(self, items: Sequence[Any]) -> Any:
        """Make the stand-in for something that Python takes from a list at each step."""
        first, run = items[0], self.run
        if isinstance(first, Tensor):
            with without_subclasses():
                kinds = [
                    isinstance(each, Tensor) and (each.shape, each.dtype, each.device, each.requires_grad)
                    for each in items
                ]
            run.end_after(next((k for k, kind in enumerate(kinds) if kind != kinds[0]), len(items)))
            if any(id(each) not in self.lasting for each in items[: run.steps]):
                raise Refusal("picks, by the step's number, among tensors that change")
            for each in items[: run.steps]:
                check_bare(each)
            self.read_whole += items[: run.steps]
            in_turn = len(set(map(id, items))) == len(items)
            return self.input(first, _stacked, in_turn=in_turn, items=items[: run.steps])
        if type(first) is tuple and all(type(each) is tuple and len(each) == len(first) for each in items):
            return tuple(self.items(column[: run.steps]) for column in zip(*items, strict=True))
        if type(first) in VALUES or type(first) in NUMBERS:
            return run.number(list(items))
        same = next((k for k, each in enumerate(items) if each is not first), len(items))
        run.end_after(same, f"takes another {type(first).__name__} at each step, so it is not along time", "")
        return first

    def allow_write(self, slot: int) -> None:
        memory = memory_of(self.values[slot])
        sharing = [other for other, tensor in enumerate(self.values) if memory_of(tensor) == memory]
        if any(each.slot in sharing for each in self.inputs):
            raise Refusal("changes a row of a tensor in place", "Assign it whole, as in out[t] = value.")
        if (owner := sharing[0]) in self.outside:
            self.in_place.add(sorted([*self.outside, *self.changed_in_place]).index(owner))
            raise Again
        if owner in self.originals and owner not in self.changed_in_place:
            raise Refusal("changes a state in place, and then replaces it", "Write h = h + x for h += x.")
        self.written.add(memory)
        self.varying.update(sharing)

    def check_sizes(self, slots: Sequence[int]) -> None:
        if not self.growing.keys().isdisjoint(slots):
            raise Refusal("reads a tensor that grows at each step", "Carry a state of one size.")
        if not self.selections.keys().isdisjoint(slots):
            raise selects_by_mask()


def _stacked(items: list[Tensor], steps: int) -> Tensor:
    return torch.stack(items[:steps])


def selects_by_mask() -> Refusal:
    return Refusal("computes with what a mask selects, whose size changes", "Choose with torch.where.")


def _as_if_learned(tensor: Tensor) -> Tensor:
    """Some step's value may need a gradient, so a custom function must be asked for it."""
    tensor = tensor.detach()
    if torch.is_grad_enabled() and tensor.is_floating_point():
        return (tensor.clone() if tensor.is_inference() else tensor).requires_grad_()
    return tensor


def check_bare(tensor: Tensor) -> None:
    if vars(tensor) and type(tensor) is not Row:
        raise Refusal("keeps Python attributes on a tensor that changes")


def check_type(tensor: Tensor) -> None:
    if type(tensor) not in _TENSORS or tensor.layout is not torch.strided or tensor.is_meta:
        raise Refusal(f"uses a {type(tensor).__name__} that is not an ordinary dense tensor")
