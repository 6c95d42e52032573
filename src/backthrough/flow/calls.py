"""A place at which the model's graph is cut, so that the gradient can be taken across it with its own scale."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from backthrough.cells import Cell


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a recurrent layer. The model goes on from `output` and `final`.

    A cut between two steps of a scan has no cells. It passes `x` on as `output`, and `initial` as `final`.
    """

    name: str  # of the layer in the model
    cells: list[Cell]  # float64 copies, level by level and forward before reverse
    directions: int
    x: Tensor  # (T, B, I), still part of the model's graph
    initial: Tensor  # (cells, B, D) with the states side by side, likewise
    lengths: Tensor
    output: Tensor  # (T, B, H·directions), a leaf
    final: Tensor  # (cells, B, D), a leaf
    resets: Tensor | None = None  # (T, B, 2): whether each direction clears its state before a step
    scan: Scan | None = None

    def of_sequences(self, chosen: Tensor) -> Call:
        """Keep only some of the batch, for a replay."""
        tensors = {name: getattr(self, name)[:, chosen] for name in ("x", "initial", "output", "final")}
        resets = None if self.resets is None else self.resets[:, chosen]
        return replace(self, lengths=self.lengths[chosen], resets=resets, **tensors)


@dataclass(eq=False)
class Scan:
    """One run of a scan. Time runs as the step met it, so a reverse scan starts at the end."""

    name: str
    parts: dict[str, slice]  # where each tensor of the state lies along D
    live: Tensor  # (T, B): whether each step belongs to its sequence
    has_input: bool  # whether any of `xs` can take a gradient
    cuts: list[Call] = field(default_factory=list)  # one before each step, and one after the last
    layers: list[str] = field(default_factory=list)  # the recurrent layers and cells that the step calls

    @property
    def width(self) -> int:
        """D, that of all states together."""
        return self.cuts[0].final.shape[-1]

    @property
    def lengths(self) -> Tensor:
        """Each sequence counts as whole here, since its state stands still where it is idle. See `closed_up`."""
        return torch.full(self.live.shape[1:], len(self.live))

    def pull(self, t: int, vectors: Tensor) -> Tensor:
        """Take (B, K, D) gradients back through step t."""
        before, after = self.cuts[t].final, self.cuts[t + 1].initial
        if not after.requires_grad:
            return torch.zeros_like(vectors)
        pulled = [
            torch.autograd.grad(
                after, before, vector[None].to(after), retain_graph=True, materialize_grads=True
            )
            for vector in vectors.unbind(1)
        ]
        return precise(torch.stack([gradient[0] for (gradient,) in pulled], 1))

    @cached_property
    def written(self) -> Tensor:
        """(D,): the entries other than constants and clocks, which change by the same at each step."""
        varies = torch.zeros(self.width, dtype=torch.bool)
        rounding = 8 * torch.finfo(self.cuts[0].final.dtype).eps
        for t in range(1, len(self.live)):
            a, b, c = (precise(cut.final[0]) for cut in self.cuts[t - 1 : t + 2])
            bends = (a - 2 * b + c).abs() > rounding * (a.abs() + c.abs())
            varies |= bends[self.live[t - 1] & self.live[t]].any(0)
        return varies if varies.any() else ~varies


def as_leaf(tensor: Tensor) -> Tensor:
    """Copy a tensor out of its graph."""
    return tensor.detach().clone().requires_grad_()


def precise(tensor: Tensor) -> Tensor:
    """Convert a tensor to what the replay works with."""
    return tensor.detach().to("cpu", torch.float64)


def describe(name: str) -> str:
    """Name a layer at the start of a sentence."""
    return f"The layer {name!r}" if name else "The layer"
