"""A fold trains and scores on one split of the structures."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.settings.trees import TreesSettings
from backthrough.structure import Forest
from backthrough.tasks import Arrays, Fold, Outcome, SavedModel
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.optimisers import FROM_SCRATCH, PRETRAINED, with_embeddings
from backthrough.tasks.trees.answers import Numbers, all_scores
from backthrough.tasks.trees.baselines import candidates
from backthrough.tasks.trees.batches import Batches
from backthrough.tasks.trees.models import Model, Network, runnable, target_outputs
from backthrough.tasks.trees.preparation import TreesPreparation


@dataclass
class TreesFold(Fold[TreesSettings, Network, Forest]):
    """The forests are numbered as the models read them. In a regression their targets are the scaled numbers."""

    settings: TreesSettings
    preparation: TreesPreparation
    train: Forest
    validation: Forest
    test: Forest
    blocks: Indices  # Each test structure has one.

    def batches(self, rng: np.random.Generator) -> Batches:
        order = rng.permutation(len(self.train))
        return Batches(self.train, np.array_split(order, updates_an_epoch(self.settings, len(order))))

    def losses(self, model: Network, batch: Forest) -> Iterator[Tensor]:
        yield model.loss(batch)

    def optimizers(self, model: Network) -> list[torch.optim.Optimizer]:
        boost = FROM_SCRATCH if self.preparation.vectors is None else PRETRAINED
        return with_embeddings(model, model.embedding, self.settings, boost)

    def validation_loss(self, model: Model) -> float:
        outputs, targets = target_outputs(model, self.validation), self.validation.targets
        # A class that training lacks has no logit.
        scored = torch.from_numpy(np.flatnonzero(targets.is_floating_point() | (targets.numpy() >= 0)))
        return self.preparation.answers.loss(outputs.T, scored, targets[scored]).item()

    def fit_baseline(self, name: str) -> Arrays:
        metric = self.preparation.answers.overall[0]
        tried = candidates(name, self.train, isinstance(self.preparation.answers, Numbers))
        return min(
            tried, key=lambda model: metric.loss(self._score(model, self.validation)[0][metric.key])
        ).fitted

    def validate(self, model: SavedModel[Network]) -> Outcome:
        return Outcome(validation=self._score(runnable(model), self.validation)[0], fitted=model.fitted)

    def score_test(self, model: SavedModel[Network], validated: Outcome) -> Outcome:
        if not len(self.test):
            return validated
        answers = self.preparation.answers
        test, results = self._score(runnable(model), self.test)
        score = answers.with_blocks(results, self.blocks[self.test.marks.owners()])
        return replace(validated, test=test, score=score, arrays={answers.results_name: results})

    def _score(self, model: Model, forest: Forest) -> tuple[dict[str, float], NDArray[Any]]:
        answers = self.preparation.answers
        results = answers.results(target_outputs(model, forest), forest.targets)
        return all_scores(answers, results, at_root(forest)), results


def updates_an_epoch(settings: TreesSettings, structures: int) -> int:
    if settings.mode == "mini-batch":
        assert settings.batch_size is not None
        return math.ceil(structures / settings.batch_size)
    return structures if settings.mode == "online" else 1


def at_root(forest: Forest) -> Codes:
    """Mark the targets of whole structures."""
    found: Codes = forest.marks.nodes == forest.dag.roots[forest.marks.owners()]
    return found
