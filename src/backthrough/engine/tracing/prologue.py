"""PyTorch runs, before the loop, whatever a step computes without its state, and differentiates it.

That is all work on weights alone, such as `sigmoid(self.leak)`; all noise; and work on an input that the compiler
does not support, such as an embedding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.precision import without_autocast
from backthrough.engine.tracing.calls import NOISE, Call, Ref, replaced, tensors_in
from backthrough.engine.tracing.views import Batch


class Port(NamedTuple):
    """A port turns a tensor of the step into a row for each sequence, and back. A time axis in front is kept."""

    ref: Ref
    batch: Batch | None
    shape: tuple[int, ...]  # The tensor is broadcast to this shape along its batch axis.

    def rows(self, tensor: Tensor, sequences: int, dtype: torch.dtype) -> Tensor:
        lead, size = tensor.shape[: tensor.dim() - len(self.shape)], math.prod(self.shape)
        tensor = tensor.to(dtype)
        if self.batch is None:
            return tensor.reshape(*lead, 1, size).expand(*lead, sequences, size)
        if self.shape != self.ref.shape:
            tensor = tensor.expand(*lead, *self.shape)
        if (outer := self._outer(sequences)) > 1:
            tensor = tensor.reshape(*lead, outer, sequences, -1).transpose(-3, -2)
        return _reshaped(tensor, (*lead, sequences, size // sequences))

    def tensor(self, rows: Tensor) -> Tensor:
        *lead, sequences, _ = rows.shape
        if self.batch is None:
            rows = rows[..., 0, :]
        elif (outer := self._outer(sequences)) > 1:
            rows = rows.unflatten(-1, (outer, -1)).transpose(-3, -2)
        return _reshaped(rows, (*lead, *self.shape)).to(self.ref.dtype)

    def _outer(self, sequences: int) -> int:
        assert self.batch
        return math.prod(self.shape[: self.batch.axis + 1]) // (sequences * self.batch.inner)


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


@dataclass(frozen=True)
class Prologue:
    """A prologue makes a program's arguments. `inputs` are all of its inputs, and `constants` those that it adds."""

    tensors: list[Ref]
    xs: list[Ref]
    calls: list[Call]
    sequences: int
    inputs: list[Port]
    constants: list[Port]
    weights: list[Ref]
    states: list[Port]
    outputs: list[Port]
    dtype: torch.dtype  # It is the program's.

    @cached_property
    def makes_only_weights(self) -> bool:
        plain = [Port(ref, Batch(0), ref.shape) for ref in self.xs]
        return self.inputs == plain and not self.constants and all(call.name != NOISE for call in self.calls)

    @property
    def works_on_inputs(self) -> bool:
        return any(port.ref not in self.xs for port in self.inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the weights."""
        return self._weights(self._fixed(tensors))

    def arguments(
        self, tensors: Sequence[Tensor], xs: Sequence[Tensor], steps: int, reverse: bool, device: torch.device
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the inputs, the constants and the weights. Each of `xs` has time as its first axis."""
        known = self._fixed(tensors)
        series = dict(zip(self.xs, xs, strict=True)) | self._noise(steps, reverse, device)
        if later := [port.ref for port in self.inputs if port.ref not in series]:

            def one_step(*given: Tensor) -> list[Tensor]:
                values = known | dict(zip(series, given, strict=True))
                _run([c for c in self.calls if c.results[0].varies and c.name != NOISE], values)
                return [values[ref] for ref in later]

            try:
                made = torch.vmap(one_step)(*series.values())
            except RuntimeError:  # Some operators cannot be mapped. A true error is raised again below.
                frames = map(one_step, *(each.unbind() for each in series.values()))
                made = [torch.stack(each) for each in zip(*frames, strict=True)]
            series |= dict(zip(later, made, strict=True))
        inputs = [port.rows(series[port.ref], self.sequences, self.dtype) for port in self.inputs]
        return (
            inputs,
            [port.rows(known[port.ref], self.sequences, self.dtype) for port in self.constants],
            self._weights(known),
        )

    def reordered(self, positions: Sequence[int]) -> "Prologue":
        """Return the prologue for a list that holds each tensor at its given position."""
        placed = sorted(zip(positions, self.tensors, strict=True), key=lambda pair: pair[0])
        return replace(self, tensors=[ref for _, ref in placed])

    def _fixed(self, tensors: Sequence[Tensor]) -> dict[Ref, Tensor]:
        known = dict(zip(self.tensors, tensors, strict=True))
        _run([call for call in self.calls if not call.results[0].varies], known)
        return known

    def _weights(self, known: dict[Ref, Tensor]) -> list[Tensor]:
        return [known[ref] if ref.dtype is self.dtype else known[ref].to(self.dtype) for ref in self.weights]

    def _noise(self, steps: int, reverse: bool, device: torch.device) -> dict[Ref, Tensor]:
        """Draw step by step in the loop's order, so that a seed gives the numbers that the loop would get."""
        draws = [call for call in self.calls if call.name == NOISE]
        noise = {call.results[0]: _room_for(call, steps, device) for call in draws}
        for frames in list(zip(*(each.unbind() for each in noise.values()), strict=True))[
            :: -1 if reverse else 1
        ]:
            for call, frame in zip(draws, frames, strict=True):
                call.op(frame, *call.args, generator=call.kwargs["generator"])
        return noise


def _room_for(draw: Call, steps: int, device: torch.device) -> Tensor:
    """Make room for all steps of a draw. Each has the strides that the step's own tensor had, as they set the order."""
    (_, shape, dtype, _), strides = draw.results[0], draw.kwargs["strides"]
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty_strided((steps, *shape), (span, *strides), dtype=dtype, device=device)


def _run(calls: Sequence[Call], known: dict[Ref, Tensor]) -> None:
    for call in calls:
        args, kwargs = replaced((call.args, call.kwargs), Ref, known.__getitem__)
        with without_autocast():  # Its casts are among the calls.
            made = tensors_in(_result(call, args, kwargs))
        known.update(zip(call.results, map(torch.detach, made) if call.detached else made, strict=True))


def _result(call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
    if call.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])  # The strides may differ from those of the recording.
    if not call.in_place:
        return call.op(*args, **kwargs)
    if call.reads[0].varies < call.results[0].varies:  # One step's tensor has no room for all steps' values.
        return getattr(torch.ops.aten, call.name)(*args, **kwargs).to(args[0].dtype)
    return call.op(args[0].clone(), *args[1:], **kwargs)
