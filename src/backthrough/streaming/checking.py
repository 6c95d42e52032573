"""Compare a stream with its model, on the example and on noise."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.cpu.live import Floats
from backthrough.engine.tracing.integers import BOUNDS
from backthrough.streaming.compiling import Compiled
from backthrough.streaming.model import Model

TOLERANCE = 1e-4  # of the largest output
_STEPS = 128
# An output may also be off by 16 times what such a relative change of the input does.
_NUDGE, _MARGIN = 1e-6, 16
_TOO_SHORT = RuntimeError, ValueError, AssertionError  # A model may need an input as long as its delays.


class Sample(NamedTuple):
    """A sample is an input, what PyTorch made of it, and the error allowed. Each is (steps, streams, width)."""

    x: Floats
    y: Floats
    allowed: Floats

    def fault(self, run: Callable[[Floats], Floats]) -> str | None:
        """Say how `run` departs from PyTorch, if it does. Where the model's output is not finite, any will do."""
        with np.errstate(invalid="ignore"):
            errors = np.abs(run(self.x) - self.y)
        if not (wrong := np.isfinite(self.y) & ~(errors <= self.allowed)).any():
            return None
        error, step = errors[wrong][0], np.argwhere(wrong)[0, 0]
        if np.isnan(error):
            return f"with NaN at step {step}, as for a tie in topk or an integer of {BOUNDS[torch.float32]:,} or more"
        return f"by {error:.2g} at step {step}"


def samples(model: Model, output_number: int, compiled: Compiled, tolerance: float) -> list[Sample]:
    """Noise about the example's mean, positive noise and the whole example each give a sample."""
    generator, example = torch.Generator().manual_seed(0), model.example.movedim(model.time, 0)
    nudge = _NUDGE * model.dtype.is_floating_point

    def answer(x: Tensor) -> Tensor:
        y = model(x.movedim(0, model.time).contiguous())[output_number].float()
        if y.shape != (
            *compiled.output[: compiled.output_time],
            len(x),
            *compiled.output[compiled.output_time :],
        ):
            raise ValueError(f"The model gives the shape {tuple(y.shape)} for {len(x)} steps.")
        return y.movedim(compiled.output_time, 0).reshape(len(x), compiled.streams, -1)

    def sample(x: Tensor) -> Sample:
        y = answer(x)
        moved = answer(x * (1 + nudge * torch.randn(x.shape, generator=generator))) - y
        sizes, drift = (each.nan_to_num(0, 0, 0).abs() for each in (y, moved))
        allowed = tolerance * sizes.max().clamp(min=0.01) + _MARGIN * drift.amax(2, True).cummax(0).values
        return Sample(
            x.reshape(*y.shape[:2], -1).float().contiguous().numpy(), y.numpy(), allowed.expand_as(y).numpy()
        )

    def noises(steps: int) -> list[Sample]:
        own = example[torch.arange(steps) % len(example)]
        if not model.dtype.is_floating_point:  # Other whole numbers might index past a table.
            drawn = own.flatten()[torch.randint(own.numel(), own.shape, generator=generator)]
            return [sample(drawn)]
        finite = own.nan_to_num(0, 0, 0)
        noise = finite.mean(0) + (float(finite.std()) or 1) * torch.randn(own.shape, generator=generator)
        return [sample(x) for x in (noise, torch.rand(own.shape, generator=generator))]

    try:
        found = noises(_STEPS)
    except _TOO_SHORT:
        found = noises(len(example))
    with suppress(*_TOO_SHORT):
        found.append(sample(example.clone()))
    return found
