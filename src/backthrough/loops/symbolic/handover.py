"""Find whether Python must take a run's last steps, so that what the user sees afterwards is truly Python's own.

The kernels give each state as a tensor apart. Python's may be a view of another, or lie on another's gradient path.
"""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.forms import Parts
from backthrough.loops.symbolic.heap import VALUES
from backthrough.loops.symbolic.numbers import NUMBERS
from backthrough.loops.symbolic.step import Step


def steps_to_renew(step: Step) -> int:
    """A state that is handed down from another one is renewed a step later, and so is a temporary such as `old = h`."""
    values = step.tape.values
    old = {memory_of(values[slot]) for slot in step.starts}

    def may_hold_a_start(value: object) -> bool:
        if type(value) is tuple:
            return any(map(may_hold_a_start, value))
        if isinstance(value, Tensor):
            return value.layout is torch.strided and memory_of(value) in old
        return value.__class__ not in VALUES and value.__class__ not in NUMBERS

    pairs = zip(step.starts, step.ends, strict=True)
    handed_down = sum(end != start and memory_of(values[end]) in old for start, end in pairs)
    return 1 + may_hold_a_start(step.temporaries) + handed_down


def seen_states(step: Step, read_later: Container[str]) -> dict[int, int | None] | None:
    """Number the states that can be seen after the loop, each with the appended output that it is, if any.

    Return None if the kernels' tensor could be told from Python's for any of them.
    """
    tape, values, visible = step.tape, step.tape.values, Parts(step.heap.seen)
    for (holder, key), value in zip(step.heap.carried, step.left, strict=False):
        if holder.path or key in read_later:
            visible.form(value)
    slots = {tape.slot(leaf) for leaf in visible.leaves if isinstance(leaf, Tensor)}
    states = {k: end for k, end in enumerate(step.ends) if end in slots and not step.hands_on(k)}
    if not states:
        return {}
    others = {*slots, *step.kept, *tape.originals, *tape.outside, *(each.slot for each in tape.inputs)}
    made = {slot for entry in tape.entries for slot in entry.results} - {*tape.originals, *tape.outside}
    behind = _edges_behind(values[slot] for slot in (*step.ends, *step.outputs))
    for slot in states.values():
        state = values[slot]
        shared = any(memory_of(values[other]) == memory_of(state) for other in others - {slot})
        if (
            shared
            or slot not in made
            or not state.is_contiguous()
            or (state.grad_fn, state.output_nr) in behind
        ):
            return None
    return {k: step.kept.index(slot) if slot in step.kept else None for k, slot in states.items()}


def appended_states(step: Step) -> dict[int, int | None]:
    """Number the states that the step makes and also appends, each with that output."""
    made = (k for k, end in enumerate(step.ends) if end in step.kept and end not in step.tape.originals)
    return {k: step.kept.index(step.ends[k]) for k in made if step.tape.values[step.ends[k]].is_contiguous()}


def _edges_behind(results: Iterable[Tensor]) -> set[tuple[Any, int]]:
    """Each tensor that these were computed from is an edge of autograd's graph: a node, and one of its outputs."""
    edges: set[tuple[Any, int]] = set()
    nodes = [each.grad_fn for each in results if each.grad_fn]
    for node in nodes:  # The list grows as it is read.
        new = {edge for edge in node.next_functions if edge[0]} - edges
        edges |= new
        nodes += [before for before, _ in new if before]
    return edges
