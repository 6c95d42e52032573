"""PyTorch computes, for all steps at once, the nodes that no loop holds.

A value has the shape (T, B, width), or fewer axes in front if it is the same along them. Past a sequence's length it
may hold anything. Sums use no atomics, so they always give the same bits.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import assert_never

import torch
from torch import Tensor

from backthrough.engine.gpu.units import turns_at
from backthrough.engine.ir.graph import Node, needed
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import (
    Block,
    Const,
    Gather,
    Largest,
    Pointwise,
    Product,
    Row,
    Scatter,
    Unit,
)


def block_of(weights: Sequence[Tensor], block: Block, fan_in: int, fan_out: int) -> Tensor:
    """View a block of the weights, which are matrices, as (in, out)."""
    stored = weights[block.weight][block.row :, block.column :]
    return (stored if block.transposed else stored.t())[:fan_in, :fan_out]


class Values:
    def __init__(self, known: dict[Node, Tensor], weights: Sequence[Tensor], device: torch.device) -> None:
        self.known, self.weights, self.device = known, weights, device

    def of(self, roots: Sequence[Node]) -> list[Tensor]:
        """Compute these nodes. They and the products are kept, and all else is freed after its last use."""
        known = self.known
        missing = [node for node in needed(roots, known) if node not in known]
        uses = Counter(arg for node in missing for arg in node.args)
        passing = {node for node in missing if not isinstance(node.op, Product)}.difference(roots)
        for node in missing:
            known[node] = self._evaluate(node, [known[arg] for arg in node.args])
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg] and arg in passing:
                    del known[arg]
        return [known[node] for node in roots]

    def _evaluate(self, node: Node, args: list[Tensor]) -> Tensor:
        match node.op:
            case Row():
                raise AssertionError("A row is given, or made by an earlier stage.")
            case Unit(block):
                return block_of(self.weights, block, 1, node.width)[0]
            case Const(value):
                return torch.full((node.width,), value, dtype=torch.float64, device=self.device).float()
            case Gather(nest) if nest.is_run:
                return args[0].narrow(-1, nest.offset, nest.size)
            case Gather(nest):
                return args[0].index_select(-1, _columns(nest, self.device))
            case Scatter(nests):
                return reduce(
                    torch.add, (_scattered(*term, node.width) for term in zip(args, nests, strict=True))
                )
            case Largest(nest):
                return args[0][..., _turns(nest, node.width, self.device)].amax(-1)
            case Product(matrices, biases):
                pairs = zip(args, matrices, strict=True)
                terms = [x @ block_of(self.weights, block, x.shape[-1], node.width) for x, block in pairs]
                return reduce(
                    torch.add, terms + [block_of(self.weights, b, 1, node.width)[0] for b in biases]
                )
            case Pointwise():
                return node.op.value.evaluate(*args)
            case _:
                assert_never(node.op)


def _scattered(x: Tensor, nest: Nest, width: int) -> Tensor:
    if summed := [k - len(nest.axes) for k, axis in enumerate(nest.axes) if not axis.stride]:
        x = x.unflatten(-1, [axis.size for axis in nest.axes]).sum(summed).reshape(*x.shape[:-1], -1)
        nest = Nest.of(nest.offset, [axis for axis in nest.axes if axis.stride])
    if nest.is_run:
        return (
            x
            if nest.size == width
            else torch.constant_pad_nd(x, (nest.offset, width - nest.offset - nest.size))
        )
    # A missing turn is −1, and so reads the zero that is put at the end.
    return torch.constant_pad_nd(x, (0, 1))[..., _turns(nest, width, x.device)].sum(-1)


@lru_cache(1024)
def _columns(nest: Nest, device: torch.device) -> Tensor:
    return torch.from_numpy(nest.columns()).to(device)


@lru_cache(1024)
def _turns(nest: Nest, width: int, device: torch.device) -> Tensor:
    return torch.from_numpy(turns_at(nest, width)).to(device)
