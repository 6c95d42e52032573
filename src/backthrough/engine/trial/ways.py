"""Run kernels in several ways at once, and require the same bits of them all.

Only the kernels are held to that. Some of PyTorch's operators around them add in another order at each call.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from backthrough.engine.backend import Kernels, L, Rehearsal, Saved, Way


class Race(Exception):
    """The kernels' results depend on the order in which threads work."""


class InWays(Generic[L]):
    """These kernels give the results of the first way."""

    def __init__(self, kernels: Kernels[L], ways: Sequence[Way]) -> None:
        self.kernels: Kernels[L] = kernels
        self.ways, self.program, self.machine = ways, kernels.program, kernels.machine
        self.carried = kernels.carried

    def describe(self) -> str:
        return self.kernels.describe()

    def rehearsal(self, layout: L, training: bool) -> Rehearsal:
        return self.kernels.rehearsal(layout, training)

    def tape_size(self, layout: L) -> int:
        return self.kernels.tape_size(layout)

    def new_tape(self, size: int) -> Tensor:
        with self.ways[0]():
            return self.kernels.new_tape(size)

    def forward(
        self, layout: L, arguments: Sequence[Tensor | None], tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        with self.ways[0]():
            results, split = self.kernels.forward(layout, arguments, tape)

        def again() -> list[Tensor]:
            return self.kernels.forward(
                layout, arguments, None if tape is None else self.new_tape(len(tape))
            )[0]

        self._require(results, again)
        return results, split

    def backward(
        self, layout: L, saved: Saved, gradients: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        with self.ways[0]():
            found = self.kernels.backward(layout, saved, gradients, wanted)
        self._require(found, lambda: self.kernels.backward(layout, saved, gradients, wanted))
        return found

    def _require(self, first: Sequence[Any], run: Callable[[], Sequence[Any]]) -> None:
        for way in self.ways[1:]:
            with way():
                if not all(
                    one is None or _same_bits(one, other) for one, other in zip(first, run(), strict=True)
                ):
                    raise Race


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
