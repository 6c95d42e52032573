"""The report's charts for trees show what merging saves, and the score and the gradient by depth."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from backthrough.figures import Figure, Lines, Section, Table
from backthrough.structure import LRAAM, Forest
from backthrough.structure.recursive import states_by_level
from backthrough.tasks import Fit, Results
from backthrough.tasks.shared.target_charts import against_truth, handed_over
from backthrough.tasks.shared.targets import Classes, Numbers
from backthrough.tasks.trees.fold import TreesFold
from backthrough.tasks.trees.models import TreeNetwork
from backthrough.tasks.trees.pool import Pool

_FEWEST_TARGETS = 30  # in a point of the score by depth
_MOST_POINTS = 200
_GRADIENT_NODES = 20_000
_SAMPLED_BATCHES = 50


def sections(results: Results[TreeNetwork], split: TreesFold, tests: list[Pool]) -> list[Section]:
    """`split` is the fold whose models are saved, and `tests` holds every fold's test part."""
    figures = [_by_depth(results, split.target, tests), *_gradients(results, split.validation)]
    chosen = against_truth(
        split.target, _cases(handed_over(results), tests), split.settings.outcome or "target"
    )
    absent = ["lraam has no gradient by distance, as its training passes none down a structure."]
    return [
        Section(title="Predictions", figures=[chosen]),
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
            rows.append((scope, count, round(distinct), count / round(distinct)))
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


def _cases(fits: Sequence[Fit], tests: list[Pool]) -> pd.DataFrame:
    """List the test targets of some fits, with the depth of each one's subtree."""
    return pd.concat(
        pd.DataFrame(
            {
                "model": fit.name,
                "true": test.truth,
                "predicted": fit.outcome.arrays["predicted"],
                "depth": _depths(test),
            }
        )
        for fit in fits
        for test in [tests[fit.fold]]
        if fit.outcome
    )


def _depths(pool: Pool) -> NDArray[Any]:
    return pool.forest.dag.heights[pool.forest.marks.nodes]


def _by_depth(results: Results[TreeNetwork], target: Classes | Numbers, tests: list[Pool]) -> Lines:
    depths, metric = np.concatenate([*map(_depths, tests)]), target.metrics[0]
    fewest = max(_FEWEST_TARGETS, len(depths) // _MOST_POINTS**2)
    starts, gathered = [], fewest
    for depth, count in zip(*np.unique(depths, return_counts=True), strict=True):
        if gathered >= fewest:
            starts.append(depth)
            gathered = 0
        gathered += count
    starts = starts[:-1] if gathered < fewest and len(starts) > 1 else starts
    targets = np.bincount(np.searchsorted(starts, depths, "right") - 1)
    lines = []
    for name in results.names:
        cases = _cases(results.of(name), tests)
        points, true, said = (
            np.searchsorted(starts, cases["depth"], "right") - 1,
            *cases[["true", "predicted"]].to_numpy().T,
        )
        scores = [
            target.pooled(true[own], said[own]) if (own := points == at).any() else np.nan
            for at in range(len(starts))
        ]
        lines.append(pd.DataFrame({"model": name, "depth": starts, metric.key: scores, "targets": targets}))
    return Lines(
        name=f"{metric.key}-by-depth",
        title=f"{metric.label[0].upper()}{metric.label[1:]} by the depth of the subtree",
        note="A leaf has depth 0. A cell that stays ahead of the bag of symbols as subtrees deepen is using "
        "their structure. A depth with few test targets is pooled with the next, so that a point has "
        f"{targets.min():,} or more. Lines pool the seeds.",
        data=pd.concat(lines),
        x="depth",
        y=metric.key,
        by="model",
        x_title="Depth of the subtree",
        y_title=f"Test {metric.label}",
    )


def _gradients(results: Results[TreeNetwork], validation: Forest) -> list[Figure]:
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
        note="How much the root's number, or its preference for its likeliest class, depends on the state of a node "
        "that far below it: the median over the nodes of some validation structures, with quartiles. Where a line "
        "has fallen by several powers of ten, a target at the root teaches the cell little.",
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


def gradient_by_depth(network: TreeNetwork, trees: Forest) -> pd.DataFrame:
    """Give the norm of d(the root's preference)/d(a node's states), in float64. `trees` must share no node."""
    network = copy.deepcopy(network).double()
    cell = network.recursive.cell
    read, number = network.within_arity(trees, torch.arange(trees.nodes))
    with torch.enable_grad():
        x = network.inputs(read).detach().requires_grad_()
        outputs, states = states_by_level(cell, read, x)
        answers = network.head(outputs[read.roots])
        preference = answers if answers.shape[1] == 1 else answers.topk(2).values.diff()
        gradients = torch.autograd.grad(preference.sum(), states, materialize_grads=True)
    count = len(cell.states)
    table = torch.cat([torch.cat(gradients[k::count]) for k in range(count)], 1)[number]
    largest = table.abs().amax(1, keepdim=True)  # the squares would underflow long before the gradient
    logs = (largest[:, 0].log10() + (table / largest).norm(dim=1).log10()).nan_to_num(-400).numpy()
    rows = [
        (depth, *np.quantile(logs[nodes], [0.5, 0.25, 0.75]))
        for depth, (nodes, _) in enumerate(trees.dag.occurrences())
    ]
    frame = pd.DataFrame(rows, columns=["depth", "log10", "q25", "q75"])
    return frame[frame["q25"] > -300]  # below that, float64 itself gives out
