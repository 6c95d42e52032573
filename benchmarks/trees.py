"""Time a Tree-LSTM's training beside plain PyTorch, and on very deep structures. Prints Markdown tables.

    python benchmarks/trees.py [--avx2] data/trees/sst/train.txt.gz

Run it with nothing else on the machine. `--avx2` holds us and PyTorch to AVX2.
"""

import argparse
import gzip
import sys
import time
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import torch
from timing import hold_to_avx2
from torch import nn

import backthrough as bt
from backthrough.tasks.trees.batches import Batches
from backthrough.tasks.trees.models import TreeNetwork
from backthrough.training.optimisers import AdamW, RowAdagrad

UNITS, BATCH, BATCHES, ROUNDS = 64, 64, 12, 15


class Model(TreeNetwork):
    """This is the network of `compare trees`, with further ways to the state of each node."""

    def __init__(self, forest):
        sizes = {"symbols": len(forest.vocabulary), "width": UNITS, "arity": forest.arity}
        super().__init__("lstm", UNITS, **sizes, outputs=len(forest.classes), dropout=0.3)
        self.weights = list(self.parameters())
        dense = [*self.recursive.parameters(), *self.head.parameters()]
        self.dense, self.rows = AdamW(dense, 1e-3, 0.01), RowAdagrad(self.embedding.weight, 0.1)

    def reference(self, forest):
        with bt.reference():
            return self.loss(forest)

    def binary_steps(self):
        """The cell as one would write it for SST: a leaf has no children's product, and a phrase no word's."""
        cell = self.recursive.cell
        word_weight, word_bias = (torch.cat([w[:UNITS], w[2 * UNITS :]]) for w in cell.from_x.parameters())
        i, f, g, o = cell.from_x.bias.chunk(4)
        phrase_bias = torch.cat([i, f, f, g, o])

        def word(symbols):
            x = self.dropout(self.embedding(symbols))
            i, g, o = nn.functional.linear(x, word_weight, word_bias).chunk(3, 1)
            c = i.sigmoid() * g.tanh()
            return o.sigmoid() * c.tanh(), c

        def phrase(both_h, left_c, right_c):
            i, left, right, g, o = nn.functional.linear(both_h, cell.from_h.weight, phrase_bias).chunk(5, 1)
            c = i.sigmoid() * g.tanh() + left.sigmoid() * left_c + right.sigmoid() * right_c
            return o.sigmoid() * c.tanh(), c

        return word, phrase

    def by_level(self, trees):
        word, phrase = self.binary_steps()
        bounds, children = trees.dag.bounds().tolist(), torch.from_numpy(trees.dag.children)
        h, c = torch.empty(trees.nodes, UNITS), torch.empty(trees.nodes, UNITS)
        h[: bounds[1]], c[: bounds[1]] = word(torch.from_numpy(trees.dag.symbols[: bounds[1]]))
        for start, stop in pairwise(bounds[1:]):
            below = children[2 * (start - bounds[1]) : 2 * (stop - bounds[1])]
            both_h, both_c = (table.index_select(0, below).view(-1, 2 * UNITS) for table in (h, c))
            h[start:stop], c[start:stop] = phrase(both_h, *both_c.chunk(2, 1))
        return self.loss_of(h, trees)

    def by_tree(self, trees):
        """A tree's words, and its targets, are still taken together."""
        word, phrase = self.binary_steps()
        total = 0
        for tree in trees:
            leaves = tree.dag.heights == 0
            h, c = (list(each.split(1)) for each in word(torch.from_numpy(tree.dag.symbols[leaves])))
            for left, right in tree.dag.children.reshape(-1, 2).tolist():
                new_h, new_c = phrase(torch.cat([h[left], h[right]], 1), c[left], c[right])
                h.append(new_h)
                c.append(new_c)
            total = total + len(tree.targets) * self.loss_of(torch.cat(h), tree)
        return total / sum(len(tree.targets) for tree in trees)

    def by_node(self, trees):
        word, phrase = self.binary_steps()

        def visit(tree, node, states):
            if tree.dag.heights[node]:
                first = tree.dag.starts[node]
                left, right = (visit(tree, child, states) for child in tree.dag.children[first : first + 2])
                states[node] = phrase(torch.cat([left[0], right[0]], 1), left[1], right[1])
            else:
                states[node] = word(torch.tensor([tree.dag.symbols[node]]))
            return states[node]

        total = 0
        for tree in trees:
            visit(tree, tree.dag.roots[0], states := [None] * tree.nodes)
            total = total + len(tree.targets) * self.loss_of(torch.cat([h for h, _ in states]), tree)
        return total / sum(len(tree.targets) for tree in trees)

    def update(self, loss):
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        with torch.no_grad():
            self.rows.step(1)
            self.step_dense()

    def step_dense(self):
        self.dense.step(1)


