"""One file's structures are pooled with their targets, which are found to be classes or numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from backthrough.errors import InputError
from backthrough.settings.trees import TreesSettings
from backthrough.structure import Forest
from backthrough.structure.dag import Dag, Targets, starts_of
from backthrough.structure.forest import encode_classes
from backthrough.tables.numbers import MISSING_WORDS
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.targets import MOST_CLASSES
from backthrough.tasks.trees.reading import Source, read_source
from backthrough.wording import counted, quoted

FEW_VALUES = 20
_MOSTLY = 0.9


@dataclass(frozen=True)
class Pool:
    """Every structure here has a target. If those are numbers, `numbers` gives each of the forest's classes its."""

    forest: Forest
    numbers: Floats | None
    others: pd.DataFrame | None = None
    """A table has these further columns, with a row for each structure."""

    @classmethod
    def read(cls, data: object, settings: TreesSettings, kind: str | None, notes: list[str]) -> Self:
        """Read targets of this `kind`. Without one, they say themselves which they are."""
        source = read_source(data, settings, settings, labelled=True)
        forest = source.forest
        notes += source.notes
        if (forest.marks.codes < 0).any():
            raise InputError("The forest was recoded to classes that lack some of its targets.")
        numbers = _numbers(source, settings, kind, notes)
        given = _not_blank(forest.classes) if numbers is None else np.isfinite(numbers)
        if not (kept := given[forest.marks.codes]).all():
            marks, first = forest.marks, forest.classes[forest.marks.codes[kept.argmin()]]
            counts = np.bincount(marks.owners()[kept], minlength=len(forest))
            forest = replace(forest, marks=Targets.of(counts, marks.nodes[kept], marks.codes[kept]))
            notes.append(
                f"Left out {counted(int((~kept).sum()), 'target')} with no number, such as {quoted(first)}."
            )
        marked = np.flatnonzero(forest.marks.counts())
        if not len(marked):
            raise InputError(
                "No structure has a target. Begin brackets with theirs, or use Forest.with_targets."
            )
        if len(marked) < len(forest):
            notes.append(f"Left out {counted(len(forest) - len(marked), 'structure')} with no target.")
            forest = forest[marked]
        return cls(forest, numbers, None if source.others is None else source.others.iloc[marked])

    @classmethod
    def joined(cls, pools: Sequence[Self]) -> Self:
        """Put several files' structures in one forest, so that a copy has one root whichever file it is in."""
        if not pools[1:]:
            return pools[0]
        forests = [pool.forest for pool in pools]
        names = [name for forest in forests for name in forest.classes]
        classes, places = encode_classes(names) if pools[0].numbers is None else (names, range(len(names)))
        vocabulary = tuple(dict.fromkeys(symbol for forest in forests for symbol in forest.vocabulary))
        dag, numbers = _merged([forest.recoded(vocabulary).dag for forest in forests])
        firsts = np.cumsum([0, *(len(forest.classes) for forest in forests)])
        marks = Targets.of(
            np.concatenate([forest.marks.counts() for forest in forests]),
            np.concatenate(
                [number[forest.marks.nodes] for forest, number in zip(forests, numbers, strict=True)]
            ),
            np.array(places)[
                np.concatenate([f.marks.codes + at for f, at in zip(forests, firsts, strict=False)])
            ],
        )
        values = [pool.numbers for pool in pools if pool.numbers is not None]
        others = [pool.others for pool in pools if pool.others is not None]
        return cls(
            Forest(vocabulary, tuple(classes), dag, marks),
            np.concatenate(values) if values else None,
            pd.concat(others) if len(others) == len(pools) else None,
        )

    def __getitem__(self, rows: object) -> Self:
        return replace(self, forest=self.forest[rows], others=None)

    @property
    def truth(self) -> NDArray[Any]:
        """Give each target's number, or else its place among the forest's classes."""
        return self.forest.marks.codes if self.numbers is None else self.numbers[self.forest.marks.codes]


def _merged(dags: Sequence[Dag]) -> tuple[Dag, list[Indices]]:
    """Make one DAG with a node for each distinct subtree, and give each old node its new number."""
    nodes: dict[tuple[int, ...], int] = {}  # A node is its height, its symbol and its children.
    numbers = []
    for dag in dags:
        number: list[int] = []
        children, spans = dag.children.tolist(), pairwise(dag.starts.tolist())
        for height, symbol, (start, end) in zip(
            dag.heights.tolist(), dag.symbols.tolist(), spans, strict=True
        ):
            node = (height, symbol, *(number[child] for child in children[start:end]))
            number.append(nodes.setdefault(node, len(nodes)))
        numbers.append(np.array(number))
    heights, symbols, counts = np.array([(*node[:2], len(node) - 2) for node in nodes]).T
    below = np.array([child for node in nodes for child in node[2:]], np.int64)
    roots = np.concatenate([number[dag.roots] for dag, number in zip(dags, numbers, strict=True)])
    merged, place = Dag(symbols, starts_of(counts), below, heights, roots).in_order()
    return merged, [place[number] for number in numbers]


def _numbers(source: Source, settings: TreesSettings, kind: str | None, notes: list[str]) -> Floats | None:
    names, codes = source.forest.classes, source.forest.marks.codes
    counts = np.bincount(codes, minlength=len(names))
    if kind == "classes" or not len(codes) or (kind is None and np.count_nonzero(counts) <= 2):
        return None
    values, remarks = source.numbers(settings)
    numbers = np.array(values)
    known, blank = np.isfinite(numbers), np.array([name.lower() in MISSING_WORDS for name in names])
    mostly = counts[known].sum() >= _MOSTLY * max(counts[known | ~blank].sum(), 1)
    if kind is None:
        # A leading zero belongs to a code.
        if (
            not mostly
            or any(re.match(r"0\d", name) for name in names)
            or _are_classes(numbers[known], counts[known])
        ):
            if mostly and len(names) > FEW_VALUES:
                notes.append(
                    "The targets look like codes, and are taken as classes. For a regression, give --kind numbers."
                )
            return None
        notes.append(
            "The targets are taken as numbers, for a regression. If they are classes, give --kind classes."
        )
    elif not mostly:
        example = names[int(np.argmax(~known * counts * (1 + len(codes) * ~blank)))]
        raise InputError(f"The targets must be numbers, and many are not, such as {quoted(example)}.")
    notes += remarks
    return numbers


def _not_blank(classes: Sequence[str]) -> NDArray[np.bool_]:
    """Among classes that are numbered, a word such as NA marks a blank. Among words it may be a class."""
    numbered = np.array([name.removeprefix("-").isdigit() for name in classes], bool)
    blank = np.array([name.lower() in MISSING_WORDS for name in classes], bool)
    return numbered if numbered.sum() > 1 and (numbered | blank).all() else np.ones_like(numbered)


def _are_classes(numbers: Floats, counts: Floats) -> bool:
    """Whole numbers are classes if they are few, or if they count from 0 or 1 without a gap and each recurs."""
    distinct = np.unique(numbers[counts > 0])
    if (distinct % 1).any():
        return len(distinct) <= 2
    numbered = distinct[0] in (0, 1) and distinct[-1] - distinct[0] + 1 == len(distinct) <= MOST_CLASSES
    return len(distinct) <= FEW_VALUES or bool(numbered and counts[counts > 0].min() > 1)
