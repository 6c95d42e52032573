"""The symbols and classes that a run knows, and prediction with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import pandas as pd
import torch

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.settings.trees import TreesSettings
from backthrough.structure import LRAAM, Forest
from backthrough.structure.limits import MOST_PLACES
from backthrough.structure.recursive import load_tree_cell
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes
from backthrough.tasks.trees.models import Network, classifier, in_parts
from backthrough.tasks.trees.reading import read_source
from backthrough.wording import counted, listed, quoted


@dataclass(frozen=True)
class TreesPreparation(Preparation[TreesSettings, Network]):
    vocabulary: list[str]  # these two are the training part's
    classes: list[str]
    arity: int

    def save(self) -> tuple[Mapping[str, object], Arrays]:
        return {"vocabulary": self.vocabulary, "classes": self.classes, "arity": self.arity}, {}

    @classmethod
    def restore(cls, settings: TreesSettings, values: Mapping[str, object], arrays: Arrays) -> Self:
        vocabulary, classes = (msgspec.convert(values[name], list[str]) for name in ("vocabulary", "classes"))
        arity = msgspec.convert(values["arity"], Annotated[int, msgspec.Meta(ge=0, le=MOST_PLACES)])
        return cls(settings, vocabulary, classes, arity)

    def fitted_shapes(self) -> Shapes:
        return {"weights": (len(self.vocabulary) + 2, len(self.classes)), "shares": (len(self.classes),)}

    @staticmethod
    def load_cell(spec: str | type) -> CellClass:
        return LRAAM if spec in ("lraam", LRAAM) else load_tree_cell(spec, ["lraam"])

    def build(self, cell: CellClass, hidden: int) -> Network:
        sizes = len(self.vocabulary), self.settings.embedding, hidden, self.arity, len(self.classes)
        return Network(cell, *sizes, self.settings.dropout or 0.0)

    def predict(self, data: object, model: SavedModel[Network], options: PredictOptions) -> pd.DataFrame:
        """Each structure's likeliest class, every class's probability, and its number of unseen symbols."""
        source = read_source(data, self.settings, options, labelled=False, arity=self.arity)
        given = source.forest
        if given.classes and given is not data and not set(given.classes) & set(self.classes):
            raise InputError(
                f"The brackets begin with {listed(map(quoted, given.classes), 3)}, which are not this run's "
                "classes. Begin each with _ if its target is not known, as in (_ (_ good) (_ film))."
            )
        forest = given.recoded(self.vocabulary)
        classify = classifier(model)
        chances = torch.cat([classify(part, part.roots) for part in in_parts(forest)]).softmax(1).numpy()

        cases: dict[str, Any] = {"structure": np.arange(1, len(forest) + 1)}
        cases |= {} if source.terms is None else {"term": source.terms}
        cases["prediction"] = [self.classes[code] for code in chances.argmax(1)]
        cases |= {f"p({name})": column for name, column in zip(self.classes, chances.T, strict=True)}
        unseen = forest.unseen.numpy()
        cases["unseen"] = unseen.astype(np.int64) if unseen.max() < 2**53 else unseen
        predictions = pd.DataFrame(cases)
        predictions.attrs["notes"] = [*source.notes, *self.note_unseen(given, "structure")]
        return predictions

    def note_unseen(self, forest: Forest, noun: str) -> list[str]:
        """A sentence on the symbols that training did not have, if there are any."""
        unseen = sorted(set(symbols_of(forest)) - set(self.vocabulary))
        if not unseen:
            return []
        affected = int(forest.recoded(self.vocabulary).unseen.count_nonzero())
        return [
            f"Training did not have {counted(len(unseen), 'symbol')}, found in {counted(affected, noun)}: "
            f"{listed(map(quoted, unseen), 3)}. Such a symbol reads as zeros."
        ]


def symbols_of(forest: Forest) -> list[str]:
    return [forest.vocabulary[place] for place in forest.symbols.tolist()]
