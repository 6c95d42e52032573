"""Models that give a node's classes. A baseline is in `baselines`."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.structure import LRAAM, Forest, Recursive
from backthrough.tasks import SavedModel
from backthrough.tasks.trees.baselines import Baseline
from backthrough.training.dropout import Dropout

Classifier = Callable[[Forest, Tensor], Tensor]  # (forest, nodes) -> their logits

_STRUCTURES_AT_ONCE = 512


class Network(nn.Module):
    def __init__(
        self, cell: Any, symbols: int, embedding: int, hidden: int, arity: int, classes: int, dropout: float
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, embedding, sparse=True)
        self.recursive = (
            LRAAM(embedding, hidden, arity) if cell is LRAAM else Recursive(cell, embedding, hidden, arity)
        )
        self.dropout = Dropout(dropout)
        self.head = nn.Linear(hidden, classes)
        # An LRAAM's symbols are fixed, and short enough to leave its decoder an interest in the children.
        nn.init.normal_(self.embedding.weight, std=(8 / embedding) ** 0.5 if cell is LRAAM else 0.3)
        self.embedding.requires_grad_(cell is not LRAAM)

    def forward(self, forest: Forest, nodes: Tensor | None = None) -> Tensor:
        """Give the logits at these nodes; by default at the roots."""
        logits, columns = self._outputs(self.states(forest), forest.roots if nodes is None else nodes)
        return logits.T.index_select(0, columns)

    def states(self, forest: Forest) -> Tensor:
        states: Tensor = self.recursive(forest, self.dropout(self.inputs(forest)), all_nodes=True)
        return states

    def _outputs(self, states: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's outputs as columns, along which a softmax is vectorised, and each node's column."""
        columns = nodes.to(states.device)
        if len(nodes) <= len(states):  # Otherwise a node that occurs many times is read once.
            states, columns = states.index_select(0, columns), torch.arange(len(nodes), device=states.device)
        return torch.addmm(self.head.bias.unsqueeze(1), self.head.weight, self.dropout(states).T), columns

    def loss_of(self, states: Tensor, forest: Forest) -> Tensor:
        """Average the cross-entropy over the targets."""
        logits, columns = self._outputs(states, forest.target_nodes)
        places = columns.add(forest.targets.to(logits.device), alpha=logits.shape[1])
        return -logits.log_softmax(0).view(-1).index_select(0, places).mean()

    def inputs(self, forest: Forest) -> Tensor:
        x: Tensor = self.embedding(forest.symbols.to(self.embedding.weight.device))
        return x

    def loss(self, forest: Forest) -> Tensor:
        loss = self.loss_of(self.states(forest), forest)
        if isinstance(self.recursive, LRAAM):
            error = self.recursive.reconstruction_error(forest, self.inputs(forest))
            return loss + error / self.recursive.decoder.out_features
        return loss


def classifier(model: SavedModel[Network]) -> Classifier:
    """Make a cell's or a baseline's model ready to run."""
    return model.network or Baseline(model.fitted)


def in_parts(forest: Forest) -> Iterator[Forest]:
    """A few structures at a time, so that the states of a large forest are never all in memory."""
    for start in range(0, len(forest), _STRUCTURES_AT_ONCE):
        yield forest[start : start + _STRUCTURES_AT_ONCE]


def target_logits(model: Classifier, forest: Forest) -> Tensor:
    return torch.cat([model(part, part.target_nodes).cpu() for part in in_parts(forest)])
