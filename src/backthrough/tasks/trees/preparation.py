"""A run knows its symbols and its kind of answer, and predicts with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.settings.trees import TreesSettings
from backthrough.structure import LRAAM, Forest
from backthrough.structure.dag import UNSEEN
from backthrough.structure.limits import MOST_PLACES, check_nodes
from backthrough.structure.recursive import load_tree_cell
from backthrough.tasks import CellClass, Preparation, SavedModel, Shapes
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.targets import Classes, Numbers
from backthrough.tasks.shared.words.pretrained import check_vectors
from backthrough.tasks.trees.baselines import BASELINES, Job
from backthrough.tasks.trees.models import EmbeddedForest, TreeNetwork, in_parts
from backthrough.tasks.trees.nodes import by_word, list_nodes
from backthrough.tasks.trees.reading import Source, read_source
from backthrough.tasks.trees.vectors import SymbolVectors
from backthrough.wording import counted, listed, quoted


@dataclass(frozen=True)
class TreesPreparation(Preparation[TreesSettings, TreeNetwork]):
    predict_options: ClassVar[tuple[str, ...]] = ("nodes",)
    baselines = BASELINES

    vocabulary: list[str]  # These two are the training part's.
    target: Classes | Numbers
    arity: int  # A cell with places for children has this many.
    groups: bool = False  # It was trained on wider nodes, whose children it read in groups.
    vectors: SymbolVectors | None = None

    def check(self) -> None:
        if not 2 * self.groups <= self.arity <= MOST_PLACES:
            raise ValueError("no run has cells of so many children")
        if self.vectors:
            check_vectors(**vars(self.vectors.pretrained), width=self.settings.embedding)

    @property
    def job(self) -> Job:
        return Job(len(self.vocabulary), self.target)

    def fitted_shapes(self) -> Shapes:
        return super().fitted_shapes() | {"interval": (2,)}

    @staticmethod
    def load_cell(spec: str | type) -> CellClass:
        return LRAAM if spec in ("lraam", LRAAM) else load_tree_cell(spec, ["lraam"])

    def build(self, cell: CellClass, hidden: int) -> TreeNetwork:
        symbols, outputs = len(self.vocabulary), self.target.outputs
        return TreeNetwork(cell, hidden, self.settings, symbols=symbols, arity=self.arity, outputs=outputs)

    def encoded(self, forest: Forest) -> Forest:
        """Number a forest's symbols and classes as the models do."""
        classes = self.target.names if isinstance(self.target, Classes) else None
        if self.vectors is None:
            return forest.recoded(self.vocabulary, classes)
        known = forest.recoded([*self.vocabulary, *self._unseen(forest)], classes)
        vectors = torch.from_numpy(self.vectors.of(known.vocabulary))
        return EmbeddedForest(known.vocabulary, known.classes, known.dag, known.marks, vectors)

    def answerer(self, model: SavedModel[TreeNetwork]) -> Callable[[Forest, Tensor], Floats]:
        """Make a model of any kind ready to answer at some nodes of an `encoded` forest."""
        if model.kind == "blend":
            members = list(map(self.answerer, model.members))
            return lambda forest, nodes: self.target.blended(
                model.fitted, [each(forest, nodes) for each in members]
            )
        run = model.network or self.baseline(model.name).predictor(self.job, model.fitted)
        return lambda forest, nodes: self.target.answers(run(forest, nodes).cpu().numpy())

    def predict(self, data: object, model: SavedModel[TreeNetwork], options: PredictOptions) -> pd.DataFrame:
        """Give a row for each structure, or for each node, with its answer and its number of unseen symbols."""
        if options.replay:
            raise InputError(
                "--replay is for series and events. To predict at every node of a tree, give --nodes."
            )
        arity = model.network.recursive.arity if model.network and not self.groups else None
        source = read_source(data, self.settings, options, labelled=False, arity=arity)
        given = source.forest
        if arity is not None and given.arity > arity:
            raise InputError(f"A node has {given.arity:,} children, and {model.name} was trained on {arity}.")
        if given is not data and self.settings.outcome is None:
            self._check_brackets(source)

        if options.nodes:
            check_nodes(float(given.sizes.sum()))
        run, frames, answers, done = self.answerer(model), [], [], 0
        for part, own in zip(in_parts(self.encoded(given)), in_parts(given), strict=True):
            frame = list_nodes(own) if options.nodes else _list_roots(own)
            nodes, symbols = frame.pop("distinct").to_numpy(copy=True), part.dag.symbols
            answers.append(run(part, torch.from_numpy(nodes)))
            unseen = part.dag.totals((symbols == UNSEEN) | (symbols >= len(self.vocabulary)))[nodes]
            frames.append(frame.assign(structure=frame["structure"] + done, unseen=unseen))
            done += len(part)
        cases = pd.concat(frames, ignore_index=True)
        counts = cases.pop("unseen")
        columns: dict[str, Any] = {} if options.nodes or source.terms is None else {"term": source.terms}
        columns |= self.target.columns(np.concatenate(answers), model.fitted)
        columns["unseen"] = counts.astype(np.int64) if counts.max() < 2**53 else counts
        predictions = pd.concat([cases, pd.DataFrame(columns)], axis=1)
        if options.nodes and source.word_numbers is not None:
            predictions = by_word(predictions, source.word_numbers)
        predictions.attrs["notes"] = [*source.notes, *self.note_unseen(given, "structure")]
        return predictions

    def _check_brackets(self, source: Source) -> None:
        """Refuse brackets that seem to lack their tags, as the first word of each would be taken for one."""
        tags = source.forest.classes
        if isinstance(self.target, Classes):
            fit, wanted = bool(set(tags) & set(self.target.names)), "this run's classes"
        else:
            fit, wanted = bool(np.isfinite(source.numbers(self.settings)[0]).any()), "numbers"
        if tags and not fit:
            raise InputError(
                f"The brackets begin with {listed(map(quoted, tags), 3)}, which are not {wanted}. "
                "Begin each with _ if its target is not known, as in (_ (_ good) (_ film))."
            )

    def note_unseen(self, forest: Forest, noun: str) -> list[str]:
        """Write a sentence on the symbols that training did not have, if there are any."""
        if not (unseen := self._unseen(forest)):
            return []
        affected = int(forest.recoded(self.vocabulary).unseen.count_nonzero())
        reading = "zeros" if self.vectors is None else "its pretrained vector, if it has one"
        return [
            f"Training did not have {counted(len(unseen), 'symbol')}, found in {counted(affected, noun)}: "
            f"{listed(map(quoted, unseen), 3)}. Such a symbol reads as {reading}."
        ]

    def _unseen(self, forest: Forest) -> list[str]:
        return sorted(set(symbols_of(forest)) - set(self.vocabulary))


def symbols_of(forest: Forest) -> list[str]:
    return [forest.vocabulary[place] for place in forest.symbols.tolist()]


def _list_roots(forest: Forest) -> pd.DataFrame:
    return pd.DataFrame({"structure": np.arange(1, len(forest) + 1), "distinct": forest.dag.roots})
