"""Which entries of a state can carry an input to a later output.

A constant, a clock or a sum that nothing reads keeps its gradient for ever. Counted in, it would hide the
decay of all the rest.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from backthrough.flow.replay import Trajectory

# (marked entries, inputs, states) -> a slope that is zero at the entries which the marked ones do not touch
Spread = Callable[[Tensor, Tensor, Tensor], Tensor]


def written_entries(trajectory: Trajectory) -> Tensor:
    """(D,): whether the input moves each entry, at once or through others."""

    def moved(mask: Tensor, x: Tensor, state: Tensor, by_input: bool = True) -> Tensor:
        changes = _noise(x) * by_input, _noise(state) * mask
        slope: Tensor = torch.autograd.functional.jvp(trajectory.step, (x, state), changes)[1]
        return slope

    nothing = torch.zeros(trajectory.width, dtype=torch.bool)
    written = _closure(trajectory, nothing, moved)
    if written.all() or not written.any():  # A layer that ignores its input is measured whole.
        return ~nothing
    # An entry that follows nothing at all, such as a dead unit, holds no gradient and can stay.
    follows = moved(~nothing, *_sample(trajectory), by_input=False).ne(0).any(0)
    return written | ~follows


def read_entries(trajectory: Trajectory, read_by_loss: Tensor) -> Tensor:
    """(D,): whether each entry moves the output, or an entry that the loss reads."""

    def moving(mask: Tensor, x: Tensor, state: Tensor) -> Tensor:
        return torch.autograd.grad(trajectory.step(x, state), state, _noise(state) * mask)[0]

    output = torch.arange(trajectory.width) < trajectory.cell.state_sizes[0]
    return _closure(trajectory, output | read_by_loss, moving)


def memory_of(trajectory: Trajectory, counted: Tensor) -> str:
    """Name the state whose direct path is `carry`: the cell's choice, or else the last that counts."""
    names = [trajectory.cell.memory, *reversed(trajectory.cell.states)]
    return next(name for name in names if counted[trajectory.parts[name]].any())


def _noise(like: Tensor) -> Tensor:
    """Draw weights under which no slopes cancel."""
    return 1 + torch.rand(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(0))


def _closure(trajectory: Trajectory, mask: Tensor, spread: Spread) -> Tensor:
    """Add to `mask` all that it touches. A sample of steps finds nearly all, and a pass over the rest confirms."""
    sample = [_sample(trajectory)]
    while True:
        while not torch.equal(grown := _spread(sample, mask, spread), mask):
            mask = grown
        if torch.equal(grown := _spread(trajectory.chunks(), mask, spread), mask):
            return mask
        mask = grown


def _sample(trajectory: Trajectory) -> tuple[Tensor, Tensor]:
    x, states = trajectory.x.flatten(0, 1), trajectory.states[:-1].flatten(0, 1)
    rows = torch.linspace(0, len(x) - 1, min(len(x), trajectory.rows_at_once)).long()
    return x[rows], states[rows].requires_grad_()


def _spread(rows: Iterable[tuple[Tensor, Tensor]], mask: Tensor, spread: Spread) -> Tensor:
    for x, state in rows:
        if mask.all():
            break
        mask = mask | spread(mask, x, state).ne(0).any(0)
    return mask
