"""Every task's cases are divided by one rule: no model is judged on what it could have looked up.

Groups, copies and overlapping windows are joined into blocks, and blocks are dealt whole. Where blocks cannot hold
them together, or the user's own parts do not, the copies are left out of the side that is not the test.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.common import CaseSettings
from backthrough.tables import find_column
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.classification import sum_by
from backthrough.tasks.shared.copies import Copies, numbered
from backthrough.tasks.shared.groups import named_group, numbers_of, suspects, tells_the_target
from backthrough.tasks.shared.splits import HELD_OUT, PARTS, Split, deal
from backthrough.wording import counted, listed, quoted

KNOWN_GROUPS = "none"  # This value of --group says that the model is for groups that it knows.
_FEWEST_BLOCKS = 4  # Each of two folds then leaves a block for training and one for validation.
_LEAST_KEPT = 1 / 4
_NOBODY = np.empty(0, np.intp)

S = TypeVar("S", bound=CaseSettings)


@dataclass(frozen=True, kw_only=True)
class Cases:
    """Dividing cases takes no more knowledge of them than this."""

    noun: str
    strata: Codes
    """Every part gets its share of each of these columns."""
    content: Indices
    """Exact copies have one number."""
    overlaps: Indices = field(default_factory=lambda: np.empty((0, 2), np.intp))
    columns: pd.DataFrame | None = None
    """These are the column of `--group` and those that have no role, with a row for each case."""
    parts: Indices | None = None
    """The user, or the time, gives each case its place in `PARTS`. A part that has no case is drawn."""
    usable: Codes | None = None
    """Other cases, such as empty texts, are only ever tested."""
    needs: Sequence["Need"] = ()


@dataclass(frozen=True)
class Need:
    """Every fold needs, for each category, a case that `marked` marks: one with it, or one without."""

    categories: Sequence[str]
    marked: Codes
    problem: str
    relation: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class Division:
    splits: list[Split]
    """Each has a test part."""
    final: Split
    """This has every case and no test part, for the model that is handed over."""
    blocks: Indices
    """The cases of a block are not independent, so the paired tests take them as one."""
    group: pd.Series | None
    """No group of this column is split."""
    suspect: pd.Series | None
    """This unused column may be a group, and is split."""
    unit: str
    sentence: str
    warnings: list[str]

    @property
    def tests(self) -> list[Indices]:
        return [split.test for split in self.splits]

    @property
    def leak(self) -> str:
        """Name what `warnings` says that training and test share."""
        return "what may be groups" if self.suspect is not None else "copies" * bool(self.warnings)

    def split(self, index: int) -> Split:
        return [*self.splits, self.final][index]


def for_reading(settings: S) -> S:
    """Give the settings in which `group` is a column, or nothing."""
    return replace(settings, group=None) if (settings.group or "").casefold() == KNOWN_GROUPS else settings


def divide(
    cases: Cases, settings: CaseSettings, notes: list[str], *, folds: int | None = None, usual: int = 1
) -> Division:
    """Divide as `cases.parts` says, or else into `folds` folds. By default there are `usual`, as groups allow."""
    count, noun = len(cases.content), cases.noun
    columns = pd.DataFrame(index=range(count)) if cases.columns is None else cases.columns
    seeking = settings.group is None
    name = named_group(columns) if seeking else for_reading(settings).group
    group = (
        None
        if name is None
        else columns[find_column(columns.columns, name, "--group")].reset_index(drop=True)
    )
    groups = None if group is None else numbers_of(group)
    copies = Copies(numbered(cases.content), cases.overlaps)
    repeats = _repeats(copies, noun)
    if settings.keep_copies:
        copies = Copies(np.arange(count), cases.overlaps[:0])

    try:
        if group is not None and cases.parts is not None:
            _check_whole(group, cases.parts)
        blocks = copies.blocks(groups, count // (2 * (folds or max(usual, 5))))
        unit = "group" if group is not None else noun if blocks.max() + 1 == count else f"distinct {noun}"
        folds = (
            1 if cases.parts is not None else folds or min(usual, max(int(blocks.max()) + 1, _FEWEST_BLOCKS))
        )
        dealt = (
            _folds(cases, blocks, folds, unit)
            if folds > 1
            else [_one_split(cases, blocks, copies, unit, notes)]
        )
        splits = [_kept_apart(split, copies, cases) for split in dealt]
    except InputError as error:
        hints = []
        if group is not None:
            hints.append(
                f"The groups are those of column {quoted(group.name)}. If the model is for groups that it knows, "
                f"give --group {KNOWN_GROUPS}."
            )
        if repeats and not settings.keep_copies:
            hints.append(f"{repeats} If new data will repeat them too, give --keep-copies.")
        raise InputError(" ".join([str(error), *hints])) from None

    warnings, suspect = [], None
    if seeking and group is not None:
        notes.append(
            f"Took column {quoted(group.name)} for the groups, so the scores are for new ones. If the model is for "
            f"groups that it knows, give --group {KNOWN_GROUPS}."
        )
    elif seeking and (suspect := _suspect(columns, cases, splits)) is not None:
        warnings.append(
            f"Column {quoted(suspect.name)} may be a group: it has {numbers_of(suspect).max() + 1:,} values, and "
            f"training and test share some. The scores may be too good for a new one. To find out, run with "
            f"`--group {suspect.name}`{' and no fixed test part' * (cases.parts is not None)}."
        )
    if repeats and settings.keep_copies:
        warnings.append(
            f"{repeats} With `--keep-copies`, the scores hold only for data that repeats as much."
        )
    elif repeats:
        lost = max(
            sum(map(len, _usable(a, cases))) - sum(map(len, b)) for a, b in zip(dealt, splits, strict=True)
        )
        left = f" To keep them so, left {'up to ' * (folds > 1)}{counted(lost, noun)} out of training and validation."
        notes.append(f"{repeats} Such {noun}s are on one side of every split.{left * (lost > 0)}")
    return Division(
        splits=splits,
        final=_final(cases, blocks, copies, dealt),
        blocks=blocks,
        group=group,
        suspect=suspect,
        unit=unit,
        sentence=_sentence(splits, noun, groups),
        warnings=warnings,
    )


def hold_out(cases: Cases, blocks: Indices, rows: Indices, test: Indices = _NOBODY) -> Split:
    """Divide `rows` into training and validation."""
    part = deal(cases.strata[rows], blocks[rows], [1 - HELD_OUT, HELD_OUT])
    return Split(rows[part == 0], rows[part == 1], test)


def _repeats(copies: Copies, noun: str) -> str:
    counts = {
        "the same as an earlier one": len(copies.content) - int(copies.content.max()) - 1,
        "overlapping another": len(np.unique(copies.overlaps)),
    }
    found = [f"{counted(count, noun)} {how}" for how, count in counts.items() if count]
    return f"Found {', and '.join(found)}." if found else ""


def _check_whole(group: pd.Series, parts: Indices) -> None:
    groups = numbers_of(group)
    if (strays := parts != parts[np.unique(groups, return_index=True)[1]][groups]).any():
        raise InputError(
            f"The given split puts the group {quoted(group.iloc[int(strays.argmax())])} in two parts, which would "
            "flatter every model. To score on new groups, use --folds in its place."
        )


def _folds(cases: Cases, blocks: Indices, count: int, unit: str) -> list[Split]:
    if (found := int(blocks.max()) + 1) < max(count, _FEWEST_BLOCKS):
        remedy = (
            f"Give --folds {found}." if found >= _FEWEST_BLOCKS else f"It takes {_FEWEST_BLOCKS} or more."
        )
        raise InputError(f"The data has only {counted(found, unit)}, too few for {count} folds. {remedy}")
    for need in cases.needs:
        spread = (sum_by(need.marked, blocks) > 0).sum(0)
        if len(short := np.flatnonzero(spread < count)):
            named = listed(
                f"{need.categories[at]} ({need.relation} {counted(spread[at], unit)})"
                for at in short.tolist()
            )
            fewer = f", or give --folds {spread.min()}" if spread.min() >= 2 else ""
            raise InputError(f"Too {need.problem} for {count} folds: {named}. {need.remedy}{fewer}.")
    fold_of = deal(cases.strata, blocks, [1 / count] * count)
    return [
        hold_out(cases, blocks, np.flatnonzero(fold_of != index), np.flatnonzero(fold_of == index))
        for index in range(count)
    ]


def _one_split(cases: Cases, blocks: Indices, copies: Copies, unit: str, notes: list[str]) -> Split:
    """Take the given parts, and draw those that are missing from the training part."""
    parts = np.zeros(len(blocks), np.intp) if cases.parts is None else cases.parts.copy()
    pool, missing = np.flatnonzero(parts == 0), [at for at in (1, 2) if not (parts == at).any()]
    if (found := len(np.unique(blocks[pool]))) <= len(missing):
        wanted = listed(["training", *(PARTS[at] for at in missing)])
        raise InputError(f"The training part has {counted(found, unit)}, which cannot be split for {wanted}.")
    if missing:
        # Copies of test cases will be left out, so they count for nothing here.
        fresh = copies.without(pool, np.flatnonzero(parts == 2))
        shares, lots = [1 - HELD_OUT * len(missing), *[HELD_OUT] * len(missing)], np.zeros_like(blocks)
        fresh = fresh if len(fresh) else pool
        lots[blocks[fresh]] = np.array([0, *missing])[deal(cases.strata[fresh], blocks[fresh], shares)]
        parts[pool] = lots[blocks[pool]]
        drawn = ", and as many for ".join(PARTS[at] for at in missing)
        notes.append(f"Drew {HELD_OUT:.0%} of the {counted(len(pool), cases.noun)} at random for {drawn}.")
    return Split(*(np.flatnonzero(parts == at) for at in range(len(PARTS))))


def _usable(split: Split, cases: Cases) -> Split:
    if cases.usable is None:
        return split
    return Split(
        split.train[cases.usable[split.train]], split.validation[cases.usable[split.validation]], split.test
    )


def _kept_apart(split: Split, copies: Copies, cases: Cases) -> Split:
    """Leave the test's copies out of training and validation, and then training's out of validation."""
    train, validation, test = whole = _usable(split, cases)
    if not (len(train) and len(validation)):
        raise InputError(f"Too few {cases.noun}s can be learned from to spare some for validation.")
    train = copies.without(train, test)
    kept = Split(train, copies.without(validation, np.concatenate([train, test])), test)
    for part, before, after in zip(("training", "validation"), whole, kept, strict=False):
        if len(after) <= _LEAST_KEPT * len(before):
            raise InputError(
                f"Most {part} {cases.noun}s are also in another part, which would flatter every model, and too few "
                "would be left without them."
            )
    return kept


def _final(cases: Cases, blocks: Indices, copies: Copies, dealt: list[Split]) -> Split:
    """A single split keeps its validation part, and trains on its test part too."""
    if dealt[1:]:
        train, validation, _ = _usable(hold_out(cases, blocks, np.arange(len(blocks))), cases)
    else:
        train, validation, test = dealt[0]
        train, validation, _ = _usable(Split(np.union1d(train, test), validation, test), cases)
    apart = copies.without(validation, train)
    return Split(train, apart if len(apart) else validation, _NOBODY)


def _suspect(columns: pd.DataFrame, cases: Cases, splits: list[Split]) -> pd.Series | None:
    """Find an unused column whose values training and test share, and refuse one that tells the target."""
    shared = [
        (name, groups)
        for name, groups in suspects(columns, cases.strata)
        if any(np.isin(groups[test], groups[train]).any() for train, _, test in splits)
    ]
    for name, groups in shared:
        if tells_the_target(groups, cases.strata):
            raise InputError(
                f"Column {quoted(name)} looks like a group: {cases.noun}s that share one of its {groups.max() + 1:,} "
                "values mostly share their target, so a model could score by telling those apart. To score on new "
                f"groups, give --group {name}. If it is no group, or the model is for groups that it knows, give "
                f"--group {KNOWN_GROUPS}."
            )
    return columns[shared[0][0]].reset_index(drop=True) if shared else None


def _sentence(splits: list[Split], noun: str, groups: Indices | None) -> str:
    whole = "" if groups is None else f" None of the {groups.max() + 1:,} groups is split."
    if not splits[1:]:
        train, validation, test = map(len, splits[0])
        return f"Training has {counted(train, noun)}, validation {validation:,} and test {test:,}.{whole}"
    sizes = sorted({len(split.test) for split in splits})
    span = (f"{sizes[0]:,} to " if len(sizes) > 1 else "") + counted(sizes[-1], noun)
    return (
        f"The {len(splits)} folds hold {span} each, and are balanced over the targets.{whole} Each time, "
        f"{HELD_OUT:.0%} of the other folds is held out for validation."
    )