class PlainModel(Model):
    """This network has PyTorch's own classifier, loss and AdamW."""

    def __init__(self, forest):
        super().__init__(forest)
        self.step_dense = torch.optim.AdamW(self.dense.weights, fused=True).step

    def loss_of(self, states, forest):
        logits = self.head(self.dropout(states)).index_select(0, forest.target_nodes)
        return nn.functional.cross_entropy(logits, forest.targets)


def seconds(model, loss, batches):
    start = time.perf_counter()
    for batch in batches:
        model.update(loss(model, batch))
    return (time.perf_counter() - start) / len(batches)


def sentences(path):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        forest = bt.structure.from_brackets(file.read(), lowercase=True)
    batches = np.random.default_rng(0).permutation(len(forest))[: BATCH * BATCHES].reshape(BATCHES, BATCH)
    merged = [forest[batch] for batch in batches]
    trees = [batch.expanded() for batch in merged]
    # Only in the first way are batches put together on the clock.
    ways = {
        "Backthrough": (Model, Model.loss, Batches(forest, batches)),
        "Backthrough, on batches made beforehand": (Model, Model.loss, merged),
        "The same, without merging": (Model, Model.loss, trees),
        "Plain PyTorch, batched by level": (PlainModel, Model.by_level, trees),
        "The same, with our loss and AdamW": (Model, Model.by_level, trees),
    }
    slow = {
        "Backthrough's reference loop": (Model, Model.reference, merged[:4]),
        "Plain PyTorch, one tree at a time, its words at once": (PlainModel, Model.by_tree, [list(trees[0])]),
        "Plain PyTorch, one tree at a time, by recursion": (PlainModel, Model.by_node, [list(trees[0])]),
    }
    weights, losses, timers = Model(forest).state_dict(), [], {}
    for name, (kind, loss, given) in (ways | slow).items():
        (model := kind(forest)).load_state_dict(weights)
        losses.append(loss(model.eval(), given[0]).item())
        timers[name] = partial(seconds, model.train(), loss, given)
    np.testing.assert_allclose(losses, losses[0], rtol=1e-5)

    # The ways take turns, and a multiple is taken within a round, so that a slow spell falls on all alike.
    rounds = [
        {name: timer() for name, timer in timers.items() if name in ways or turn % 5 == 0}
        for turn in range(1 + ROUNDS)
    ][1:]
    print("| | Trees a second | Time, as a multiple |\n|---|---|---|")
    for name in timers:
        own = [each for each in rounds if name in each]
        multiple = median(each[name] / each["Backthrough"] for each in own)
        print(f"| {name} | {BATCH / median(each[name] for each in own):,.0f} | {multiple:.2f} |")
    distinct, every = (sum(np.count_nonzero(each.dag.heights) for each in way) for way in (merged, trees))
    print(f"\nMerging saves {1 - distinct / every:.1%} of a batch's inner nodes.\n")


def nested(depth, children):
    term = "a"
    for _ in range(depth):
        term = ("f", *[term] * children)
    return bt.structure.from_nested([term]).with_targets([0])


def deep_structures():
    shapes = {"60 doublings": (60, 2), **{f"A chain of {10**k:,}": (10**k, 1) for k in (3, 4, 5)}}
    print("| | Nodes as a tree | Milliseconds an update |\n|---|---|---|")
    for name, shape in shapes.items():
        forest = nested(*shape)
        step = partial(seconds, Model(forest), Model.loss, [forest])
        print(f"| {name} | {forest.sizes.item():.3g} | {1e3 * median(step() for _ in range(5)):.1f} |")


if __name__ == "__main__":
    if "--avx2" in sys.argv:
        hold_to_avx2()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sst", help="SST's training trees, in gzip")
    torch.manual_seed(0)
    sentences(parser.parse_args().sst)
    deep_structures()
