"""A forecaster prepares a window, runs one layer along it, and reads the last output. Each part becomes a program."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.ir.interpret import interpret
from backthrough.errors import InputError
from backthrough.files import write_outputs
from backthrough.streaming.c.forecast import Parts, forecast_files
from backthrough.streaming.live import stream
from backthrough.streaming.owning import owning_program

Named = Mapping[str, Tensor]


@dataclass
class WindowModel:
    """All named tensors are float64, and are those of one window."""

    before: Callable[[Named], Tensor]  # It gives the layer's input (steps, features).
    layer: Callable[[Tensor], object]
    after: Callable[[Named, Tensor], Named]  # It also takes the layer's last output.
    example: Named
    expected: Named  # The parts must make this of the example.
    allowed: Named
    notes: list[str] = field(default_factory=list)

    @torch.no_grad()
    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write "name.c" and its header, once the three programs have given what is expected."""
        shapes = {name: each.shape for name, each in self.example.items()}
        window = _flat(self.example)

        def named(row: Tensor) -> Named:
            parts = row[0, : window.shape[1]].split([math.prod(shape) for shape in shapes.values()])
            return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

        steps = self.before(self.example)
        live = stream(self.layer, steps.float(), time=0)
        both = torch.cat([window, live(steps)[-1:].double()], 1)
        try:
            before = owning_program(lambda row: [self.before(named(row)).reshape(1, -1)], window)
            after = owning_program(
                lambda row: [_flat(self.after(named(row), row[0, window.shape[1] :]))], both
            )
        except Unsupported as cause:
            raise InputError(f"Nothing was written, as the model {cause}.") from cause
        live.reset()
        _, (x,) = interpret(before[0], list(map(torch.from_numpy, before[1])), [window])
        both = torch.cat([window, live(x.view(steps.shape))[-1:].double()], 1)
        _, (found,) = interpret(after[0], list(map(torch.from_numpy, after[1])), [both])
        expected, allowed = _flat(self.expected), _flat(self.allowed)
        if not (((found - expected).abs() <= allowed) | expected.isnan()).all():
            raise InputError("Nothing was written, as the C file's forecast would differ from PyTorch's.")
        parts = Parts(before, (live._step.program, live._step.weights), after)
        files = forecast_files(
            out := Path(path).expanduser(), parts, self.example, self.expected, allowed, self.notes
        )
        write_outputs(files)
        return out


def _flat(named: Named) -> Tensor:
    return torch.cat([each.reshape(1, -1) for each in named.values()], 1)
