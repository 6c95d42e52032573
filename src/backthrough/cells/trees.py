"""Cells over trees. With one child to a node, each is the cell over time that it is named after."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from backthrough.cells.base import Cell, initialise_uniform


class TreeCell(Cell):
    """The step at one node of a tree, in plain PyTorch.

    `forward(x, *states)` takes the (B, I) input of the node's symbol and, for each name in `states`, a tuple
    of `arity` (B, H) tensors, one for each child. A missing child or symbol comes as zeros. It returns the
    node's state, or a tuple if there are several. The first state is the output.
    """

    def __init__(self, input_size: int, hidden_size: int, arity: int) -> None:
        super().__init__(input_size, hidden_size)
        self.arity = arity


class ChildSumCell(Cell):
    """The step at a node that may have any number of children, in plain PyTorch.

    `message(x, *states)` takes the input of the node's symbol and one child's states, and returns what that child
    sends up. `forward(x, *sums)` takes the input and each message's sum over the children, which at a leaf is
    zeros. It returns the node's state, or a tuple if there are several.
    """

    @property
    def message_sizes(self) -> tuple[int, ...]:
        """These are the messages' widths. By default there is one message for each state, as wide as that."""
        return self.state_sizes

    def message(self, x: Tensor, *states: Tensor) -> Tensor | tuple[Tensor, ...]:
        """By default a child sends its states."""
        return states


AnyTreeCell = TreeCell | ChildSumCell


class Folding(TreeCell):
    """Goller and Küchler's encoder: code = tanh(W [symbol; c1 … ck] + b)."""

    def __init__(self, input_size: int, hidden_size: int, arity: int) -> None:
        super().__init__(input_size, hidden_size, arity)
        self.encode = nn.Linear(input_size + arity * hidden_size, hidden_size)
        initialise_uniform(self)

    def forward(self, x: Tensor, h: Sequence[Tensor]) -> Tensor:
        return self.candidate(torch.tanh(self.encode(torch.cat([x, *h], -1))))


class NaryLSTM(TreeCell):
    """Tai et al. 2015: each place for a child has its own weights, and a forget gate that sees them all."""

    states = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int, arity: int) -> None:
        super().__init__(input_size, hidden_size, arity)
        self.from_x = nn.Linear(input_size, 4 * hidden_size)
        self.from_h = nn.Linear(arity * hidden_size, (3 + arity) * hidden_size, bias=False)
        initialise_uniform(self)

    def forward(self, x: Tensor, h: Sequence[Tensor], c: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        i, f, g, o = self.from_x(x).chunk(4, dim=-1)
        i_h, *f_h, g_h, o_h = self.from_h(torch.cat(list(h), -1)).chunk(3 + self.arity, dim=-1)
        i = self.gate("i", torch.sigmoid(i + i_h))
        o = self.gate("o", torch.sigmoid(o + o_h))
        kept = [self.gate("f", torch.sigmoid(f + f_k)) * c_k for f_k, c_k in zip(f_h, c, strict=True)]
        memory = reduce(add, kept, i * self.candidate(torch.tanh(g + g_h)))
        return o * torch.tanh(memory), memory


class ChildSumLSTM(ChildSumCell):
    """Tai et al. 2015: the children share their weights, so neither their order nor their number matters."""

    states = ("h", "c")

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.from_x = nn.Linear(input_size, 4 * hidden_size)
        self.from_sum = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.from_child = nn.Linear(hidden_size, hidden_size, bias=False)
        initialise_uniform(self)

    def message(self, x: Tensor, *states: Tensor) -> tuple[Tensor, Tensor]:
        h, c = states
        _, f, _, _ = self.from_x(x).chunk(4, dim=-1)
        return h, self.gate("f", torch.sigmoid(f + self.from_child(h))) * c

    def forward(self, x: Tensor, h: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        i, _, g, o = self.from_x(x).chunk(4, dim=-1)
        i_h, g_h, o_h = self.from_sum(h).chunk(3, dim=-1)
        i = self.gate("i", torch.sigmoid(i + i_h))
        o = self.gate("o", torch.sigmoid(o + o_h))
        memory = i * self.candidate(torch.tanh(g + g_h)) + kept
        return o * torch.tanh(memory), memory


class TreeGRU(TreeCell):
    """PyTorch's GRU with a softmax for its update gate: a mean of the children and the candidate."""

    def __init__(self, input_size: int, hidden_size: int, arity: int) -> None:
        super().__init__(input_size, hidden_size, arity)
        self.from_x = nn.Linear(input_size, (2 + arity) * hidden_size)
        self.from_h = nn.Linear(arity * hidden_size, (2 + arity) * hidden_size)
        initialise_uniform(self)

    def forward(self, x: Tensor, h: Sequence[Tensor]) -> Tensor:
        r, *z, n = self.from_x(x).chunk(2 + self.arity, dim=-1)
        r_h, *z_h, n_h = self.from_h(torch.cat(list(h), -1)).chunk(2 + self.arity, dim=-1)
        n = self.candidate(torch.tanh(n + self.gate("r", torch.sigmoid(r + r_h)) * n_h))
        # The candidate's logit is 0. Taking the largest away keeps exp finite.
        logits = [torch.zeros_like(n), *map(add, z, z_h)]
        largest = reduce(torch.maximum, logits).detach()
        odds = [torch.exp(logit - largest) for logit in logits]
        return reduce(add, map(torch.mul, odds, [n, *h])) / reduce(add, odds)


TREE_CELLS: dict[str, type[AnyTreeCell]] = {
    "rnn": Folding,
    "lstm": NaryLSTM,
    "gru": TreeGRU,
    "child-sum": ChildSumLSTM,
}
