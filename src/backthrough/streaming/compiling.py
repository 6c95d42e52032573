"""Compile a model's step into a program for one stream, which owns its weights."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from backthrough.engine.cpu.live import Floats
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.streaming.model import Model, Refusal
from backthrough.streaming.outline import Outline
from backthrough.streaming.owning import owning_program
from backthrough.streaming.stepping import Inners, take_step
from backthrough.streaming.tracks import Memory


@dataclass(frozen=True)
class Compiled:
    """The program has one input, one output, and states that start as zeros."""

    program: Program
    weights: list[Floats]
    frame: tuple[int, ...]
    output: tuple[int, ...]
    batched: bool  # The first axis of both counts independent streams, and the program is that of one.
    time: int  # the axis of time in the model's input
    output_time: int

    def shapes(self, streams: int) -> list[tuple[int, ...]]:
        """Give the shapes of a frame and of its output. Without a batch, several streams get an axis in front."""
        shapes = [self.frame, self.output]
        return (
            [(streams, *shape[self.batched :]) for shape in shapes] if self.batched or streams > 1 else shapes
        )

    def times(self, streams: int) -> list[int]:
        """Give the axes of time in a block of frames and in its output."""
        return [axis + (streams > 1 and not self.batched) for axis in (self.time, self.output_time)]

    def with_batch(self) -> "Compiled":
        """Give a frame and its output an axis of streams, if they have none."""
        if self.batched:
            return self
        frame, output, (time, output_time) = (1, *self.frame), (1, *self.output), self.times(2)
        return Compiled(self.program, self.weights, frame, output, True, time, output_time)

    @property
    def streams(self) -> int:
        return self.frame[0] if self.batched else 1


@torch.no_grad()
def compiled(model: Model, outline: Outline) -> Compiled:
    frame, inners = model.example.select(model.time, 0), Inners()
    try:
        output = take_step(outline, frame, Memory(1), inners)
    except (RuntimeError, IndexError) as error:
        raise Refusal(f"fails on the example's first frame ({error})") from error
    if output.dtype not in (torch.float32, torch.bool):
        raise Refusal(f"returns {output.dtype}", "A stream computes in float32.")
    shapes, times = (tuple(frame.shape), tuple(output.shape)), (model.time, outline.axes[outline.output].axis)
    if frame.dim() and output.shape[:1] == frame.shape[:1] and len(frame) > 1:
        with suppress(Unsupported):
            return Compiled(*_program(outline, frame, len(frame), inners), *shapes, True, *times)
    single = frame.shape[:1] == output.shape[:1] == (1,)
    return Compiled(*_program(outline, frame, 1, inners), *shapes, single, *times)


def _program(outline: Outline, frame: Tensor, streams: int, inners: Inners) -> tuple[Program, list[Floats]]:
    take_step(outline, frame, met := Memory(streams), inners)

    def step(x: Tensor, *states: Tensor) -> list[Tensor]:
        memory = Memory(streams, rows := dict[Hashable, Tensor](zip(met.old, states, strict=True)))
        y = take_step(outline, x.view(frame.shape), memory, inners)
        return [*(rows | memory.new).values(), y.reshape(streams, -1).float()]

    return owning_program(step, frame.reshape(streams, -1), list(met.old.values()))
