"""A fold trains and scores on one split of the structures."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backthrough.settings.trees import TreesSettings
from backthrough.structure import Forest
from backthrough.tasks import Arrays, SavedModel
from backthrough.tasks.shared.arrays import Codes, Floats, Indices
from backthrough.tasks.shared.optimisers import FROM_SCRATCH, PRETRAINED, with_embeddings
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.target_fold import Part, TargetFold, widened
from backthrough.tasks.shared.targets import Classes, Numbers, Truth
from backthrough.tasks.trees.batches import Batches
from backthrough.tasks.trees.models import TreeNetwork, in_parts, mean_loss
from backthrough.tasks.trees.pool import Pool
from backthrough.tasks.trees.preparation import TreesPreparation
from backthrough.training.optimisers import Optimiser


class TreesFold(TargetFold[TreesSettings, TreeNetwork, Forest]):
    """The forests are numbered as the models read them. In a regression their targets are the scaled numbers."""

    preparation: TreesPreparation
    train: Forest
    validation: Forest

    def __init__(self, preparation: TreesPreparation, pool: Pool, split: Split, blocks: Indices) -> None:
        self.settings = preparation.settings
        self.preparation = preparation
        self.classes = list(pool.forest.classes)
        parts = [pool[rows] for rows in split]
        self.train, self.validation, self.test = map(self._encoded, parts)
        self._truths = {
            name: Truth(part.truth, blocks[rows][part.forest.marks.owners()])
            for name, part, rows in zip(split._fields[1:], parts[1:], split[1:], strict=True)
        }

    def _encoded(self, pool: Pool) -> Forest:
        forest, target = self.preparation.encoded(pool.forest), self.preparation.target
        if isinstance(target, Classes):
            return forest
        scaled: Any = target.scaled(pool.truth)
        return replace(forest, classes=(), marks=forest.marks._replace(codes=scaled))

    def batches(self, rng: np.random.Generator) -> Batches:
        order = rng.permutation(len(self.train))
        return Batches(self.train, np.array_split(order, updates_an_epoch(self.settings, len(order))))

    def losses(self, model: TreeNetwork, batch: Forest) -> Iterator[Tensor]:
        yield model.loss(batch)

    def optimisers(self, model: TreeNetwork) -> list[Optimiser]:
        boost = FROM_SCRATCH if self.preparation.vectors is None else PRETRAINED
        return with_embeddings(model, model.embedding, self.settings, boost)

    def validation_loss(self, model: TreeNetwork) -> float:
        outputs = torch.cat([model(part, part.target_nodes).cpu() for part in in_parts(self.validation)])
        targets = self.validation.targets
        # A class that training lacks has no logit.
        scored = torch.from_numpy(np.flatnonzero(targets.is_floating_point() | (targets.numpy() >= 0)))
        return mean_loss(outputs.T, scored, targets[scored]).item()

    @property
    def target(self) -> Classes | Numbers:
        own = self.preparation.target
        return Classes(self.classes) if isinstance(own, Classes) else own

    def truth(self, part: Part) -> Truth:
        return self._truths[part]

    def answers(self, model: SavedModel[TreeNetwork], part: Part) -> Floats:
        run, own = self.preparation.answerer(model), self.preparation.target
        found = np.concatenate([run(some, some.target_nodes) for some in in_parts(getattr(self, part))])
        if isinstance(own, Numbers):
            return found
        return widened(found, np.array([*map(self.classes.index, own.names)]), len(self.classes))

    def scores(self, part: Part, answers: Floats, fitted: Arrays) -> dict[str, float]:
        """Add the first metric of the whole structures."""
        target, roots = self.target, at_root(getattr(self, part))
        whole = (
            target.pooled(self.truth(part).values[roots], target.predicted(answers[roots]))
            if roots.any()
            else math.nan
        )
        return super().scores(part, answers, fitted) | {f"root_{target.metrics[0].key}": whole}


def updates_an_epoch(settings: TreesSettings, structures: int) -> int:
    if settings.mode == "mini-batch":
        assert settings.batch_size is not None
        return math.ceil(structures / settings.batch_size)
    return structures if settings.mode == "online" else 1


def at_root(forest: Forest) -> Codes:
    """Mark the targets of whole structures."""
    found: Codes = forest.marks.nodes == forest.dag.roots[forest.marks.owners()]
    return found
