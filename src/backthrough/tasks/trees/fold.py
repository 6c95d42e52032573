"""Training and scoring on one split of the structures."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.settings.trees import TreesSettings
from backthrough.stats import score_losses
from backthrough.structure import Forest
from backthrough.tasks import Arrays, Fold, Outcome, SavedModel
from backthrough.tasks.shared.optimisers import with_embeddings
from backthrough.tasks.trees.baselines import bag_regressions, majority
from backthrough.tasks.trees.batches import Batches
from backthrough.tasks.trees.models import Classifier, Network, classifier, target_logits
from backthrough.tasks.trees.preparation import TreesPreparation


@dataclass
class TreesFold(Fold[TreesSettings, Network, Forest]):
    settings: TreesSettings
    preparation: TreesPreparation
    train: Forest
    validation: Forest
    test: Forest

    def batches(self, rng: np.random.Generator) -> Batches:
        order = rng.permutation(len(self.train))
        return Batches(self.train, np.array_split(order, updates_an_epoch(self.settings, self.train)))

    def losses(self, model: Network, batch: Forest) -> Iterator[Tensor]:
        yield model.loss(batch)

    def optimizers(self, model: Network) -> list[torch.optim.Optimizer]:
        return with_embeddings(model, model.embedding, self.settings)

    def validation_loss(self, model: Classifier) -> float:
        logits, targets = target_logits(model, self.validation), self.validation.targets
        return torch.nn.functional.cross_entropy(logits, targets).item()

    def fit_baseline(self, name: str) -> Arrays:
        tried = [majority(self.train)] if name == "majority" else bag_regressions(self.train)
        return max(tried, key=lambda model: _score(model, self.validation)[0]["accuracy"]).fitted

    def validate(self, model: SavedModel[Network]) -> Outcome:
        return Outcome(validation=_score(classifier(model), self.validation)[0], fitted=model.fitted)

    def score_test(self, model: SavedModel[Network], validated: Outcome) -> Outcome:
        test, hits = _score(classifier(model), self.test)
        # Copies of one structure share a block.
        _, first, copy_of = np.unique(self.test.dag.roots, return_index=True, return_inverse=True)
        score = score_losses(hits, first[copy_of][self.test.marks.owners()])
        return replace(validated, test=test, score=score, arrays={"hits": hits})


def updates_an_epoch(settings: TreesSettings, train: Forest) -> int:
    if settings.mode == "mini-batch":
        assert settings.batch_size is not None
        return math.ceil(len(train) / settings.batch_size)
    return len(train) if settings.mode == "online" else 1


def at_root(forest: Forest) -> NDArray[np.bool_]:
    """Which targets are those of whole structures."""
    found: NDArray[np.bool_] = forest.marks.nodes == forest.dag.roots[forest.marks.owners()]
    return found


def _score(model: Classifier, forest: Forest) -> tuple[dict[str, float], NDArray[np.bool_]]:
    hits = (target_logits(model, forest).argmax(1) == forest.targets).numpy()
    roots = hits[at_root(forest)]
    return {
        "accuracy": float(hits.mean()),
        "root_accuracy": float(roots.mean()) if len(roots) else math.nan,
    }, hits
