"""All the rows of an output require a gradient or none does, so Python takes the steps before that has settled."""

from collections.abc import Sequence

from backthrough.loops.symbolic.effects import memory_of
from backthrough.loops.symbolic.stops import NotYet
from backthrough.loops.symbolic.tape import Tape


def check_gradients(tape: Tape, starts: Sequence[int], ends: Sequence[int], kept: Sequence[int]) -> None:
    """A state may start without a gradient, as zeros do, if each output that ever needs one does so at once."""
    learned = {slot for slot, tensor in (tape.outside | tape.originals).items() if tensor.requires_grad}
    learned.update(each.slot for each in tape.inputs if each.requires_grad)
    if tape.written:  # A write may reach a tensor through any of its views.
        made = ((slot, each) for slot, each in enumerate(tape.values) if slot not in tape.originals)
        learned.update(slot for slot, each in made if each.requires_grad and memory_of(each) in tape.written)
    for entry in tape.entries:
        if not learned.isdisjoint(entry.reads):
            learned.update(slot for slot in entry.results if tape.values[slot].requires_grad)
    changes = {(start in learned, end in learned) for start, end in zip(starts, ends, strict=True)}
    late = any(tape.values[slot].requires_grad and slot not in learned for slot in kept)
    if (True, False) in changes or ((False, True) in changes and late):
        raise NotYet("has a state that needs a gradient at some steps only")
