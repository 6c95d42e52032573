"""PyTorch runs, before the loop, whatever a step computes without its state, and differentiates it.

That is all work on weights alone, such as `sigmoid(self.leak)`; all noise; and work on an input that the compiler
does not support, such as an embedding.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.tracing.calls import FILL, NOISE, Call, Ref
from backthrough.engine.tracing.checks import FailedCheck, raise_failures
from backthrough.engine.tracing.epilogue import Epilogue
from backthrough.engine.tracing.ports import Port
from backthrough.engine.tracing.running import run, run_for_all_steps
from backthrough.engine.tracing.views import Batch

_LITERALS = (FILL, "arange", "eye", "tensor")  # These calls make the same values every time.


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
    reasons: list[str]  # If there are any, the program's last output counts the checks that fail for each.
    epilogue: Epilogue | None

    @cached_property
    def makes_only_weights(self) -> bool:
        plain = [Port(ref, Batch(0), ref.shape) for ref in self.xs]
        return self.inputs == plain and not self.constants and all(call.name != NOISE for call in self.calls)

    @cached_property
    def can_be_transformed(self) -> bool:
        return not self.reasons and all(call.name != NOISE for call in self.calls)

    @cached_property
    def works_on_inputs(self) -> bool:
        return any(port.ref not in self.xs for port in self.inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the weights."""
        if self._places is not None:
            return [tensors[place] for place in self._places]
        known = dict(zip(self.tensors, tensors, strict=True))
        run([call for call in self.calls if not call.results[0].varies], known)
        return self._weights(known)

    def arguments(
        self, tensors: Sequence[Tensor], xs: Sequence[Tensor], steps: int, reverse: bool, device: torch.device
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Return the inputs, the constants and the weights. Each of `xs` has time as its first axis."""
        literals, calls = self._folded
        known = literals | dict(zip(self.tensors, tensors, strict=True))
        run(calls, known)
        series = dict(zip(self.xs, xs, strict=True)) | self._noise(steps, reverse, device)
        if later := [port.ref for port in self.inputs if port.ref not in series]:
            calls = [call for call in self.calls if call.results[0].varies and call.name != NOISE]
            series |= run_for_all_steps(calls, known, series, later)
        inputs = [port.rows(series[port.ref], self.sequences, self.dtype) for port in self.inputs]
        return (
            inputs,
            [port.rows(known[port.ref], self.sequences, self.dtype) for port in self.constants],
            self._weights(known),
        )

    def checked(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take the checks out of the kernels' (*outputs, *last states), or raise `FailedCheck`."""
        if not self.reasons:
            return results
        count = len(self.outputs)
        raise_failures(results[count], self.reasons)
        return [*results[:count], *results[count + 1 :]]

    def finished(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Turn the kernels' results into the step's (*outputs, *last states), or raise `FailedCheck`."""
        ports, count = self.outputs + self.states, len(self.outputs)
        found = [port.tensor(rows) for port, rows in zip(ports, self.checked(results), strict=True)]
        if self.epilogue:
            series = {port.ref: each for port, each in zip(self.outputs, found, strict=False)}
            found[:count] = self.epilogue(dict(zip(self.tensors, tensors, strict=True)), series)
        return found

    @contextmanager
    def undoing_noise(self, device: torch.device) -> Iterator[None]:
        """Put the generators back if a check fails, so that the plain loop draws what it would have."""
        used = {call.kwargs["generator"] for call in self.calls if self.reasons and call.name == NOISE}
        states = [(each, each.get_state()) for each in (own or _default_generator(device) for own in used)]
        try:
            yield
        except FailedCheck:
            for generator, state in states:
                generator.set_state(state)
            raise

    def reordered(self, positions: Sequence[int]) -> "Prologue":
        """Return the prologue for a list that holds each tensor at its given position."""
        placed = sorted(zip(positions, self.tensors, strict=True), key=lambda pair: pair[0])
        return replace(self, tensors=[ref for _, ref in placed])

    @cached_property
    def _places(self) -> list[int] | None:
        """Find each weight among the tensors, if all are there as the kernels take them."""
        plain = all(ref in self.tensors and ref.dtype is self.dtype for ref in self.weights)
        return list(map(self.tensors.index, self.weights)) if plain else None

    @cached_property
    def _folded(self) -> tuple[dict[Ref, Tensor], list[Call]]:
        """Make once what reads no tensor of the step, such as a formula's masks. List the work on weights too."""
        literals, rest = dict[Ref, Tensor](), []
        with torch_private.unobserved(), torch.inference_mode(False):
            for call in (call for call in self.calls if not call.results[0].varies):
                if all(ref in literals for ref in call.reads) if call.reads else call.name in _LITERALS:
                    run([call], literals)
                else:
                    rest.append(call)
        return literals, rest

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


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _room_for(draw: Call, steps: int, device: torch.device) -> Tensor:
    """Make room for all steps of a draw. Each has the strides that the step's own tensor had, as they set the order."""
    (_, shape, dtype, _), strides = draw.results[0], draw.kwargs["strides"]
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty_strided((steps, *shape), (span, *strides), dtype=dtype, device=device)
