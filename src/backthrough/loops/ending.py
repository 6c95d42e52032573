"""Leave Python's state as the steps of a run would have, given what the kernels computed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.loops.rows import rows_of
from backthrough.loops.symbolic.forms import Leaf, built
from backthrough.loops.symbolic.step import Step


def effects(step: Step) -> object:
    """Two paths through a step can be joined if these are equal, and then `finish` may take either."""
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


def finish(
    paths: Sequence[Step], last: Sequence[Tensor | None], outputs: Sequence[Tensor], place: str
) -> None:
    """`last` has each state, or None for one that the loop only handed on. `outputs` have time first."""
    step = paths[0]
    tape, steps, states, series = step.tape, step.run.steps, iter(last), iter(outputs)
    for slot in tape.changed_in_place:
        if (state := next(states)) is not None:
            tape.originals[slot].copy_(state)

    columns = [
        rows_of(next(series), place) if isinstance(leaf, Tensor) else step.numbers(leaf)
        for leaf in step.appended.leaves
    ]
    _append(step, columns)

    leaves: list[Any] = []
    for number, (old, new) in enumerate(zip(step.before.leaves, step.after.leaves, strict=True)):
        if number in step.joins:
            axis, pieces = step.joins[number]
            added = [next(series) for _ in pieces]
            leaves.append(_grown(old, added, axis) if added else old)
        elif isinstance(old, Tensor):
            leaves.append(old if (state := next(states)) is None else state)
        else:
            leaves.append(step.numbers(new)[steps - 1])
    containers: dict[int, Any] = {}
    for k, (holder, key) in enumerate(step.heap.carried):
        value = built(step.forms[k], leaves, containers)
        if not all(path.untouched[k] for path in paths):
            holder.put(key, value)

    for write in tape.writes:
        write.rows.write(write.buffer, write.rest, next(series))


def _append(step: Step, columns: list[Sequence[Any]]) -> None:
    new: list[list[Any]] = [[] for _ in step.items]
    if all(len(forms) == 1 and isinstance(forms[0], Leaf) for forms in step.items):
        new = [list(columns[forms[0].number]) for forms in step.items]  # type: ignore[union-attr]
    else:
        for k in range(step.run.steps):
            leaves, containers = [column[k] for column in columns], dict[int, Any]()
            for added, forms in zip(new, step.items, strict=True):
                added += [built(form, leaves, containers) for form in forms]
    for (items, sink), added in zip(step.sinks, new, strict=True):
        if sink.at_front:
            items[:0] = reversed(added)
        else:
            items += added


def _grown(start: Tensor, pieces: list[Tensor], axis: int) -> Tensor:
    added = torch.cat(pieces, axis + 1) if len(pieces) > 1 else pieces[0]
    return torch.cat([start, added.movedim(0, axis).flatten(axis, axis + 1)], axis)
