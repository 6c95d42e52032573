"""How the state at step t depends on the state at step 0: products of one-step Jacobians."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from backthrough.errors import InputError
from backthrough.flow.calls import Scan, describe
from backthrough.flow.replay import Trajectory
from backthrough.flow.scaled import Scaled

EXACT_WIDTH = 128  # of all states together; the exact product costs its cube
DIRECTIONS = 4  # followed for each state of a wider cell


def is_exact(trajectory: Trajectory | Scan) -> bool:
    return trajectory.width <= EXACT_WIDTH


def jacobian_norms(
    trajectory: Trajectory | Scan,
    steps: Collection[int],
    *,
    counted: Tensor | None = None,
    push: Callable[[Tensor], Iterator[Scaled]] | None = None,
    blocks: bool = True,
    head: Callable[[int], Tensor] | None = None,
) -> dict[str, Tensor]:
    """log10 spectral norms at the given steps, each (steps, B): `state`, its blocks, and `output/h0`.

    `counted` marks the entries that make up `state`; by default all do. `push` stands in for the trajectory's
    own steps, as `Loop.push` does. `head(t)` is the (B, outputs, H) Jacobian of the model's output, were it
    read at step t.
    """
    parts = trajectory.parts
    first, batch, width = next(iter(parts)), len(trajectory.lengths), trajectory.width
    counted = torch.ones(width, dtype=torch.bool) if counted is None else counted
    if is_exact(trajectory):
        sources, rows = parts, counted
        directions = torch.eye(width, dtype=torch.float64).expand(batch, -1, -1)
    else:
        sources, directions = _survivors(trajectory, parts if blocks else {first: slice(0, width)}, counted)
        rows = ~directions[..., ~counted].ne(0).any(-1).any(0)
    if push is not None:
        products = push(directions)
    else:
        assert isinstance(trajectory, Trajectory)
        products = _exact(trajectory) if is_exact(trajectory) else _pushed(trajectory, directions)
    norms: dict[str, list[Tensor]] = {}
    for t, product in enumerate(products, 1):
        if t not in steps:
            continue
        if not product.unit.isfinite().all():
            raise InputError(f"{describe(trajectory.name)} has a slope that is not finite.")
        found = {"state": (product if counted.all() else product[:, rows].entries(counted)).spectral_norm()}
        for source in sources if blocks else ():
            for target, entries in parts.items():
                block = product[:, sources[source]].entries(entries)
                is_state = len(parts) == 1 and counted.all()
                found[f"{target}/{source}0"] = found["state"] if is_state else block.spectral_norm()
        if head is not None:
            block = product[:, sources[first]].entries(parts[first])
            found[f"output/{first}0"] = Scaled.of(block.unit @ head(t).mT, block.log10).spectral_norm()
        for measure, norm in found.items():
            norms.setdefault(measure, []).append(norm.masked_fill(trajectory.lengths < t, torch.nan))
    return {measure: torch.stack(rows) for measure, rows in norms.items()}


def row_jacobians(outputs: Tensor, inputs: Tensor) -> Tensor:
    """(N, K, D) for (N, K) outputs of (N, D) inputs, where each row depends on its own row alone."""
    if outputs.shape[1] > inputs.shape[1]:  # fewer passes through the transpose, which is linear in `seed`
        seed = torch.zeros_like(outputs, requires_grad=True)
        return row_jacobians(torch.autograd.grad(outputs, inputs, seed, create_graph=True)[0], seed).mT
    picks = torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)
    rows = [
        torch.autograd.grad(outputs, inputs, pick.expand_as(outputs), retain_graph=True) for pick in picks
    ]
    return torch.stack([row for (row,) in rows], 1)


def _exact(trajectory: Trajectory) -> Iterator[Scaled]:
    """For t = 1 … T the (B, D, D) product whose row j is d(state at t) / d(entry j of the state at 0)."""
    _, batch, width = trajectory.states.shape
    product = Scaled.of(torch.eye(width, dtype=torch.float64).expand(batch, -1, -1))
    for x, state in trajectory.chunks():
        for jacobian in row_jacobians(trajectory.step(x, state), state).split(batch):
            product = Scaled.of(product.unit @ jacobian.mT, product.log10)
            yield product


def _survivors(
    trajectory: Trajectory | Scan, parts: dict[str, slice], counted: Tensor
) -> tuple[dict[str, slice], Tensor]:
    """Choose a few orthonormal directions in each part, as (B, K, D), and say which rows belong to which.

    Norms along them are lower bounds. They are close because the directions come from a backward pass over the
    whole sequence, which turns any vector towards those that survive best.
    """
    batch, width = len(trajectory.lengths), trajectory.width
    noise = torch.Generator().manual_seed(0)
    survivors = counted * torch.randn(batch, DIRECTIONS, width, dtype=torch.float64, generator=noise)
    for t, live in reversed(list(enumerate(trajectory.live))):
        pulled = Scaled.of(counted * trajectory.pull(t, survivors))
        survivors = torch.where(live[:, None, None], pulled.unit, survivors)

    sources, bases, rows = {}, [], 0
    for name, part in parts.items():
        entries = torch.arange(width)[part]
        entries = entries[counted[part]] if counted[part].any() else entries
        basis = torch.linalg.qr(survivors[..., entries].mT).Q.mT
        bases.append(basis.new_zeros(*basis.shape[:2], width).index_copy(-1, entries, basis))
        sources[name] = slice(rows, rows := rows + basis.shape[1])
    return sources, torch.cat(bases, 1)


def _pushed(trajectory: Trajectory, directions: Tensor) -> Iterator[Scaled]:
    product = Scaled.of(directions)
    for t in range(len(trajectory.x)):
        product = Scaled.of(trajectory.push(t, pad(product.unit, (trajectory.x.shape[-1], 0))), product.log10)
        yield product
