"""Every epoch of every fit reads the same windows, so what is made of them is kept if it is small enough."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.view import View
from backthrough.tasks.series.windows import Windows

MOST_BYTES = 200 << 20


class Examples:
    """This gives what `make` gives for any of `origins`: tensors with a row for each."""

    def __init__(
        self, windows: Windows, origins: Rows, make: Callable[[View, Rows], Sequence[Tensor]]
    ) -> None:
        self.windows, self.origins, self.make = windows, np.unique(origins), make

    def at(self, origins: Rows) -> Sequence[Tensor]:
        if not self._tables:
            return self.make(self.windows.view(origins), origins)
        places = torch.from_numpy(np.searchsorted(self.origins, origins))
        return [table.index_select(0, places) for table in self._tables]

    @cached_property
    def _tables(self) -> list[Tensor]:
        """Fill them all at once. Rounding depends on a window's place in its piece, and must not on the first fit."""
        tables: list[Tensor] = []
        count, done = len(self.origins), 0
        for piece in self.windows.pieces(self.origins):
            parts = self.make(self.windows.view(piece), piece)
            if count * sum(part[0].nbytes for part in parts) > MOST_BYTES:
                break
            tables = tables or [part.new_empty(count, *part.shape[1:]) for part in parts]
            for table, part in zip(tables, parts, strict=True):
                table[done : done + len(piece)] = part
            done += len(piece)
        return tables
