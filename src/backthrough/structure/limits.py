"""The largest structures that are accepted. docs/trees.md states the same figures."""

from backthrough.errors import InputError

MOST_PLACES = 32  # for children, in a cell that has weights for each
MOST_DEPTH = 100_000
MOST_NODES = 5_000_000  # as written, before merging

TOO_DEEP = f"the structure is deeper than the limit of {MOST_DEPTH:,} levels"


def check_nodes(count: float) -> None:
    if count > MOST_NODES:
        raise InputError(f"The structures have more than the limit of {MOST_NODES:,} nodes.")


def check_arity(arity: int) -> None:
    if not 1 <= arity <= MOST_PLACES:
        raise InputError(
            f"arity must be from 1 to {MOST_PLACES}, not {arity}. A child-sum cell takes any number of children."
        )


def too_many_children(count: int, arity: int) -> str:
    return f"this node has {count:,} children, and the model takes {arity}"
