"""Boosted regression trees as plain arrays, so that a run stores no pickle and needs no library to use them."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.overrides import wrap_torch_function

from backthrough.tasks.records import Arrays, Shapes

LEAF = -1
PREFIX = "tree_"


@dataclass(frozen=True)
class BoostedTrees:
    """The nodes of all trees lie end to end. Each tree adds the value of one of its leaves to one output."""

    roots: NDArray[np.int64]  # (trees,) Each tree's first node.
    outputs: NDArray[np.int64]  # (trees,)
    base: NDArray[np.float64]  # (outputs,) The prediction before any tree.
    feature: NDArray[np.int64]  # (nodes,) The feature that a node tests, or LEAF.
    threshold: NDArray[np.float64]  # (nodes,) A case goes left if its feature is at most this.
    children: NDArray[np.int64]  # (nodes, 2) Left and right, counted from the tree's root.
    value: NDArray[np.float64]  # (nodes,)

    @classmethod
    def of(cls, models: Sequence[Any], counts: Sequence[int]) -> Self:
        """Copy the first `counts` trees for each output of scikit-learn's fitted histogram boosting.

        A regressor has one output, and a classifier has those of its `decision_function`. scikit-learn has
        no public way to its trees, so a test holds these two names to its `predict`.
        """
        kept = zip(models, counts, strict=True)
        chains = [chain for model, count in kept for chain in zip(*model._predictors[:count], strict=True)]
        trees = [tree.nodes for chain in chains for tree in chain]
        nodes = np.concatenate(trees)
        return cls(
            roots=np.cumsum([0, *map(len, trees[:-1])], dtype=np.int64),
            outputs=np.repeat(np.arange(len(chains), dtype=np.int64), list(map(len, chains))),
            base=np.concatenate([model._baseline_prediction.ravel() for model in models]),
            feature=np.where(nodes["is_leaf"], LEAF, nodes["feature_idx"].astype(np.int64)),
            threshold=nodes["num_threshold"].astype(np.float64),
            children=np.stack([nodes["left"], nodes["right"]], axis=1).astype(np.int64),
            value=nodes["value"].astype(np.float64),
        )

    def arrays(self) -> Arrays:
        return {PREFIX + field.name: getattr(self, field.name) for field in fields(self)}

    @staticmethod
    def shapes(outputs: int) -> Shapes:
        flat: Shapes = {PREFIX + field.name: (None,) for field in fields(BoostedTrees)}
        return flat | {f"{PREFIX}base": (outputs,), f"{PREFIX}children": (None, 2)}

    @classmethod
    def restore(cls, arrays: Arrays) -> Self:
        """Undo `arrays`. They may be a stranger's, so every walk from a root must be shown to end."""
        trees = cls(**{field.name: arrays[PREFIX + field.name] for field in fields(cls)})
        for first, end in trees.spans():
            inner = np.flatnonzero(trees.feature[first:end] != LEAF)
            children = trees.children[first:end][inner]
            once_each = np.array_equal(np.sort(children, axis=None), np.arange(1, end - first))
            if not (0 <= first < end and once_each and (children > inner[:, None]).all()):
                raise ValueError("the stored nodes do not form trees")
        return trees

    def spans(self) -> list[tuple[int, int]]:
        """Give each tree's first node, and the node after its last."""
        return list(pairwise([*self.roots.tolist(), len(self.feature)]))

    def predict(self, features: NDArray[np.float32]) -> NDArray[np.float64]:
        """Turn (cases, features), none of them NaN, into (cases, outputs)."""
        columns = np.ascontiguousarray(features.T)
        total = np.repeat(self.base[:, None], len(features), axis=1)
        feature, children, everyone = self.feature.tolist(), self.children.tolist(), np.arange(len(features))
        for root, output in zip(self.roots.tolist(), self.outputs.tolist(), strict=True):
            waiting, added = [(root, everyone)], np.empty(len(features))
            while waiting:
                node, cases = waiting.pop()
                if feature[node] == LEAF:
                    added[cases] = self.value[node]
                elif len(cases):
                    goes_left = columns[feature[node]].take(cases) <= self.threshold[node]
                    left, right = children[node]
                    waiting.append((root + left, cases.compress(goes_left)))
                    waiting.append((root + right, cases.compress(~goes_left)))
            total[output] += added
        return total.T


@wrap_torch_function(lambda x, trees: (x,))
def tree_outputs(x: Tensor, trees: BoostedTrees) -> Tensor:
    """Turn (..., features) into (..., outputs). An export records this as one step."""
    return torch.from_numpy(trees.predict(x.flatten(0, -2).numpy())).reshape(*x.shape[:-1], -1)


def own_threads() -> AbstractContextManager[object]:
    """scikit-learn has an OpenMP runtime of its own, whose threads can crash beside PyTorch's on macOS."""
    import_module("sklearn.ensemble")  # A limit reaches only the libraries that are loaded.
    limit: AbstractContextManager[object] = threadpool_limits(
        1 if sys.platform == "darwin" else torch.get_num_threads(), "openmp"
    )
    return limit
