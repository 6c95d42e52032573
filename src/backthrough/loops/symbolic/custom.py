"""A custom `autograd.Function` is one entry of the tape, so that its backward half is kept."""

from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.tracing.calls import replaced, tensors_in
from backthrough.loops.symbolic.effects import Effects, effects_of, memory_of
from backthrough.loops.symbolic.entries import called, encoded
from backthrough.loops.symbolic.stops import Refusal
from backthrough.loops.symbolic.tape import Tape

_UNKNOWN = Effects(True, (), frozenset(), False)  # It may draw random numbers.


class CustomCall:
    """This lasts from the call of `apply` to its return."""

    def __init__(self, tape: Tape, frame: FrameType) -> None:
        self.frame: FrameType | None = frame
        self.tape, given = tape, frame.f_locals
        self.kind, self.args, self.kwargs = given["cls"], given["args"], given["kwargs"]
        self.own: list[Tensor] = []
        self.log: list[Hashable] = []  # It has the calls that each half makes.
        self.result: Any = None
        replaced((self.args, self.kwargs), Tensor, self.own.append)

    def within(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The forward half may read its arguments, and change only what it has made."""
        reads: list[int] = []
        arguments, options = encoded(args, self._number, reads), encoded(kwargs.items(), self._number, reads)
        effects = effects_of(func, arguments, options, reads, self.own)
        if effects.listed:
            raise self._refusal("copies tensors out of a list")
        if writes := effects.writes:
            given = [*self.tape.values]
            replaced((self.args, self.kwargs), Tensor, given.append)
            if not {memory_of(self.own[reads[k]]) for k in writes}.isdisjoint(map(memory_of, given)):
                raise self._refusal("changes a tensor in place")
        result = called(func, arguments, options, self.own)
        self.own += (made := tensors_in(result))
        self.log.append((func, arguments, options, torch.is_grad_enabled()))
        self.tape.reads_values |= effects.reads_values or not made
        return result

    def returned(self, result: Any) -> None:
        tape, reads, made = self.tape, list[int](), tensors_in(result)
        arguments = encoded(self.args, tape.result, reads)
        options = encoded(self.kwargs.items(), tape.result, reads)
        if not made or (made[0] is not result and len(made) < len(result)):
            raise self._refusal("does not return tensors")
        if any(id(each) in tape.numbers for each in made) or not tape.changed_in_place.keys().isdisjoint(
            reads
        ):
            raise self._refusal("is given a tensor that is changed in place")
        tape.note(self.kind.apply, arguments, options, reads, made, _UNKNOWN)
        self.log.append(tuple(map(self._number_if_known, made)))
        self.result, self.frame = result, None

    def backward(self) -> Callable[[Any], None]:
        """Make the call that logs the backward half. If both halves do as before, their recording stands."""
        node, ones = self.result.grad_fn, torch.ones_like(self.result)
        self.own.append(ones)

        def run(_: Any) -> None:
            returned = node.apply(ones)
            gradients = returned if isinstance(returned, tuple) else (returned,)
            self.log.append((node.needs_input_grad, *map(self._number_if_known, gradients)))

        return run

    def _number_if_known(self, tensor: Any) -> int | None:
        return next((number for number, own in enumerate(self.own) if own is tensor), None)

    def _number(self, tensor: Tensor) -> int:
        if (number := self._number_if_known(tensor)) is None:
            raise self._refusal("reads a tensor that is not among its arguments")
        return number

    def _refusal(self, what: str) -> Refusal:
        return Refusal(f"calls {self.kind.__name__}, which {what}")
