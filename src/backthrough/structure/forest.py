"""A set of structures in which each distinct subtree is one node."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.layout import NONE, Integers, Levels
from backthrough.errors import InputError
from backthrough.structure.dag import UNSEEN, Dag, Targets, distinct, gather_lists, starts_of
from backthrough.structure.limits import check_nodes

OTHER_CLASS = -100  # which PyTorch's losses ignore
_MOST_SHARING = 32  # With more, a list of each structure's nodes would dwarf the DAG.


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Trees or DAGs, merged and put in levels. `from_terms` and its kin make one.

    `len(forest)` counts the structures, and `forest[indices]` is a forest of some of them, such as a batch.
    """

    vocabulary: tuple[str, ...]
    """The names of the symbols."""
    classes: tuple[str, ...]
    """The names of the targets."""
    dag: Dag
    marks: Targets

    @property
    def nodes(self) -> int:
        """The number of distinct nodes."""
        return len(self.dag.heights)

    @property
    def arity(self) -> int:
        """The most children that a node has, and at least 1."""
        return int(self.dag.counts().max(initial=1))

    @property
    def sharing(self) -> float:
        """How many times as many nodes the structures have as trees."""
        return float(self.sizes.sum()) / self.nodes if self.nodes else 1.0

    @property
    def sizes(self) -> Tensor:
        """The number of nodes that each structure has as a tree, in float64."""
        return torch.from_numpy(self.dag.totals(1)[self.dag.roots])

    @property
    def unseen(self) -> Tensor:
        """How many of those have a symbol that `recoded` did not find."""
        return torch.from_numpy(self.dag.totals(self.dag.symbols == UNSEEN)[self.dag.roots])

    @property
    def symbols(self) -> Tensor:
        """The symbols that occur, each once, as places in `vocabulary`. A layer takes a row of x for each."""
        return torch.from_numpy(self._inputs[0].copy())

    @property
    def roots(self) -> Tensor:
        """Each structure's node."""
        return torch.from_numpy(self.dag.roots.copy())

    @property
    def targets(self) -> Tensor:
        """Every target, as a place in `classes`: structure by structure, and children before parents."""
        return torch.from_numpy(self.marks.codes.copy())

    @property
    def target_nodes(self) -> Tensor:
        """Each target's node."""
        return torch.from_numpy(self.marks.nodes.copy())

    def __len__(self) -> int:
        return len(self.dag.roots)

    def __getitem__(self, which: Any) -> Self:
        chosen = which.cpu().numpy() if isinstance(which, Tensor) else which
        if not isinstance(chosen, slice):
            chosen = np.atleast_1d(chosen) if np.size(chosen) else slice(0)
        chosen = self._numbers[chosen]
        roots = self.dag.roots[chosen]
        if self._members is None:
            nodes = self.dag.below(roots)
        else:
            starts, members = self._members
            nodes = distinct(members[gather_lists(starts, chosen)[1]])
        dag, number = self.dag.select(nodes, roots)
        return replace(self, dag=dag, marks=self.marks.select(chosen, number))

    def __repr__(self) -> str:
        return f"<Forest of {len(self):,} structures in {self.nodes:,} nodes>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_targets(self, targets: Iterable[object]) -> "Forest":
        """The same structures with a target at each root, and no others. None stands for no target."""
        given = list(targets.tolist() if isinstance(targets, Tensor) else targets)
        if len(given) != len(self):
            raise InputError(f"{len(self):,} structures need as many targets, not {len(given):,}.")
        present = np.array([target is not None and target == target for target in given], bool)
        classes, codes = encode_classes([str(given[at]) for at in np.flatnonzero(present)])
        return replace(self, classes=classes, marks=Targets.of(present, self.dag.roots[present], codes))

    def recoded(self, vocabulary: Sequence[str], classes: Sequence[str] | None = None) -> "Forest":
        """The same structures, numbered as another forest's `vocabulary` and `classes` are.

        Any other symbol reads as zeros and is counted in `unseen`. Any other target becomes −100.
        """
        classes = self.classes if classes is None else classes
        symbols = _translate(self.dag.symbols, self.vocabulary, vocabulary, UNSEEN)
        codes = _translate(self.marks.codes, self.classes, classes, OTHER_CLASS)
        dag, marks = self.dag._replace(symbols=symbols), self.marks._replace(codes=codes)
        return Forest(tuple(vocabulary), tuple(classes), dag, marks)

    def expanded(self) -> Self:
        """The same structures as trees, with a node for each occurrence. Only the cost changes."""
        if not len(self):
            return self
        check_nodes(float(self.sizes.sum()))
        origins, owners = (np.concatenate(each) for each in zip(*self.dag.occurrences(), strict=True))
        starts, children = starts_of(self.dag.counts()[origins]), np.arange(len(self), len(origins))
        copies = Dag(self.dag.symbols[origins], starts, children, self.dag.heights[origins], self._numbers)
        dag, number = copies.in_order()
        # Within one structure all copies of a node are alike, so its targets go to the first.
        keys, first = np.unique(owners * self.nodes + origins, return_index=True)
        marked = first[np.searchsorted(keys, self.marks.owners() * self.nodes + self.marks.nodes)]
        return replace(self, dag=dag, marks=self.marks._replace(nodes=number[marked]))

    @cached_property
    def levels(self) -> Levels:
        """This is the engine's view."""
        dag, (used, rows) = self.dag, self._inputs
        return Levels.checked(dag.bounds(), dag.counts(), dag.children, rows, len(used))

    @cached_property
    def _inputs(self) -> tuple[Integers, Integers]:
        """These are the symbols that occur, and each node's place among them."""
        symbols = self.dag.symbols
        used = distinct(symbols.compress(symbols >= 0))
        places = np.empty(len(self.vocabulary) + 2, np.int64)
        places[used], places[NONE], places[UNSEEN] = np.arange(len(used)), NONE, NONE
        return used, places[symbols]

    @cached_property
    def _numbers(self) -> Integers:
        return np.arange(len(self))

    @cached_property
    def _members(self) -> tuple[Integers, Integers] | None:
        """Each structure's nodes lie end to end here, with their starts, so that a batch needs no walk."""
        if not len(self) or self.sharing > _MOST_SHARING:
            return None
        keys = [owners * self.nodes + nodes for nodes, owners in self.dag.occurrences()]
        owners, members = np.divmod(distinct(np.concatenate(keys)), self.nodes)
        return starts_of(np.bincount(owners)), members


def encode_classes(names: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """The distinct names, whole numbers first and in their order, and each name's place among them."""
    classes = sorted(
        set(names), key=lambda name: (float(name if re.fullmatch(r"-?\d+", name) else "inf"), name)
    )
    places = {name: place for place, name in enumerate(classes)}
    return tuple(classes), [places[name] for name in names]


def _translate(codes: Integers, old: Sequence[str], new: Sequence[str], absent: int) -> Integers:
    places = {name: place for place, name in enumerate(new)}
    table = np.array([places.get(name, absent) for name in old], np.int64)
    translated = codes.copy()
    translated[codes >= 0] = table[codes[codes >= 0]]
    return translated
