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
_WALKS = 2**15  # So many walks of a case down a tree stay in the cache.
_STRIDE = 3  # Walks that have ended are dropped after so many levels.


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
        if self.feature.max() >= features.shape[1]:
            raise ValueError("the stored trees test a feature that the data lacks")
        # A leaf is both of its own children, so a walk that has ended can go on.
        first = np.repeat(self.roots, np.diff(self.roots, append=len(self.feature)))[:, None]
        leaves = np.flatnonzero(self.feature == LEAF)
        children = first + self.children
        children[leaves] = leaves[:, None]
        total, size = np.tile(self.base, (len(features), 1)), max(_WALKS // len(self.roots), 1)
        for start in range(0, len(features), size):
            some = total[start : start + size]
            places = np.arange(len(some))[:, None] * len(self.base) + self.outputs
            values = self.value.take(self._leaves(features[start : start + size], children))
            some += np.bincount(places.ravel(), values, some.size).reshape(some.shape)
        return total

    def _leaves(self, features: NDArray[np.float32], children: NDArray[np.int64]) -> NDArray[np.int64]:
        """Walk every case down every tree at once, and give the (cases · trees,) nodes at which they end."""
        ends = nodes = np.tile(self.roots, len(features))
        rows = np.repeat(np.arange(len(features)) * features.shape[1], len(self.roots))
        values, walking = features.astype(np.float64).ravel(), np.arange(len(ends))
        while len(walking):
            for _ in range(_STRIDE):
                goes_right = values.take(rows + self.feature.take(nodes)) > self.threshold.take(nodes)
                nodes = children.take(2 * nodes + goes_right)
            ends[walking] = nodes
            going = np.flatnonzero(self.feature.take(nodes) != LEAF)
            walking, nodes, rows = walking.take(going), nodes.take(going), rows.take(going)
        return ends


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
