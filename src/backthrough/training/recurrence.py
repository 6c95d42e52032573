"""Which matrices of a cell are recurrent, read off the graph of its step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

_PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward")


def recurrent_matrices(
    weights: Sequence[Tensor], states: Sequence[Tensor], new: Sequence[Tensor]
) -> list[Tensor]:
    """Pick the weights that multiply a state on a path which, in time, leads back to that state.

    A matrix that only reads the memory out is not one, and nor is a table of decay rates.
    """
    old = [get_gradient_edge(state).node for state in states]
    upstream = [_upstream([state.grad_fn]) for state in new]
    # `leads_to[k]` grows to hold every state on which state k acts after any number of steps, and k itself.
    leads_to = [{k} for k in range(len(old))]
    for _ in old:
        for reached in leads_to:
            reached |= {k for k, nodes in enumerate(upstream) if any(old[j] in nodes for j in reached)}
    factors: set[Any] = set()
    for nodes, reached in zip(upstream, leads_to, strict=True):
        for product in (node for node in nodes if node.name().startswith(_PRODUCTS)):
            left, right = (_upstream([parent]) for parent, _ in product.next_functions[-2:])
            for data, matrix in (left, right), (right, left):
                if any(old[k] in data for k in reached) and matrix.isdisjoint(old):
                    factors |= matrix
    return [weight for weight in weights if get_gradient_edge(weight).node in factors]


def _upstream(pending: list[Any]) -> set[Any]:
    found = set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found
