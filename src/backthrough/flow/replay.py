"""Step through a captured call again in float64, and check that it is the same computation."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.autograd.functional import jvp, vjp

from backthrough.cells import Cell, observe
from backthrough.errors import InputError
from backthrough.flow.calls import Call, describe, precise
from backthrough.flow.slopes import PreciseSlopes

ROWS = 1024  # steps × sequences that are differentiated at once
ENTRIES = 2**18  # and the most entries of state among them, for cells that keep a matrix


@dataclass(frozen=True)
class Trajectory:
    """One cell's way through a batch. Time runs as the cell met it, so a reverse pass starts at the end."""

    name: str  # of the layer in the model
    cell: Cell
    x: Tensor  # (T, B, I)
    states: Tensor  # (T + 1, B, D), all states side by side; they stand still past a sequence's end
    lengths: Tensor
    reverse: bool
    resets: Tensor | None = None  # (T, B): whether the state is cleared before each step
    held: bool = False  # whether marked gates and candidates count as constants

    @property
    def live(self) -> Tensor:
        """(T, B): whether each step belongs to its sequence."""
        return live_steps(len(self.x), self.lengths)

    @property
    def width(self) -> int:
        """D, that of all states together."""
        return self.states.shape[-1]

    @property
    def rows_at_once(self) -> int:
        """How many steps × sequences are worked on together."""
        return max(1, min(ROWS, ENTRIES // self.width))

    @property
    def parts(self) -> dict[str, slice]:
        """Where each named state lies along D."""
        sizes = self.cell.state_sizes
        spans = zip(self.cell.states, sizes, accumulate(sizes), strict=True)
        return {name: slice(end - size, end) for name, size, end in spans}

    @property
    def output(self) -> Tensor:
        """(T, B, H) in the layer's order of time, zero in the padding."""
        own = self.states[1:, :, : self.cell.state_sizes[0]]
        return torch.where(self.live[..., None], own[self.order], 0)

    @property
    def order(self) -> tuple[Tensor, Tensor]:
        """The index that turns the layer's order of time into the cell's, and back."""
        return _order(len(self.x), self.lengths, self.reverse)

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """The cell's step on (N, I) and (N, D), ready to be differentiated."""
        with PreciseSlopes(), observe(lambda _, value: value.detach() if self.held else value):
            new = _step(self.cell, x, state)
        return new + 0 * state  # so that a state which nothing reads has a gradient, of zero

    def cleared(self, t: int | slice, values: Tensor) -> Tensor:
        """Clear (B, ...) states, or changes or gradients of them, where step t has a reset."""
        if self.resets is None:
            return values
        flags = self.resets[t]
        return values.masked_fill(flags[(..., *[None] * (values.dim() - flags.dim()))], 0)

    def longest_episodes(self) -> Trajectory:
        """Keep of each sequence its longest stretch without a reset. Only `push` and `cleared` know of resets."""
        if self.resets is None:
            return self
        episodes, live, batch = self.resets.cumsum(0), self.live, torch.arange(len(self.lengths))
        sizes = episodes.new_zeros(len(live) + 1, len(batch)).scatter_add(0, episodes, live.long())
        lengths, longest = sizes.max(0)
        start, time = (episodes < longest).sum(0), torch.arange(int(lengths.max()) + 1)[:, None]
        states = self.states[start + torch.minimum(time, lengths), batch]
        states[0] = self.cleared(slice(None), self.states[:-1])[start, batch]
        x = self.x[start + torch.minimum(time[:-1], lengths - 1).clamp(min=0), batch]
        return replace(self, x=x, states=states, lengths=lengths, resets=None)

    def push(self, t: int, changes: Tensor) -> Tensor:
        """(B, K, D): what step t makes of (B, K, I + D) changes of its input and state."""
        given = self.x[t], self.cleared(t, self.states[t])
        x, state = (rows.repeat_interleave(changes.shape[1], 0) for rows in given)
        of_x, of_state = changes.split_with_sizes([x.shape[-1], self.width], -1)
        moves = of_x.flatten(0, 1), self.cleared(t, of_state).flatten(0, 1)
        moved: Tensor = jvp(self.step, (x, state), moves)[1]
        return moved.reshape(*changes.shape[:2], -1)

    def pull(self, t: int, gradients: Tensor) -> Tensor:
        """Take (B, K, D) gradients back through step t."""
        x, state = (rows[t].repeat_interleave(gradients.shape[1], 0) for rows in (self.x, self.states))
        pulled: Tensor = vjp(partial(self.step, x), state, gradients.flatten(0, 1))[1]
        return pulled.reshape(gradients.shape)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """A few steps' inputs and states at a time, as rows: given the states, steps are independent."""
        steps = max(1, self.rows_at_once // len(self.lengths))
        for x, state in zip(self.x.split(steps), self.states[:-1].split(steps), strict=True):
            yield x.flatten(0, 1), state.flatten(0, 1).clone().requires_grad_()

    def take(self, sequences: Tensor, steps: int) -> Trajectory:
        """The first steps of some of the sequences."""
        x, states = self.x[:steps, sequences], self.states[: steps + 1, sequences]
        resets = None if self.resets is None else self.resets[:steps, sequences]
        return replace(
            self, x=x, states=states, lengths=self.lengths[sequences].clamp(max=steps), resets=resets
        )


def live_steps(steps: int, lengths: Tensor) -> Tensor:
    return torch.arange(steps)[:, None] < lengths


def from_the_end(steps: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The index that turns (T, B, ...) by step into the same by lag."""
    return _order(steps, lengths, reverse=True)


def replay(call: Call) -> list[Trajectory]:
    """A trajectory for each of the call's cells."""
    if not call.cells:
        return []
    trajectories = _run(call, call.cells, torch.float64)
    for trajectory in trajectories:
        if not trajectory.states.isfinite().all():
            raise InputError(
                f"{describe(call.name)} has states that are not finite, so its gradient cannot be measured. "
                "Look for NaN or infinity in its inputs and weights."
            )
    _check(call, trajectories)
    return trajectories


def _order(steps: int, lengths: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    # The padding repeats a real step, on which the cell is known to be defined.
    time = torch.arange(steps)[:, None]
    time = lengths - 1 - time if reverse else torch.minimum(time, lengths - 1)
    return time.clamp(min=0), torch.arange(len(lengths))


def _step(cell: Cell, x: Tensor, state: Tensor) -> Tensor:
    new = cell(x, *state.split_with_sizes(cell.state_sizes, -1))
    return new if isinstance(new, Tensor) else torch.cat(tuple(new), -1)


@torch.no_grad()
def _run(call: Call, cells: list[Cell], dtype: torch.dtype) -> list[Trajectory]:
    live = live_steps(len(call.x), call.lengths)[..., None]
    x = torch.where(live, precise(call.x), 0).to(dtype)
    trajectories: list[Trajectory] = []
    for index, (cell, initial) in enumerate(zip(cells, precise(call.initial).to(dtype), strict=True)):
        level, reverse = index // call.directions, index % call.directions == 1
        if level and not reverse:
            x = _output(call, trajectories)
        order, states = _order(len(x), call.lengths, reverse), [initial]
        own = x[order]
        resets = None if call.resets is None else call.resets[..., int(reverse)][order] & live[..., 0]
        for t, running in enumerate(live):
            given = states[-1] if resets is None else states[-1].masked_fill(resets[t, :, None], 0)
            states.append(torch.where(running, _step(cell, own[t], given), states[-1]))
        trajectories.append(
            Trajectory(call.name, cell, own, torch.stack(states), call.lengths, reverse, resets)
        )
    return trajectories


def _output(call: Call, trajectories: list[Trajectory]) -> Tensor:
    return torch.cat([trajectory.output for trajectory in trajectories[-call.directions :]], -1)


def _check(call: Call, trajectories: list[Trajectory]) -> None:
    """Refuse a replay that differs from the layer's own results by more than rounding explains."""
    seen, replayed = (precise(call.output), precise(call.final)), _results(call, trajectories)
    dtype = call.output.dtype
    if [part.shape for part in seen] == [part.shape for part in replayed]:
        errors = _gaps(call, seen, replayed)
        tolerance = torch.finfo(dtype).eps ** 0.5
        if (errors <= tolerance).all():
            return
        # A chaotic layer magnifies rounding until no two runs agree. A coarser run shows from where on.
        coarse = torch.float32 if dtype == torch.float64 else dtype
        again = _results(call, _run(call, [deepcopy(cell).to(coarse) for cell in call.cells], coarse))
        rounding = _gaps(call, again, replayed) / (3 * torch.finfo(coarse).eps ** 0.5)
        if ((errors <= tolerance + rounding) | ~rounding.isfinite()).all():
            return
    raise InputError(
        f"{describe(call.name)} gave other results than a replay of its weights and inputs, so no curve "
        "would be true of it. Does a subclass or a hook change what it computes, or is its step random?"
    )


def _results(call: Call, trajectories: list[Trajectory]) -> tuple[Tensor, Tensor]:
    return _output(call, trajectories), torch.stack([trajectory.states[-1] for trajectory in trajectories])


def _gaps(call: Call, results: tuple[Tensor, Tensor], replayed: tuple[Tensor, Tensor]) -> Tensor:
    """The largest relative difference at each step of each direction, and in each last state."""
    gaps = []
    for ours, theirs, parts in zip(replayed, results, (call.directions, 1), strict=True):
        ours, theirs = ours.unflatten(-1, (parts, -1)), theirs.unflatten(-1, (parts, -1))
        gaps.append(((theirs - ours).abs().amax(-1) / (ours.abs().amax(-1) + 0.01)).amax(1).flatten())
    return torch.cat(gaps)
