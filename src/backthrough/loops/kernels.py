"""Run a symbolic step along its run, on the kernels or for gradient flow."""

import re
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.places import Place
from backthrough.engine.plans import History
from backthrough.engine.tracing.calls import Recording
from backthrough.engine.tracing.checks import FailedCheck
from backthrough.engine.trial.sequences import Arguments
from backthrough.engine.watching import FlatScan, Watcher
from backthrough.loops.pure import PureStep, inputs_of, states_of
from backthrough.loops.symbolic.step import Step
from backthrough.loops.symbolic.stops import ForTheseSizes, ForThisData, Refusal
from backthrough.loops.symbolic.tape import Tape
from backthrough.nn.scanning import record_scan, run_scan

_MOST_RECORDINGS = 256
_LARGEST_COPY = 1 << 14
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_SEE = "docs/scan.md lists what compiles."


class Compiler:
    """A compiler serves one loop. Equal tapes on tensors of equal forms have one recording, which is made once."""

    def __init__(self) -> None:
        self.history = History()
        self.recordings: dict[Hashable, Recording] = {}

    def run(self, steps: list[Step], copy_inputs: bool) -> tuple[list[Tensor], list[Tensor], str]:
        """Return the last states, the outputs with time first, and a sentence on the kernels."""
        pure = PureStep(steps)
        if torch.is_grad_enabled():
            pure.weights = list(map(_safe_from_writes, pure.weights))
        given = Arguments(
            [x for step in steps for x in inputs_of(step)], (), states_of(steps[0]), pure.weights
        )
        if copy_inputs and torch.is_grad_enabled():  # The backward pass reads them.
            given = given._replace(xs=[x.clone() for x in given.xs])
        if not all(tensor.numel() for tensor in (*given.xs, *given.states, *given.tensors)):
            raise ForTheseSizes("works on a tensor with no elements")
        try:
            recording = self._recording(pure, given, steps)
            results, plan = run_scan(pure, recording, self.history, given, steps[0].run.steps)
        except FailedCheck as cause:
            raise ForThisData(str(cause)) from None
        except Unsupported as cause:
            raise Refusal(str(cause), _SEE, _line_of(str(cause), steps)) from None
        count = len(given.states)
        return results[-count:], results[:-count], plan.describe()

    def _recording(self, pure: PureStep, given: Arguments, steps: list[Step]) -> Recording:
        key = (
            pure.key(),
            *[tuple(call.log) for step in steps for call in step.calls.customs],
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            *[(x.shape[1:], x.dtype, x.device) for x in given.xs],
            *[
                (t.shape, t.stride(), t.dtype, t.device, t.requires_grad)
                for t in (*given.states, *given.tensors)
            ],
        )
        settled = not any(_depends_on_values(step.tape) for step in steps)
        if settled and (recording := self.recordings.get(key)):
            return recording
        customs = [call.kind.apply for step in steps for call in step.calls.customs]
        recording = record_scan(pure, customs, given, pure.weights)
        if settled:
            if len(self.recordings) >= _MOST_RECORDINGS:
                self.recordings.clear()
            self.recordings[key] = recording
        return recording


def _safe_from_writes(weight: Tensor) -> Tensor:
    """The backward pass reads every weight, where Python's may not. A threshold is often updated in between."""
    is_small_constant = not weight.requires_grad and weight.numel() <= _LARGEST_COPY
    return weight.clone() if is_small_constant and type(weight) is Tensor else weight


def _depends_on_values(tape: Tape) -> bool:
    """A function may also read whole numbers straight from memory, as `tensor_split` does. Indexing does not."""
    whole = {slot for slot, tensor in tape.outside.items() if tensor.dtype in _WHOLE_NUMBERS}
    readers = (entry for entry in tape.entries if not whole.isdisjoint(entry.reads))
    return tape.reads_values or any(
        not each.varies or each.function.__name__ != "__getitem__" for each in readers
    )


def follow(watcher: Watcher, steps: list[Step], name: str) -> tuple[list[Tensor], list[Tensor]]:
    pure, (first,) = PureStep(steps), steps
    count = len(first.starts)

    def step(xs: Sequence[Tensor], states: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = pure(*xs, *states)
        return results[:count], results[count:]

    scan = FlatScan(
        step, states_of(first), first.state_names(), inputs_of(first), first.run.steps, False, None, name
    )
    if (found := watcher(scan._replace(in_turn=all(each.in_turn for each in first.tape.inputs)))) is None:
        raise Refusal("carries nothing that a gradient could pass along")
    return found


def _line_of(cause: str, steps: list[Step]) -> Place | None:
    """Find the first call that uses an operator which the compiler names."""
    words = set(re.findall(r"(?:calls|with|in|through) (\w+)", cause))
    origins = (
        place
        for step in steps
        for entry, (place, operators) in zip(step.tape.entries, step.tape.origins, strict=True)
        if entry.varies and not words.isdisjoint(operators)
    )
    return next(origins, None)
