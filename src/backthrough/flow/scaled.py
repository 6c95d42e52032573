"""Vectors that carry their own power of ten, so that 1e-600 is a number like any other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BAND = 16  # decades that pass together through the float32 code between two recurrent layers


@dataclass(frozen=True)
class Scaled:
    """The vectors `unit · 10^log10`, along the last axis. A zero vector has a `log10` of −∞."""

    unit: Tensor  # (..., D), no entry above 1 in size
    log10: Tensor  # (...)

    @classmethod
    def of(cls, values: Tensor, log10: Tensor | float = 0.0) -> Scaled:
        peak = values.abs().amax(-1)
        return cls(values / peak.masked_fill(peak == 0, 1)[..., None], log10 + peak.log10())

    @classmethod
    def stack(cls, parts: Sequence[Scaled]) -> Scaled:
        return cls(torch.stack([part.unit for part in parts]), torch.stack([part.log10 for part in parts]))

    @classmethod
    def end_to_end(cls, parts: Sequence[Scaled]) -> Scaled:
        """Join along the first axis."""
        return cls(torch.cat([part.unit for part in parts]), torch.cat([part.log10 for part in parts]))

    @classmethod
    def beside(cls, parts: Sequence[Scaled]) -> Scaled:
        """Join the parts into longer vectors."""
        top = torch.stack([part.log10 for part in parts]).amax(0)
        return cls(torch.cat([part.over(top) for part in parts], -1), top)

    def __getitem__(self, index: Any) -> Scaled:
        return Scaled(self.unit[index], self.log10[index])

    def __add__(self, other: Scaled) -> Scaled:
        top = torch.maximum(self.log10, other.log10)
        return Scaled.of(self.over(top) + other.over(top), top)

    def over(self, log10: Tensor) -> Tensor:
        """The plain values, divided by `10^log10`."""
        factor: Tensor = 10 ** (self.log10 - log10.nan_to_num(neginf=0))
        return self.unit * factor[..., None]

    def entries(self, index: slice | list[int] | Tensor) -> Scaled:
        """Part of each vector."""
        return Scaled.of(self.unit[..., index], self.log10)

    def only(self, mask: Tensor) -> Scaled:
        """Set the entries outside `mask` to zero."""
        return Scaled.of(self.unit * mask, self.log10)

    def where(self, keep: Tensor, other: Scaled | None = None) -> Scaled:
        """These vectors where `keep` holds, and elsewhere `other`, or zero."""
        unit, log10 = (0.0, -math.inf) if other is None else (other.unit, other.log10)
        return Scaled(torch.where(keep[..., None], self.unit, unit), torch.where(keep, self.log10, log10))

    def norm(self) -> Tensor:
        """log10 of each vector's length."""
        return self.log10 + self.unit.square().sum(-1).log10() / 2

    def spectral_norm(self) -> Tensor:
        """log10 of the largest singular value of each matrix whose rows are these vectors."""
        top = self.log10.amax(-1, keepdim=True)
        matrix = self.over(top)
        gram = matrix @ matrix.mT if matrix.shape[-2] <= matrix.shape[-1] else matrix.mT @ matrix
        largest: Tensor = torch.linalg.eigvalsh(gram)[..., -1]
        return top[..., 0] + largest.log10() / 2

    def bands(self, decades: int) -> Iterator[tuple[Tensor, float]]:
        """Split into terms `values · 10^log10` whose vectors lie within `decades` of 1, or are zero."""
        band = (self.log10 / decades).ceil() * decades
        for top in band[band.isfinite()].unique():
            yield self.where(band == top).over(top), float(top)
