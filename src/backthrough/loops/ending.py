"""Leave Python's state as the steps of a run would have, given what the kernels computed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.loops.objects import Numbering, Scene
from backthrough.loops.symbolic.forms import Leaf, built, numbered
from backthrough.loops.symbolic.step import Step


def effects(step: Step) -> object:
    """Two paths through a step can be joined if these are equal, and then they have one ending."""
    tape = step.tape
    numbers = [leaf for leaf in (*step.after.leaves, *step.appended.leaves) if not isinstance(leaf, Tensor)]
    return (
        (
            step.names,
            step.forms,
            step.items,
            [sink.at_front for _, sink in step.sinks],
            [list(step.numbers(leaf)) for leaf in numbers],
        ),
        [(tape.originals[slot].data_ptr(), tape.originals[slot].shape) for slot in step.starts],
        [(id(write.buffer), write.rows, write.rest) for write in tape.writes],
        [(axis, [tape.values[slot].shape for slot in pieces]) for axis, pieces in step.joins.values()],
    )


class Ending:
    """The states that are `seen` go straight to the user. Each comes with the output whose last row it is, if any."""

    def __init__(self, paths: Sequence[Step], number: Numbering, seen: dict[int, int | None]) -> None:
        step, tape, self.seen = paths[0], paths[0].tape, seen
        self.handed_on = {k for k in range(len(step.starts)) if all(path.hands_on(k) for path in paths)}
        self.in_place = [number(tape.originals[slot]) for slot in tape.changed_in_place]
        self.columns = [
            None if isinstance(leaf, Tensor) else step.numbers(leaf) for leaf in step.appended.leaves
        ]
        self.items = [[numbered(form, number) for form in forms] for forms in step.items]
        self.at_front = [sink.at_front for _, sink in step.sinks]
        # A tensor is given by its number among the objects, and a counter by its value after each step.
        self.leaves = [
            number(old) if isinstance(old, Tensor) else step.numbers(new)
            for old, new in zip(step.before.leaves, step.after.leaves, strict=True)
        ]
        self.joins = step.joins
        self.forms = [
            (numbered(step.forms[k], number), not all(path.untouched[k] for path in paths))
            for k in range(len(step.heap.carried))
        ]
        self.writes = [(number(write.buffer), write.rows, write.rest) for write in tape.writes]

    def apply(
        self,
        scene: Scene,
        steps: int,
        last: Sequence[Tensor],
        outputs: Sequence[Tensor],
        split: Callable[[int, Tensor, int], Iterable[Tensor]],
    ) -> None:
        """`last` has each state, and `outputs` have time first. `split` makes so many rows of a numbered output."""
        objects, kept = scene.objects, self.columns.count(None)
        # A list whose last item is a state needs no last row.
        rows = [
            list(split(k, each, steps - (k in self.seen.values()))) for k, each in enumerate(outputs[:kept])
        ]
        final = [None if k in self.handed_on else state for k, state in enumerate(last)]
        for k, column in self.seen.items():
            # The kernels' result may be a view, which unlike Python's could not be detached in place.
            final[k] = own = last[k].clone(memory_format=torch.contiguous_format)
            if column is not None:
                rows[column].append(own)
        states, series, tensors = iter(final), iter(outputs[kept:]), iter(rows)
        for number in self.in_place:
            objects[number].copy_(next(states))
        self._append(scene, steps, [next(tensors) if each is None else each[:steps] for each in self.columns])

        leaves: list[Any] = []
        for k, leaf in enumerate(self.leaves):
            if not isinstance(leaf, int):
                leaves.append(leaf[steps - 1])
            elif k in self.joins:
                axis, pieces = self.joins[k]
                leaves.append(_grown(objects[leaf], [next(series) for _ in pieces], axis))
            else:
                leaves.append(objects[leaf] if (state := next(states)) is None else state)
        containers: dict[int, Any] = {}
        for (holder, key), (form, is_set) in zip(scene.places, self.forms, strict=True):
            value = built(form, leaves, containers, objects)
            if is_set:
                holder.put(key, value)

        for number, places, rest in self.writes:
            places.write(objects[number], rest, next(series))

    def _append(self, scene: Scene, steps: int, columns: list[Sequence[Any]]) -> None:
        new: list[Any] = [[] for _ in self.items]
        if all(len(forms) == 1 and isinstance(forms[0], Leaf) for forms in self.items):
            new = [columns[forms[0].number] for forms in self.items]  # type: ignore[union-attr]
        else:
            for k in range(steps):
                leaves, containers = [column[k] for column in columns], dict[int, Any]()
                for added, forms in zip(new, self.items, strict=True):
                    added += [built(form, leaves, containers, scene.objects) for form in forms]
        for items, at_front, added in zip(scene.lists, self.at_front, new, strict=True):
            if at_front:
                items[:0] = reversed(added)
            else:
                items += added


def _grown(start: Tensor, pieces: list[Tensor], axis: int) -> Tensor:
    if not pieces:
        return start
    added = torch.cat(pieces, axis + 1) if len(pieces) > 1 else pieces[0]
    return torch.cat([start, added.movedim(0, axis).flatten(axis, axis + 1)], axis)
