"""A network gives outputs at a forest's nodes. A baseline, which is called alike, is in `baselines`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from backthrough.settings.trees import TreesSettings
from backthrough.structure import LRAAM, Forest, Recursive
from backthrough.structure.grouping import grouped
from backthrough.training.dropout import Dropout

F = TypeVar("F", bound=Forest)

_STRUCTURES_AT_ONCE = 512


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddedForest(Forest):
    """Each symbol has a pretrained vector. The vocabulary begins with the run's own, and may go on."""

    vectors: Tensor


class TreeNetwork(nn.Module):
    """With `--vectors`, it reads an `EmbeddedForest`, and its embedding is an offset from a symbol's vector."""

    def __init__(
        self, cell: Any, hidden: int, settings: TreesSettings, *, symbols: int, arity: int, outputs: int
    ) -> None:
        super().__init__()
        width = settings.embedding
        assert width is not None
        self.embedding = nn.Embedding(symbols, width, sparse=True)
        self.recursive = (
            LRAAM(width, hidden, arity) if cell is LRAAM else Recursive(cell, width, hidden, arity)
        )
        self.dropout = Dropout(settings.dropout or 0.0)
        self.head = nn.Linear(hidden, outputs)
        # An LRAAM's symbols are fixed, and short enough to leave its decoder an interest in the children.
        spread = 0 if settings.vectors else (8 / width) ** 0.5 if cell is LRAAM else 0.3
        nn.init.normal_(self.embedding.weight, std=spread)
        self.embedding.requires_grad_(cell is not LRAAM and not settings.freeze_vectors)

    def forward(self, forest: Forest, nodes: Tensor | None = None) -> Tensor:
        """Give the outputs at these nodes; by default at the roots."""
        forest, nodes = self.within_arity(forest, forest.roots if nodes is None else nodes)
        outputs, columns = self._outputs(self._states(forest), nodes)
        return outputs.T.index_select(0, columns)

    def loss(self, forest: Forest) -> Tensor:
        forest, _ = self.within_arity(forest, forest.roots)
        states = self._states(forest)
        loss = mean_loss(*self._outputs(states, forest.target_nodes), forest.targets.to(states.device))
        if isinstance(self.recursive, LRAAM):
            error = self.recursive.reconstruction_error(forest, self.inputs(forest))
            return loss + error / self.recursive.decoder.out_features
        return loss

    def within_arity(self, forest: Forest, nodes: Tensor) -> tuple[Forest, Tensor]:
        """Group the children of any node that has too many for the cell, and number these nodes anew."""
        if (arity := self.recursive.arity) is None or forest.levels.arity <= arity:
            return forest, nodes
        narrow, number = grouped(forest, arity)
        return narrow, torch.from_numpy(number[nodes.numpy()])

    def inputs(self, forest: Forest) -> Tensor:
        symbols, table = forest.symbols, self.embedding.weight
        if not isinstance(forest, EmbeddedForest):
            x: Tensor = self.embedding(symbols.to(table.device))
            return x
        offsets = self.embedding(symbols[symbols < len(table)].to(table.device))
        offsets = nn.functional.pad(offsets, (0, 0, 0, len(symbols) - len(offsets)))
        return forest.vectors.index_select(0, symbols).to(table.device, table.dtype) + offsets

    def _states(self, forest: Forest) -> Tensor:
        states: Tensor = self.recursive(forest, self.dropout(self.inputs(forest)), all_nodes=True)
        return states

    def _outputs(self, states: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's outputs as columns, and each node's column."""
        columns = nodes.to(states.device)
        if len(nodes) <= len(states):  # Otherwise a node that occurs many times is read once.
            states, columns = states.index_select(0, columns), torch.arange(len(nodes), device=states.device)
        return torch.addmm(self.head.bias.unsqueeze(1), self.head.weight, self.dropout(states).T), columns


def mean_loss(outputs: Tensor, columns: Tensor, targets: Tensor) -> Tensor:
    """Average the loss. Each target's outputs are one of the `columns`, along which a softmax is vectorised."""
    if len(outputs) == 1:
        return nn.functional.mse_loss(outputs[0].index_select(0, columns), targets.to(outputs.dtype))
    places = columns.add(targets, alpha=outputs.shape[1])
    return -outputs.log_softmax(0).reshape(-1).index_select(0, places).mean()


def in_parts(forest: F) -> Iterator[F]:
    """Yield a few structures at a time, so that the states of a large forest are never all in memory."""
    for start in range(0, len(forest), _STRUCTURES_AT_ONCE):
        yield forest[start : start + _STRUCTURES_AT_ONCE]
