"""`predict --nodes` has a row for each occurrence of a node, with columns by which a reader finds it."""

import pandas as pd

from backthrough.structure import Forest
from backthrough.structure.terms import spelled

_LONGEST_SUBTREE = 60


def list_nodes(forest: Forest) -> pd.DataFrame:
    """List the nodes as they are written, parents first. `distinct` is a node's number in the forest."""
    starts, children = forest.dag.starts.tolist(), forest.dag.children.tolist()
    symbols = [None if at < 0 else forest.vocabulary[at] for at in forest.dag.symbols.tolist()]
    subtrees: list[str] = []
    for node, symbol in enumerate(symbols):
        below = [subtrees[child] for child in children[starts[node] : starts[node + 1]][:_LONGEST_SUBTREE]]
        text = " ".join(below) if symbol is None else symbol
        if symbol is not None and below:
            text = f"{spelled(symbol)}({','.join(below)})"
        subtrees.append(text if len(text) <= _LONGEST_SUBTREE else text[: _LONGEST_SUBTREE - 1] + "…")

    rows = []
    for structure, root in enumerate(forest.dag.roots.tolist(), 1):
        pending, number = [(root, 0)], 0
        while pending:
            node, parent = pending.pop()
            rows.append((structure, number := number + 1, parent, symbols[node] or "", subtrees[node], node))
            pending += [(child, number) for child in reversed(children[starts[node] : starts[node + 1]])]
    return pd.DataFrame(rows, columns=["structure", "node", "parent", "symbol", "subtree", "distinct"])


def by_word(nodes: pd.DataFrame, numbers: list[int]) -> pd.DataFrame:
    """Number the nodes and their parents as CoNLL-U does, and put them in the order of the sentence."""
    words = pd.Series(numbers)
    parents = words.to_numpy()[nodes.index - nodes["node"] + nodes["parent"]] * (nodes["parent"] > 0)
    return nodes.assign(node=words, parent=parents).sort_values(["structure", "node"], ignore_index=True)
