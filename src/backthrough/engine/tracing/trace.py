"""Trace a step into its graph over rows, and the work that precedes the loop."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Program, Signature, Unsupported
from backthrough.engine.precision import autocast_type, without_kept_casts
from backthrough.engine.tracing.calls import Recording, Ref, Varies, replaced
from backthrough.engine.tracing.lower import lower
from backthrough.engine.tracing.operands import Batching
from backthrough.engine.tracing.prologue import Prologue
from backthrough.engine.tracing.record import StandIn, record
from backthrough.engine.tracing.replay import Script, follows
from backthrough.engine.tracing.samples import is_mapped, on_samples
from backthrough.engine.tracing.side_effects import no_side_effects
from backthrough.engine.tracing.views import AcrossBatch
from backthrough.errors import InputError

STAND_IN_BATCH = 3
_MOST_SCRIPTS = 256  # Each size of batch has its own.
_CPU = torch.device("cpu")
_PLAIN_TENSOR = (torch.empty(0, device=_CPU),)

Scripts = dict[Hashable, Script | None]


class Step(NamedTuple):
    """`function(*inputs, *constants, *states)` returns (*new states, *outputs). It calls `owner`, the user's code."""

    function: Callable[..., Sequence[Tensor]]
    owner: object
    signature: Signature
    dtype: torch.dtype = torch.float32  # It is that of every argument.

    def record(
        self, tensors: list[Tensor], batch: int, device: torch.device = _CPU, scripts: Scripts | None = None
    ) -> Recording:
        """Record the step on `batch` rows."""
        kinds = zip(self.signature, (Varies.WITH_TIME, Varies.WITH_STATE, Varies.WITH_STATE), strict=True)
        rows = [StandIn((batch, width), self.dtype, varies) for widths, varies in kinds for width in widths]
        return record_step(self.function, self.owner, rows, tensors, device, scripts)

    def lower(self, recording: Recording, any_size: bool = False) -> tuple[Program, Prologue]:
        inputs, constants, states = map(len, self.signature)
        return lower_batch(
            recording, (inputs, constants, states), recording.rows[0].shape[0], any_size, checks=not any_size
        )


def record_step(
    function: Callable[..., Sequence[Tensor]],
    owner: object,
    rows: Sequence[StandIn],
    tensors: list[Tensor],
    device: torch.device,
    scripts: Scripts | None = None,
    closed: bool = True,
) -> Recording:
    """Record one step, unless it follows its script. Raises `Unsupported` if the next step might be another."""
    if torch_private.transforms_are_active():
        with on_samples() as samples:
            own = list(map(samples.sample, tensors))
            recording = record_step(function, owner, rows, own, device, None, closed)
        tensors += map(samples.original, own[len(tensors) :])
        if recording.reads_values and any(map(is_mapped, tensors)):
            raise Unsupported(
                "passes values between Python and tensors, and under vmap they may differ from sample to sample"
            )
        return recording
    key = (*rows, device, closed, torch.is_grad_enabled(), autocast_type())
    if scripts is None or has_torch_function(_PLAIN_TENSOR):  # A mode of the caller's may change any call.
        scripts = {}
    with _failure_is_unsupported("on stand-in rows"):
        if script := scripts.get(key):
            with no_side_effects(owner):
                if follows(script, function, tensors, device):
                    return script.recording
        with no_side_effects(owner), without_kept_casts():
            recording, script = record(function, rows, tensors, device=device, closed=closed)
    if len(scripts) >= _MOST_SCRIPTS:
        scripts.clear()
    scripts[key] = script if script and not script.keeps_tensors() else None
    return recording


def lower_batch(
    recording: Recording,
    counts: tuple[int, int, int],
    sequences: int,
    any_size: bool = False,
    checks: bool = False,
) -> tuple[Program, Prologue]:
    """Lower a step whose arguments and results all have the batch as their first axis.

    With `checks`, the caller must hand the kernels' results to `Prologue.checked`.
    """
    with _failure_is_unsupported("in the compiler"):
        try:
            return lower(
                recording, counts, Batching(sequences, 0, strict=True, any_size=any_size, checks=checks)
            )
        except AcrossBatch:
            if sequences > 1:
                raise
        return lower(recording, counts, Batching(1, None, strict=True, checks=checks))


def lower_freely(recording: Recording, inputs: int, states: int) -> tuple[Program, Prologue]:
    """Lower a step that has not said where its batch is.

    That is the first or second axis of its largest state, if the step never mixes along it. Otherwise all of its
    tensors make one sequence.
    """
    largest = max((ref.shape for ref in recording.rows[inputs:]), key=math.prod)
    batchings = [Batching(sequences, axis, checks=True) for axis, sequences in enumerate(largest[:2])]
    # An epilogue can hide work along an axis that is no batch, so an axis that needs none comes first.
    with_epilogue = []
    with _failure_is_unsupported("in the compiler"):
        for batching in batchings:
            with suppress(AcrossBatch):
                program, prologue = lower(recording, (inputs, 0, states), batching)
                if not prologue.epilogue:
                    return program, prologue
                with_epilogue.append((program, prologue))
        if with_epilogue and len(largest) > 1:
            return with_epilogue[0]
        return lower(recording, (inputs, 0, states), Batching(1, None, checks=True))


def trace(
    step: Step, tensors: list[Tensor], first: Recording | None = None, device: torch.device = _CPU
) -> tuple[Program, Prologue]:
    """Trace a step for every size of batch. Raises `Unsupported` unless two sizes give the same."""
    program, prologue = step.lower(first or step.record(tensors, STAND_IN_BATCH, device), any_size=True)
    other_program, other_prologue = step.lower(
        step.record(tensors, STAND_IN_BATCH + 2, device), any_size=True
    )
    if program.text() != other_program.text() or _text(prologue) != _text(other_prologue):
        raise Unsupported("differs from call to call, or with the size of the batch")
    return program, prologue


def _text(prologue: Prologue) -> str:
    """Number the tensors anew, as one size of batch may need more copies than another and so shift the numbers."""
    refs = [*prologue.tensors, *(ref for call in prologue.calls for ref in call.results)]
    places = {ref: ref._replace(number=place) for place, ref in enumerate(refs)}
    return repr(replaced([[call[:4] for call in prologue.calls], prologue.weights], Ref, places.get))


@contextmanager
def _failure_is_unsupported(where: str) -> Iterator[None]:
    """Leave a step that fails here to the reference loop, which runs it or raises the error that it deserves."""
    try:
        with torch_private.outside_transforms():
            yield
    except (Unsupported, InputError):
        raise
    except Exception as error:
        raise Unsupported(f"fails {where} ({type(error).__name__}: {error})") from error
