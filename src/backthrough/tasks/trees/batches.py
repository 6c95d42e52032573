"""An epoch's batches are put together as training comes to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from backthrough.structure import Forest
from backthrough.tasks.shared.arrays import Indices

_NODES_AT_ONCE = 50_000


@dataclass(frozen=True)
class Batches(Sequence[Forest]):
    forest: Forest
    rows: Sequence[Indices]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return Batches(self.forest, self.rows[which])
        return self.forest if len(self.rows[which]) == len(self.forest) else self.forest[self.rows[which]]

    def __iter__(self) -> Iterator[Forest]:
        """Make several at a time. Between two updates, with cold caches, each would take twice as long."""
        ready, nodes = [], 0
        for at in range(len(self)):
            ready.append(self[at])
            nodes += ready[-1].levels.nodes
            if nodes >= _NODES_AT_ONCE or at == len(self) - 1:
                yield from ready
                ready, nodes = [], 0
