"""Inside the gates: how saturated they are, and what the memory keeps from step to step."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from backthrough.cells import CANDIDATE, observe
from backthrough.flow.jacobians import jacobian_norms
from backthrough.flow.relevance import memory_of
from backthrough.flow.replay import Trajectory

CLOSED, OPEN = 0.1, 0.9  # the usual bounds of a saturated gate


@dataclass(frozen=True)
class Gates:
    saturation: dict[str, list[float]]  # by gate: the mean, and the shares closed and open
    carry: Tensor | None = None  # (T, B), log10
    time_scales: Tensor | None = None  # (H,), the steps in which a unit's memory falls to 1/e


def inspect_gates(trajectory: Trajectory, counted: Tensor) -> Gates:
    """All that a cell's marks show. A cell with no marks, or no direct path, has no `carry`."""
    saturation = _saturation(trajectory)
    if not saturation:
        return Gates({})
    saturation.pop(CANDIDATE, None)
    held, live = replace(trajectory, held=True), trajectory.live
    memory = memory_of(trajectory, counted)
    kept = _retention(held, held.parts[memory])
    if kept is None:
        own = torch.zeros_like(counted)
        own[held.parts[memory]] = counted[held.parts[memory]]
        norms = jacobian_norms(held, range(1, len(live) + 1), counted=own, blocks=False)
        return Gates(saturation, norms["state"])
    if not kept[live].any():
        return Gates(saturation)
    decades = kept.abs().log10()
    carry = decades[..., counted[held.parts[memory]]].cumsum(0).amax(-1).masked_fill(~live, torch.nan)
    loss = -decades[live].mean(0) * math.log(10)
    return Gates(saturation, carry, torch.where(loss > 0, 1 / loss, math.inf))


def _saturation(trajectory: Trajectory) -> dict[str, list[float]]:
    totals: dict[str, Tensor] = {}

    def count(name: str, value: Tensor) -> Tensor:
        sums = [value.sum(), (value < CLOSED).sum(), (value > OPEN).sum(), value.numel()]
        totals[name] = totals.get(name, 0) + torch.tensor(sums, dtype=torch.float64)
        return value

    x, states = (
        rows[trajectory.live].split(trajectory.rows_at_once)
        for rows in (trajectory.x, trajectory.states[:-1])
    )
    with torch.no_grad(), observe(count):
        for chunk in zip(x, states, strict=True):
            trajectory.step(*chunk)
    return {name: (total[:3] / total[3]).tolist() for name, total in totals.items()}


def _retention(held: Trajectory, memory: slice) -> Tensor | None:
    """(T, B, H): the factor on each unit's own memory at each step, or None if units mix their memories."""
    factors = []
    for x, state in held.chunks():
        new = held.step(x, state)[:, memory]
        ramp = torch.linspace(1, 2, new.shape[1], dtype=new.dtype).expand_as(new)
        plain, weighted = (
            torch.autograd.grad(new, state, weights, retain_graph=True)[0][:, memory]
            for weights in (torch.ones_like(new), ramp)
        )
        if not torch.allclose(weighted, plain * ramp, rtol=1e-9, atol=0):  # true of a diagonal Jacobian
            return None
        factors.append(plain)
    return torch.cat(factors).reshape(*held.x.shape[:2], -1)
