"""This task reads a user's structures, divides them and describes what was done."""

import math
from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.trees import TreesSettings
from backthrough.stats import Subject
from backthrough.structure import Forest
from backthrough.tasks import Results, Task
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.blending import blend_methods
from backthrough.tasks.shared.division import Cases, Division, divide, for_reading
from backthrough.tasks.shared.optimisers import WITH_EMBEDDINGS
from backthrough.tasks.shared.splits import PARTS, Split, quarters
from backthrough.tasks.shared.targets import MOST_BLENDED, MOST_CLASSES, Classes, Numbers
from backthrough.tasks.trees import charts
from backthrough.tasks.trees.fold import TreesFold, at_root, updates_an_epoch
from backthrough.tasks.trees.models import TreeNetwork
from backthrough.tasks.trees.pool import Pool
from backthrough.tasks.trees.preparation import TreesPreparation, symbols_of
from backthrough.tasks.trees.vectors import SymbolVectors
from backthrough.wording import counted, listed, quoted

MANY_SYMBOLS = 1000  # From here on they are like words: most are rare, and a model can learn them by heart.
MOST_UNGROUPED, GROUP = 8, 4  # A cell's weights grow with the square of its places for children.

_LRAAM = "The LRAAM instead had fixed embeddings, a reconstruction loss, and gradients of one step. "
_MODES = {
    "mini-batch": "Identical subtrees were merged within each batch.",
    "batch": "The training part was one DAG, and there was one update an epoch.",
    "online": "There was an update after each structure.",
}


class TreesTask(Task[TreesSettings, TreeNetwork, Forest]):
    preparation_class = TreesPreparation

    def __init__(self, data: object, settings: TreesSettings) -> None:
        self.settings, self.notes = settings, []
        self.pool, given = _read(data, settings, self.notes)
        self.widest, self.roots_only = self.pool.forest.arity, bool(at_root(self.pool.forest).all())
        self.vectors = self._read_vectors()
        if not settings.freeze_vectors:
            self.optimiser = WITH_EMBEDDINGS
        _target(self.pool)
        self.division = _divide(self.pool, given, settings, self.notes)
        self.folds = len(self.division.splits)
        self.settings = self._with_defaults(self.pool.forest[self.division.splits[0].train])

        fold = self.fold(0)
        self.first, self.target, self.loss_name = fold.preparation, fold.target, fold.target.loss_name
        self.offer(self.first.baselines, self.first.job)
        self.blends = len(self.pool.truth) * self.target.outputs <= MOST_BLENDED
        main, *others = self.target.metrics
        at_roots = replace(main, key=f"root_{main.key}", label=f"root {main.label}")
        self.metrics = [main, *[at_roots] * (not self.roots_only), *others]
        self._describe(fold)

    def _read_vectors(self) -> SymbolVectors | None:
        if (source := self.settings.vectors) is None:
            return None
        symbols = sorted(symbols_of(self.pool.forest))
        vectors = SymbolVectors.read(source, symbols, self.settings.embedding)
        if not (found := int(vectors.of(symbols).any(1).sum())):
            raise InputError(f"No symbol has a vector in {source} (--vectors).")
        self.notes.append(f"Of the {counted(len(symbols), 'symbol')}, {found:,} have a pretrained vector.")
        return vectors

    def _with_defaults(self, train: Forest) -> TreesSettings:
        """Fill in the settings that depend on the data."""
        settings = self.settings
        if settings.mode == "mini-batch":
            settings = replace(settings, batch_size=settings.batch_size or 32)
        wordy = len(train.symbols) >= MANY_SYMBOLS
        updates = 1000 if wordy else 3000
        epochs = settings.epochs or min(
            max(math.ceil(updates / updates_an_epoch(settings, len(train))), 4), 200
        )
        return replace(
            settings,
            epochs=epochs,
            patience=settings.patience or math.ceil(epochs / 2),
            dropout=(0.3 if wordy else 0.1) if settings.dropout is None else settings.dropout,
            embedding=self.vectors.width if self.vectors else settings.embedding,
        )

    def _prepare(self, split: Split) -> TreesPreparation:
        train = self.pool[split.train]
        if not (vocabulary := symbols_of(train.forest)):
            raise InputError("No node has a symbol. Give the leaves one, even if it is the same for all.")
        # The training part sets the places. A wider node elsewhere is read in groups, which takes two.
        widest = train.forest.arity
        arity = GROUP if widest > MOST_UNGROUPED else max(widest, min(2, self.widest))
        groups = self.widest > arity
        vectors = self.vectors and self.vectors.among(
            vocabulary + symbols_of(self.pool.forest[split.validation])
        )
        return TreesPreparation(self.settings, vocabulary, _target(train), arity, groups, vectors)

    def _describe(self, first: TreesFold) -> None:
        """Add the notes on the parts, and refuse one that cannot judge a model."""
        self.sizes = self.division.sentence
        if self.folds == 1 and not self.roots_only:
            train, validation, test = (
                len(each.targets) for each in (first.train, first.validation, first.test)
            )
            self.sizes += f" They hold {train:,}, {validation:,} and {test:,} targets."
        self.notes.append(self.sizes)
        if isinstance(self.first.target, Classes):
            self.notes.append(f"The classes are {listed(map(quoted, self.first.target.names), 12)}.")
        if self.first.groups:
            self.notes.append(
                f"Nodes have up to {self.widest:,} children. The cell child-sum takes any number, and the others "
                f"read more than {self.first.arity} in groups."
            )
        for at, part in enumerate(PARTS[1:], 1):
            if self.folds == 1:
                self.notes += self.first.note_unseen(
                    self.pool.forest[self.division.splits[0][at]], f"{part} structure"
                )
            if missed := sum(
                _missed(self.pool, split.train, split[at], part) for split in self.division.splits
            ):
                count = counted(missed, f"{part} target")
                self.notes.append(f"Counted as missed {count} of a class that training does not have.")

    def fold(self, index: int) -> TreesFold:
        split = self.division.split(index)
        return TreesFold(self._prepare(split), self.pool, split, self.division.blocks)

    def title(self) -> str:
        what, target = "structure" if self.roots_only else "node", self.first.target
        how = f"out of {target.outputs} classes" if isinstance(target, Classes) else "a number"
        return f"Each {what}'s {self.settings.outcome or 'target'}, {how}"

    def pooling(self) -> str:
        count = int(self.pool.forest.marks.counts()[np.concatenate(self.division.tests)].sum())
        share = "its fold's share of " if self.folds > 1 else ""
        return f"A fit's {self.metrics[0].label} pools {share}the {counted(count, 'test target')}."

    def methods(self, results: Results[TreeNetwork]) -> str:
        settings, lraam = self.settings, _LRAAM if "lraam" in self.settings.cells else ""
        if isinstance(self.target, Classes):
            targets = f"There were {self.first.target.outputs} classes"
            head = "a softmax classified that state"
        else:
            targets, head = "The targets were numbers in standard units", "a linear layer read that state"
        start = ""
        if settings.vectors is not None:
            start = f", {'fixed at' if settings.freeze_vectors else 'which started from'} pretrained vectors"
        groups = ""
        if self.first.groups:
            groups = (
                f"A cell with places for children had {self.first.arity}, and read more as a tree of groups. "
            )
        return (
            f"{self.sizes} {targets}. Each of the {counted(len(self.first.vocabulary), 'symbol')} had an "
            f"embedding of {settings.embedding} numbers{start}. A cell made each node's state from its symbol "
            f"and its children's states, {head}, and the gradient came from backpropagation through structure (Goller "
            f"and Küchler 1996). {groups}{lraam}{_MODES[settings.mode]} The score is the "
            f"{self.metrics[0].label} over all test targets, with {self.division.unit}s as blocks."
            f"{blend_methods(results)}"
        )

    def subject(self, results: Results[TreeNetwork]) -> Subject:
        return Subject(target=self.settings.outcome or "", leak=self.division.leak)

    def findings(self, results: Results[TreeNetwork]) -> list[str]:
        return [*self.division.warnings, *self.target.findings(results)]

    def sections(self, results: Results[TreeNetwork]) -> list[Section]:
        tested = [self.pool[rows] for rows in self.division.tests]
        return charts.sections(results, self.fold(self.folds - 1), tested)


