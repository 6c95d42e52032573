"""Flow by step for a layer that the model calls in a loop of its own.

Between two calls the model may do anything: mask the state, attend, or feed the output back in. So changes of
the first state are pushed forwards through the model's own graph, and through every call on the way.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.flow.calls import describe, precise
from backthrough.flow.replay import Trajectory
from backthrough.flow.scaled import BAND, Scaled
from backthrough.flow.wiring import Passage, Wiring

# K changes of a call's input (T, B, K, I) and initial state (cells, B, K, D), or of its two results.
Changes = tuple[Scaled, Scaled]


def joined(parts: Sequence[Trajectory]) -> Trajectory:
    """Put the calls of a loop end to end. Each step keeps the state that it was really given.

    A single call stands as it is, or, if it has resets, by each sequence's longest episode.
    """
    if len(parts) == 1:
        return parts[0].longest_episodes()
    return replace(
        parts[0],
        x=torch.cat([part.x for part in parts]),
        states=torch.cat(
            [*(part.cleared(slice(None), part.states[:-1]) for part in parts), parts[-1].states[-1:]]
        ),
        resets=None,
        lengths=torch.stack([part.lengths for part in parts]).sum(0),
    )


@dataclass(frozen=True)
class Loop:
    """One level of a layer, through all the calls of a passage."""

    wiring: Wiring
    replays: list[list[Trajectory]]
    passage: Passage
    level: int

    def push(self, directions: Tensor) -> Iterator[Scaled]:
        """Yield, after each step, what (B, K, D) changes of the first state have become."""
        own, count = set(self.passage.calls), directions.shape[1]
        path = sorted(own.union(self.wiring.between(min(own), max(own))))
        calls = self.wiring.calls
        sources = {index: self.wiring.sources(calls[index].x, calls[index].initial) for index in path}
        last_use = {source: index for index in path for source in sources[index]}
        results: dict[int, Changes] = {}
        for index in path:
            known = {source: results[source] for source in sources[index] if source in results}
            x, initial = self._arriving(index, known, count)
            if index == path[0]:
                start = initial.unit.clone()
                start[self.level] = directions
                initial = Scaled.of(start)
            if calls[index].scan is None:
                output, states = _through_call(self.replays[index], calls[index].directions, x, initial)
            else:
                output, states = x, [[initial[0]]]
            results[index] = output, Scaled.stack([steps[-1] for steps in states])
            for source in known:
                if last_use[source] == index:
                    del results[source]
            # A scan's first cut comes before any step.
            if index in own and not (calls[index].scan and index == path[0]):
                yield from states[self.level]

    def _arriving(self, index: int, known: dict[int, Changes], count: int) -> Changes:
        """Take the changes of earlier calls' results through the model, to the arguments of a call."""
        call, calls = self.wiring.calls[index], self.wiring.calls
        bands: dict[float, dict[Tensor, Tensor]] = defaultdict(dict)
        for source, changes in known.items():
            for leaf, change in zip((calls[source].output, calls[source].final), changes, strict=True):
                for values, log10 in change.bands(BAND):
                    bands[log10][leaf] = values.movedim(2, 0).to(leaf)
        arriving = []
        for tensor in call.x, call.initial:
            total = Scaled.of(torch.zeros(*tensor.shape[:2], count, tensor.shape[2], dtype=torch.float64))
            for log10, moves in bands.items() if tensor.requires_grad else ():
                try:
                    moved = _forward_slope(tensor, moves)
                except RuntimeError as error:
                    raise InputError(
                        f"{describe(call.name)} is called in a loop whose other operations PyTorch cannot "
                        f"differentiate twice, so the loop cannot be followed: {error}"
                    ) from error
                if moved is not None:
                    total += Scaled.of(precise(moved).movedim(0, 2), log10)
            arriving.append(total)
        return arriving[0], arriving[1]


def _forward_slope(tensor: Tensor, moves: dict[Tensor, Tensor]) -> Tensor | None:
    """(K, ...): how `tensor` moves with K changes of some leaves. The backward pass is linear in `seed`."""
    seed = torch.zeros_like(tensor, requires_grad=True)
    pulled = torch.autograd.grad(tensor, list(moves), seed, create_graph=True, allow_unused=True)
    used = {
        g: move for g, move in zip(pulled, moves.values(), strict=True) if g is not None and g.requires_grad
    }
    if not used:
        return None
    return torch.autograd.grad(
        list(used), seed, list(used.values()), retain_graph=True, allow_unused=True, is_grads_batched=True
    )[0]


def _through_call(
    trajectories: list[Trajectory], directions: int, x: Scaled, initial: Scaled
) -> tuple[Scaled, list[list[Scaled]]]:
    """Return the changes of a call's output, and of each cell's state after each step."""
    states: list[list[Scaled]] = []
    for level in range(0, len(trajectories), directions):
        halves = []
        for index, trajectory in enumerate(trajectories[level : level + directions], level):
            state, inputs, steps = initial[index], x[trajectory.order], []
            for t, live in enumerate(trajectory.live):
                both = Scaled.beside([inputs[t], state])
                state = Scaled.of(trajectory.push(t, both.unit), both.log10).where(live[:, None], state)
                steps.append(state)
            states.append(steps)
            output = Scaled.stack(steps).entries(slice(trajectory.cell.state_sizes[0]))
            halves.append(output[trajectory.order].where(trajectory.live[..., None]))
        x = Scaled.beside(halves)
    return x, states
