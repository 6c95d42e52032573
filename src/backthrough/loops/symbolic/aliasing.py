"""What a loop writes into the tensors around it must reach its steps by no way that the tape does not show."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.stops import NotYet, Refusal
from backthrough.loops.symbolic.tape import Tape

_IN_A_VARIABLE = "Keep what the next step needs in a variable."


def carry_rows_read_back(tape: Tape) -> dict[int, int]:
    """Make a state of each input that is the row which the step before wrote, as in `y[t] = f(y[t - 1])`.

    Return the slot of each such state after the step, by its slot before.
    """
    carried: dict[int, int] = {}
    read = tape.asked.union(*(entry.reads for entry in tape.entries)) if tape.writes else set()
    for write in tape.writes:
        base, places = tape.numbers.get(id(write.buffer)), write.rows.places
        readers = [each for each in tape.inputs if base is not None and each.base == base]
        alone = sum(other.buffer is write.buffer for other in tape.writes) == 1
        if len(readers) != 1 or base in read or base not in tape.outside or write.rest or not alone:
            continue
        rows, steps = readers[0].rows, tape.run.steps
        assert rows
        if rows._replace(places=places) == write.rows and [*rows.places[1:steps]] == [*places[: steps - 1]]:
            carried[readers[0].slot], tape.originals[readers[0].slot] = write.slot, rows.first(write.buffer)
            tape.read_back[readers[0].slot] = write.buffer, rows
            tape.inputs = [each for each in tape.inputs if each is not readers[0]]
            tape.read_whole = [tensor for tensor in tape.read_whole if tensor is not write.buffer]
            del tape.outside[base]
    return carried


def check_writes(tape: Tape, rebound: Iterable[int], arrays: Sequence[np.ndarray[Any, Any]]) -> None:
    """`rebound` has the slots of the states that live in variables, and `arrays` are all that the step can reach."""
    if tape.written and not tape.written.isdisjoint(map(memory_of, tape.read_whole)):
        raise Refusal("changes a tensor in place that it also indexes by the step's number")
    buffers = {id(write.buffer): write.buffer for write in tape.writes}
    if not (targets := [*buffers.values(), *(tape.originals[slot] for slot in tape.changed_in_place)]):
        return
    written = set(map(memory_of, targets))
    shared = len(written) < len(targets) or any(_holds(each, array) for each in targets for array in arrays)
    if shared or not written.isdisjoint(_borrowed(tape)):
        raise Refusal("reads back a tensor that it writes into", _IN_A_VARIABLE)
    if not written.isdisjoint(memory_of(tape.originals[slot]) for slot in rebound):
        raise NotYet("carries a view of a tensor that it writes into", "Carry a clone.")
    if any(0 in each.stride() or (each.requires_grad and each.is_leaf and tape.training) for each in targets):
        raise Refusal("writes into a weight, or into a tensor that repeats its memory")
    if len({(id(write.buffer), write.rows) for write in tape.writes}) > len(buffers):
        raise Refusal("writes into one buffer at two different steps")


def check_results(tape: Tape, states: Sequence[int], kept: Sequence[int]) -> None:
    """The kernels give copies, so no result may be a view of something that is changed later."""
    in_place = {memory_of(tape.values[slot]) for slot in tape.changed_in_place}
    if in_place and any(memory_of(tape.values[slot]) in in_place for slot in (*states, *kept)):
        raise Refusal("keeps a view of a state that it changes in place", "Keep a clone.")
    if kept:
        outside = {*_borrowed(tape), *(memory_of(write.buffer) for write in tape.writes)}
        if any(memory_of(tape.values[slot]) in outside for slot in kept):
            raise Refusal(
                "appends a view of a tensor from outside", "Append a clone, or index it after the loop."
            )
        made, handed_on = (_in_memory_of(tape, kept, slots) for slots in (states, tape.originals))
        if (made and handed_on) or _overlap([tape.values[slot] for slot in kept]):
            raise _appended_twice()
    # PyTorch fills a tensor with noise in the order of its memory, which the kernels do not follow.
    if tape.noisy and any(_is_permuted(tape.values[slot]) for slot in (*states, *tape.noisy)):
        raise Refusal("draws noise for a tensor whose axes are permuted", "Make it contiguous.")


def check_paths(paths: Sequence[tuple[Tape, Sequence[int], Sequence[int]]]) -> None:
    """Each has its states and what it keeps. A state that one path appends, another may append again or hand on."""
    if any(_in_memory_of(tape, kept, states) for tape, states, kept in paths) and any(
        _in_memory_of(tape, (*states, *kept), tape.originals) for tape, states, kept in paths
    ):
        raise _appended_twice()


def _appended_twice() -> Refusal:
    return Refusal("appends one tensor twice, or with a view of it", "Append it once, or a clone.")


def appends_its_start(tape: Tape, kept: Sequence[int]) -> bool:
    return _in_memory_of(tape, kept, tape.originals)


def _in_memory_of(tape: Tape, slots: Iterable[int], others: Iterable[int]) -> bool:
    memory = {memory_of(tape.values[slot]) for slot in others}
    return any(memory_of(tape.values[slot]) in memory for slot in slots)


def _overlap(tensors: list[Tensor]) -> bool:
    """Parts of one tensor, such as its gates, may well lie apart."""
    for memory in {each for each, count in Counter(map(memory_of, tensors)).items() if count > 1}:
        views = [tensor for tensor in tensors if memory_of(tensor) == memory]
        taken = torch.zeros(views[0].untyped_storage().nbytes(), dtype=torch.bool)
        for view in views:
            if (own := taken.as_strided(view.shape, view.stride(), view.storage_offset())).any():
                return True
            own.fill_(True)
    return False


def _borrowed(tape: Tape) -> Iterable[int]:
    return map(memory_of, (*tape.outside.values(), *tape.read_whole))


def _is_permuted(tensor: Tensor) -> bool:
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride and size > 1
    ]
    return strides != sorted(strides, reverse=True)


def _holds(tensor: Tensor, array: np.ndarray[Any, Any]) -> bool:
    storage, (start, end) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return start < storage.data_ptr() + storage.nbytes() and storage.data_ptr() < end
