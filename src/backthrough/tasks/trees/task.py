"""A user's structures, read and split."""

import math
from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.trees import TreesSettings
from backthrough.stats import Metric
from backthrough.structure import Forest
from backthrough.tasks import Results, Task
from backthrough.tasks.shared.optimisers import WITH_EMBEDDINGS
from backthrough.tasks.shared.splits import draw_parts
from backthrough.tasks.trees import charts
from backthrough.tasks.trees.baselines import BASELINES
from backthrough.tasks.trees.fold import TreesFold, at_root, updates_an_epoch
from backthrough.tasks.trees.models import Network
from backthrough.tasks.trees.preparation import TreesPreparation, symbols_of
from backthrough.tasks.trees.reading import read_source
from backthrough.wording import counted, listed, quoted

MOST_CLASSES = 200
MANY_SYMBOLS = 1000  # from here on they are like words: most are rare, and a model can learn them by heart

_ACCURACY = Metric("accuracy", "accuracy", higher_is_better=True)
_ROOT_ACCURACY = Metric("root_accuracy", "root accuracy", higher_is_better=True)
_LRAAM = "The LRAAM instead had fixed embeddings, a reconstruction loss, and gradients of one step. "
_MODES = {
    "mini-batch": "Identical subtrees were merged within each batch.",
    "batch": "The training part was one DAG, and there was one update an epoch.",
    "online": "There was an update after each structure.",
}


class TreesTask(Task[TreesSettings, Network, Forest]):
    preparation_class = TreesPreparation
    baselines = BASELINES
    trivial = ("majority",)
    loss_name = "cross-entropy"
    optimiser = WITH_EMBEDDINGS

    def __init__(self, data: object, settings: TreesSettings) -> None:
        self.settings, self.notes = settings, []
        given = {"train": data, "validation": settings.validation, "test": settings.test}
        parts = self._split(
            {part: self._read(source) for part, source in given.items() if source is not None}
        )
        train = parts["train"]
        arity = max(forest.arity for forest in parts.values())
        vocabulary, classes = symbols_of(train), _classes(train)
        if not vocabulary:
            raise InputError("No node has a symbol. Give the leaves one, even if it is the same for all.")
        self.settings = _with_defaults(settings, train)
        preparation = TreesPreparation(self.settings, vocabulary, classes, arity)
        known = {part: forest.recoded(vocabulary, classes) for part, forest in parts.items()}
        self.split = TreesFold(self.settings, preparation, known["train"], known["validation"], known["test"])
        self.roots_only = all(at_root(forest).all() for forest in parts.values())
        self.metrics = (_ACCURACY,) if self.roots_only else (_ACCURACY, _ROOT_ACCURACY)

        self.notes += [f"{self._sizes()}.", f"The classes are {listed(map(quoted, classes), 12)}."]
        for part in ("validation", "test"):
            self.notes += preparation.note_unseen(parts[part], f"{part} structure")
            strange = known[part].marks.codes < 0
            if strange.all():
                names = listed(map(quoted, parts[part].classes))
                raise InputError(
                    f"No {part} target is a class that training has. The {part} data has {names}."
                )
            if strange.any():
                count = counted(int(strange.sum()), f"{part} target")
                self.notes.append(f"Counted as missed {count} of a class that training does not have.")

    def _read(self, data: object) -> Forest:
        source = read_source(data, self.settings, self.settings, labelled=True)
        forest = source.forest
        self.notes += source.notes
        if (forest.marks.codes < 0).any():
            raise InputError("The forest was recoded to classes that lack some of its targets.")
        marked = np.flatnonzero(forest.marks.counts())
        if not len(marked):
            raise InputError(
                "No structure has a target. Begin brackets with theirs, or use Forest.with_targets."
            )
        if len(marked) == len(forest):
            return forest
        self.notes.append(f"Left out {counted(len(forest) - len(marked), 'structure')} with no target.")
        return forest[marked]

    def _split(self, parts: dict[str, Forest]) -> dict[str, Forest]:
        """Draw the parts that were not given. Copies of a structure stay together."""
        missing = [part for part in ("validation", "test") if part not in parts]
        if not missing:
            return parts
        pool = parts["train"]
        distinct, copy_of = np.unique(pool.dag.roots, return_inverse=True)
        if len(distinct) <= len(missing):
            raise InputError(
                f"{counted(len(distinct), 'distinct structure')} cannot be split for training, validation "
                "and test."
            )
        ranks = np.random.default_rng(0).permutation(len(distinct))[copy_of]
        drawn = draw_parts(ranks, missing, "distinct structure", self.notes)
        return parts | {part: pool[chosen] for part, chosen in drawn.items()}

    def _sizes(self) -> str:
        train, validation, test = (
            counted(len(forest), "structure")
            + ("" if self.roots_only else f" ({len(forest.targets):,} targets)")
            for forest in (self.split.train, self.split.validation, self.split.test)
        )
        return f"Training has {train}, validation {validation} and test {test}"

    def fold(self, index: int) -> TreesFold:
        return self.split

    def title(self) -> str:
        what, classes = "structure" if self.roots_only else "node", len(self.split.preparation.classes)
        return f"Each {what}'s {self.settings.label or 'target'}, out of {classes} classes"

    def pooling(self) -> str:
        return f"A fit's accuracy pools the {counted(len(self.split.test.targets), 'test target')}."

    def methods(self, results: Results[Network]) -> str:
        settings, lraam = self.settings, _LRAAM if "lraam" in self.settings.cells else ""
        preparation = self.split.preparation
        return (
            f"{self._sizes()}. There were {len(preparation.classes)} classes. Each of the "
            f"{counted(len(preparation.vocabulary), 'symbol')} had an embedding of {settings.embedding} numbers. "
            "A cell made each node's state from its symbol and its children's states, a softmax classified that state, "
            "and the gradient came from backpropagation through structure (Goller and Küchler 1996). "
            f"{lraam}{_MODES[settings.mode]} The "
            "score is the accuracy over all test targets, with structures as blocks. The baselines were "
            "the commonest class (majority), and a logistic regression on the counts of the symbols under a node "
            "(bag), with its penalty chosen on validation data."
        )

    def sections(self, results: Results[Network]) -> list[Section]:
        return charts.sections(results, self.split)


def _classes(train: Forest) -> list[str]:
    classes = [train.classes[code] for code in np.unique(train.marks.codes) if code >= 0]
    if len(classes) < 2:
        raise InputError("Every training target is of one class, so there is nothing to learn.")
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"The training part has {len(classes):,} classes, and the limit is {MOST_CLASSES}. Targets are "
            "classes, so put measurements into bins, and check that the labels are not IDs."
        )
    return classes


def _with_defaults(settings: TreesSettings, train: Forest) -> TreesSettings:
    """Fill in the settings that depend on the data."""
    if settings.mode == "mini-batch":
        settings = replace(settings, batch_size=settings.batch_size or 32)
    wordy = len(train.symbols) >= MANY_SYMBOLS
    updates = 1000 if wordy else 3000
    epochs = settings.epochs or min(max(math.ceil(updates / updates_an_epoch(settings, train)), 4), 200)
    dropout = (0.3 if wordy else 0.1) if settings.dropout is None else settings.dropout
    return replace(
        settings, epochs=epochs, patience=settings.patience or math.ceil(epochs / 2), dropout=dropout
    )
