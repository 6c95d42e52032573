"""Every product of tensors is lowered as an einsum, two operands at a time.

A few rows times a shared weight become `Product` nodes, which the kernels pack and block. Any other pair is gathered,
multiplied and scattered, which they do in one pass without storing the terms.
"""

import math
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import NamedTuple

from backthrough.engine.ir.graph import Unsupported, pieces
from backthrough.engine.ir.nest import Nest, dense_strides
from backthrough.engine.ir.operations import Block, Product
from backthrough.engine.tracing.views import View, joined

_MOST_ROWS = 16  # Each row of a sequence that meets a packed weight is a product of its own.
_MOST_TERMS = 1 << 22  # Past this, for one sequence, PyTorch's matrix routines are the faster.

EQUATIONS = {"mm": "mk,kn->mn", "bmm": "gmk,gkn->gmn", "mv": "mk,k->m", "dot": "k,k->"}
WITH_BIAS = {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}


class Labelled(NamedTuple):
    """Each axis of the view has a letter. Where the batch lies is the caller's concern."""

    view: View
    labels: str

    def size(self, label: str) -> int:
        return self.view.shape[self.labels.index(label)] if label in self.labels else 1

    def stride(self, label: str) -> int:
        axes = zip(self.labels, self.view.shape, self.view.strides, strict=True)
        return sum(stride for own, size, stride in axes if own == label and size > 1)

    def arranged(self, labels: str) -> View:
        shape, strides = tuple(map(self.size, labels)), tuple(map(self.stride, labels))
        return View(self.view.node, self.view.offset, shape, strides, None)


def parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Return each operand's labels and the result's. An ellipsis becomes letters of its own."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    extra = "".join(chr(ord("α") + k) for k in range(max(counts)))
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        )
    labels = [
        term.replace("...", extra[len(extra) - count :]) for term, count in zip(terms, counts, strict=True)
    ]
    return labels, result.replace("...", extra)


def by_weight(
    x: Labelled, labels: str, shape: Sequence[int], kept: str, weight: Callable[[tuple[int, int]], int]
) -> Labelled | None:
    """Multiply by a shared weight with these labels and this shape, or return None if it cannot be packed.

    `kept` are the labels that are not summed over. `weight(its shape as a matrix)` gives the weight's number.
    """
    sizes = dict(zip(labels, shape, strict=True))
    blocks = "".join(label for label in labels if label in x.labels and label in kept)
    depth = "".join(label for label in labels if label in x.labels and label not in kept)
    columns = "".join(label for label in labels if label not in x.labels and label in kept)
    rows = "".join(label for label in x.labels if label not in labels and label in kept)
    count, k, n = (math.prod(sizes[label] for label in each) for each in (blocks, depth, columns))
    m, transposed = math.prod(map(x.size, rows)), labels == blocks + depth + columns
    regular = len(sizes) == len(labels) and sorted(x.labels) == sorted(set(blocks + rows + depth))
    if not (regular and (transposed or labels == blocks + columns + depth) and depth and columns):
        return None
    if count * m > _MOST_ROWS or any(x.size(label) != sizes[label] for label in blocks + depth):
        return None
    number, graph = weight((count * k, n) if transposed else (count * n, k)), x.view.node.graph
    operands, products = x.arranged(blocks + rows + depth).reshape([count * m, k], None), []
    for row in range(count * m):
        block = Block(number, row // m * (k if transposed else n), 0, transposed)
        starts, parts = zip(*pieces(operands.take(0, range(row, row + 1)).flat()), strict=True)
        product = graph.node(Product(tuple(block.shifted(inputs=start) for start in starts)), n, parts)
        products.append(View.dense(product, [n], None))
    shape = [*map(x.size, blocks + rows), *(sizes[label] for label in columns)]
    return Labelled(joined(products, 0).reshape(shape, None), blocks + rows + columns)


def by_terms(operands: Sequence[Labelled], kept: str) -> Labelled:
    """Multiply one or two operands term by term, and sum over the labels that are not `kept`."""
    sizes = {label: max(each.size(label) for each in operands) for one in operands for label in one.labels}
    if math.prod(sizes.values()) > _MOST_TERMS:
        raise Unsupported(f"multiplies matrices with over {_MOST_TERMS:,} terms for one sequence")
    labels = "".join(label for label in dict.fromkeys(kept) if label in sizes)
    shape = [sizes[label] for label in labels]
    targets = dict(zip(labels, dense_strides(shape), strict=True))

    def nests(order: Sequence[str]) -> list[Nest]:
        reads = [
            Nest.of(each.view.offset, ((sizes[at], each.stride(at)) for at in order)) for each in operands
        ]
        return [*reads, Nest.of(0, ((sizes[at], targets.get(at, 0)) for at in order))]

    def cost(nests: list[Nest]) -> tuple[int, ...]:
        # A vector runs along the innermost axis, and a matrix that is read in its own order needs no copy.
        jumps = sum(nest.innermost.stride not in (0, 1) for nest in nests)
        return jumps, -sum(nest.is_run for nest in nests), -math.gcd(*(nest.innermost.size for nest in nests))

    moving = [label for label, size in sizes.items() if size > 1]
    orders = ([*moving[:-4], *last] for last in permutations(moving[-4:]))
    *reads, target = min(map(nests, orders), key=cost)
    graph = operands[0].view.node.graph
    first, *other = (graph.gather(each.view.node, nest) for each, nest in zip(operands, reads, strict=True))
    terms = first * other[0] if other else first
    return Labelled(View.dense(graph.scatter(math.prod(shape), [(terms, target)]), shape, None), labels)