def _read(data: object, settings: TreesSettings, notes: list[str]) -> tuple[Pool, Indices | None]:
    """Read every file into one pool. With several, each structure's file gives it its place in `PARTS`."""
    settings = for_reading(settings)
    pools = {0: Pool.read(data, settings, "numbers" if settings.target else settings.kind, notes)}
    kind = "classes" if pools[0].numbers is None else "numbers"
    for place, path in enumerate([settings.validation, settings.test], 1):
        if path is not None:
            pools[place] = Pool.read(path, settings, kind, notes)
    parts = np.repeat([*pools], [len(pool.forest) for pool in pools.values()])
    return Pool.joined([*pools.values()]), parts if parts.any() else None


def _divide(pool: Pool, parts: Indices | None, settings: TreesSettings, notes: list[str]) -> Division:
    """Deal the structures by their last target, which is the root's if that has one.

    A class may be rare, as some tags always are. Where training lacks one, it counts as missed.
    """
    marks, last = pool.forest.marks, pool.forest.marks.starts[1:] - 1
    if pool.numbers is None:
        strata = marks.codes[last, None] == np.unique(marks.codes[last])
    else:
        strata = quarters(pool.truth[last], parts)
    cases = Cases(
        noun="structure", strata=strata, content=pool.forest.dag.roots, columns=pool.others, parts=parts
    )
    return divide(cases, settings, notes, folds=settings.folds)


def _target(train: Pool) -> Classes | Numbers:
    if train.numbers is not None:
        if np.ptp(train.truth) == 0 or not train.truth.std():
            raise InputError("Every training target is the same number, so there is nothing to learn.")
        return Numbers(float(train.truth.mean()), float(train.truth.std()))
    classes = [train.forest.classes[code] for code in np.unique(train.forest.marks.codes)]
    if len(classes) < 2:
        raise InputError("Every training target is of one class, so there is nothing to learn.")
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"The data has {len(classes):,} classes, and the limit is {MOST_CLASSES}. Check that the labels "
            "are not IDs. For measurements, give --kind numbers."
        )
    return Classes(classes)


def _missed(pool: Pool, train: Indices, rows: Indices, part: str) -> int:
    """Count the targets of a class that training lacks, and refuse a part that has no others."""
    if pool.numbers is not None:
        return 0
    taught, codes = (pool.truth[np.isin(pool.forest.marks.owners(), each)] for each in (train, rows))
    if len(np.unique(taught)) < 2:
        raise InputError("Every training target is of one class, so there is nothing to learn.")
    if (strange := ~np.isin(codes, taught)).all():
        names = listed(quoted(pool.forest.classes[code]) for code in np.unique(codes))
        raise InputError(f"No {part} target is a class that training has. The {part} data has {names}.")
    return int(strange.sum())
