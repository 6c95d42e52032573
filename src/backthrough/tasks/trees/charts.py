"""The report's charts for trees: what merging saves, and accuracy and gradient by depth."""

import copy

import numpy as np
import pandas as pd
import torch

from backthrough.figures import Figure, Lines, Section, Table
from backthrough.structure import LRAAM, Forest
from backthrough.structure.recursive import states_by_level
from backthrough.tasks import Results
from backthrough.tasks.trees.fold import TreesFold
from backthrough.tasks.trees.models import Network

_FEWEST_TARGETS = 30  # in a point of accuracy by depth
_MOST_POINTS = 200
_GRADIENT_NODES = 20_000
_SAMPLED_BATCHES = 50


def sections(results: Results[Network], split: TreesFold) -> list[Section]:
    figures = [_accuracy(results, split.test), *_gradients(results, split.validation)]
    absent = ["lraam has no gradient by distance, as its training passes none down a structure."]
    return [
        Section(title="By depth", paragraphs=absent if "lraam" in results.cells else [], figures=figures),
        Section(title="Sharing", figures=[_sharing(split)]),
    ]


def _sharing(split: TreesFold) -> Table:
    train, rng = split.train, np.random.default_rng(0)
    batches = split.batches(rng)[:_SAMPLED_BATCHES] if split.settings.mode == "mini-batch" else []
    scopes = {
        "Each structure (online)": [train[at] for at in rng.permutation(len(train))[: 4 * _SAMPLED_BATCHES]],
        f"Each mini-batch of {split.settings.batch_size}": list(batches),
        "All training data (batch)": [train],
    }
    rows = []
    for scope, forests in scopes.items():
        if forests:
            as_trees = np.mean([float(forest.sizes.sum()) for forest in forests])
            distinct = np.mean([forest.nodes for forest in forests])
            count = round(as_trees) if as_trees < 2**53 else as_trees  # A deep DAG's may be infinite.
            rows.append((scope, count, round(distinct), as_trees / distinct))
    return Table(
        name="sharing",
        title="What merging identical subtrees saves",
        note="A distinct node is visited once forwards and once backwards, however often it occurs. The "
        "sharing factor is the ratio of the two counts. `--mode` chooses what is merged. Counts are means "
        "over a sample.",
        data=pd.DataFrame(
            rows, columns=["Merged within", "Nodes as trees", "Distinct nodes", "Sharing factor"]
        ),
    )


def _accuracy(results: Results[Network], test: Forest) -> Lines:
    depths = test.dag.heights[test.marks.nodes]
    fewest = max(_FEWEST_TARGETS, len(depths) // _MOST_POINTS**2)
    starts, gathered = [], fewest
    for depth, count in zip(*np.unique(depths, return_counts=True), strict=True):
        if gathered >= fewest:
            starts.append(depth)
            gathered = 0
        gathered += count
    starts = starts[:-1] if gathered < fewest and len(starts) > 1 else starts
    point = np.searchsorted(starts, depths, "right") - 1
    targets = np.bincount(point)
    lines = []
    for name in results.names:
        hits = np.mean([fit.outcome.arrays["hits"] for fit in results.of(name) if fit.outcome], 0)
        accuracy = np.bincount(point, hits) / targets
        lines.append(pd.DataFrame({"model": name, "depth": starts, "accuracy": accuracy, "targets": targets}))
    return Lines(
        name="accuracy-by-depth",
        title="Accuracy by the depth of the subtree",
        note="A leaf has depth 0. A cell that stays above the bag of symbols as subtrees deepen is using "
        "their structure. A depth with few test targets is pooled with the next, so that a point has "
        f"{targets.min():,} or more. Lines are means over seeds.",
        data=pd.concat(lines),
        x="depth",
        y="accuracy",
        by="model",
        x_title="Depth of the subtree",
        y_title="Test accuracy",
    )


def _gradients(results: Results[Network], validation: Forest) -> list[Figure]:
    sizes = validation.sizes.numpy()
    small = np.random.default_rng(0).permutation(np.flatnonzero(sizes <= _GRADIENT_NODES))
    trees = validation[small[np.cumsum(sizes[small]) <= _GRADIENT_NODES]].expanded()
    networks = {name: results.load(name).network for name in results.cells}
    curves = [
        gradient_by_depth(network, trees).assign(model=name)
        for name, network in networks.items()
        if network and len(trees) and not isinstance(network.recursive, LRAAM)
    ]
    if not curves:
        return []
    chart = Lines(
        name="gradient-by-depth",
        title="Gradient by distance from the root",
        note="How much the root's preference for its likeliest class depends on the state of a node that far "
        "below it: the median over the nodes of some validation structures, with quartiles. Where a line has "
        "fallen by several powers of ten, a target at the root teaches the cell little.",
        data=pd.concat(curves),
        x="depth",
        y="log10",
        low="q25",
        high="q75",
        by="model",
        x_title="Levels below the root",
        y_title="log10 of the gradient's norm",
    )
    return [chart]


def gradient_by_depth(network: Network, trees: Forest) -> pd.DataFrame:
    """The norm of d(the root's margin)/d(a node's states), in float64. `trees` must share no node."""
    network = copy.deepcopy(network).double()
    cell = network.recursive.cell
    with torch.enable_grad():
        x = network.inputs(trees).detach().requires_grad_()
        outputs, states = states_by_level(cell, trees, x)
        first, second = network.head(outputs[trees.roots]).topk(2).values.T
        gradients = torch.autograd.grad((first - second).sum(), states, materialize_grads=True)
    count = len(cell.states)
    table = torch.cat([torch.cat(gradients[k::count]) for k in range(count)], 1)
    largest = table.abs().amax(1, keepdim=True)  # the squares would underflow long before the gradient
    logs = (largest[:, 0].log10() + (table / largest).norm(dim=1).log10()).nan_to_num(-400).numpy()
    rows = [
        (depth, *np.quantile(logs[nodes], [0.5, 0.25, 0.75]))
        for depth, (nodes, _) in enumerate(trees.dag.occurrences())
    ]
    frame = pd.DataFrame(rows, columns=["depth", "log10", "q25", "q75"])
    return frame[frame["q25"] > -300]  # below that, float64 itself gives out
