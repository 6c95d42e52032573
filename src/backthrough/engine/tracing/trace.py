"""Trace a step into its graph over rows, and the work on weights that precedes the loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Program, Signature, Unsupported
from backthrough.engine.tracing.lower import lower
from backthrough.engine.tracing.record import Call, Recording, Ref, record, replaced, tensors_in, without_dead
from backthrough.engine.tracing.side_effects import no_side_effects
from backthrough.errors import InputError

STAND_IN_BATCH = 3


class Step(NamedTuple):
    """`function(*inputs, *constants, *states)` returns (*new states, *outputs). It calls `owner`, the user's code."""

    function: Callable[..., Sequence[Tensor]]
    owner: object
    signature: Signature


@dataclass(frozen=True)
class Prologue:
    """A prologue is what a step computes from its weights alone, such as `sigmoid(self.leak)`.

    PyTorch runs it once a sequence and differentiates it, so any operation may appear here.
    """

    tensors: list[Ref]
    calls: list[Call]
    weights: list[Ref]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        known = {ref.number: tensor for ref, tensor in zip(self.tensors, tensors, strict=True)}
        for op, args, kwargs, _, results, in_place in self.calls:
            args, kwargs = replaced((args, kwargs), Ref, lambda ref: known[ref.number])
            made = tensors_in(op(args[0].clone(), *args[1:], **kwargs) if in_place else op(*args, **kwargs))
            known.update({ref.number: tensor for ref, tensor in zip(results, made, strict=True)})
        return [
            known[w.number] if w.dtype is torch.float32 else known[w.number].float() for w in self.weights
        ]

    def reordered(self, positions: Sequence[int]) -> "Prologue":
        """Return the prologue for a list that holds each tensor at its given position."""
        placed = sorted(zip(positions, self.tensors, strict=True), key=lambda pair: pair[0])
        return Prologue([ref for _, ref in placed], self.calls, self.weights)


def record_step(step: Step, tensors: Sequence[Tensor], batch: int) -> Recording:
    """Record one step on `batch` rows. Raises `Unsupported` if the next step might be another."""
    with _failure_is_unsupported(f"on {batch} stand-in rows"), no_side_effects(step.owner):
        return record(
            step.function, [(batch, width) for widths in step.signature for width in widths], tensors
        )


def trace(step: Step, tensors: Sequence[Tensor], first: Recording | None = None) -> tuple[Program, Prologue]:
    """Lower a recording of the step. Raises `Unsupported` unless another size of batch gives the same."""

    def lowered(recording: Recording) -> tuple[Program, Prologue]:
        with _failure_is_unsupported("in the compiler"):
            program, weights = lower(recording, step.signature)
        return program, Prologue(recording.tensors, without_dead(recording.calls, weights), weights)

    first = first or record_step(step, tensors, STAND_IN_BATCH)
    program, prologue = lowered(first)
    batch = STAND_IN_BATCH + 2 * (first.rows[0].shape[0] == STAND_IN_BATCH)
    other_program, other_prologue = lowered(record_step(step, tensors, batch))
    if program.text() != other_program.text() or _text(prologue) != _text(other_prologue):
        raise Unsupported("differs from call to call, or with the size of the batch")
    return program, prologue


def _text(prologue: Prologue) -> str:
    """Number the tensors anew, as a batch of one may need fewer copies than others and so shift the numbers."""
    refs = [*prologue.tensors, *(ref for call in prologue.calls for ref in call.results)]
    places = {ref: ref._replace(number=place) for place, ref in enumerate(refs)}
    return repr(replaced([[call[:3] for call in prologue.calls], prologue.weights], Ref, places.get))


@contextmanager
def _failure_is_unsupported(where: str) -> Iterator[None]:
    """Leave a step that fails here to the reference loop, which runs it or raises the error that it deserves."""
    try:
        yield
    except (Unsupported, InputError):
        raise
    except Exception as error:
        raise Unsupported(f"fails {where} ({type(error).__name__}: {error})") from error
